/* A trace: one training step as the planner sees it.
 *
 * A step is a cycle: its last point is followed by its first. Point i stands for the stretch from
 * one hook to the next. Actions happen at its start; then it computes for `compute_ns`. */
#ifndef EBB_PLAN_TRACE_H
#define EBB_PLAN_TRACE_H

#include <stddef.h>
#include <stdint.h>

typedef enum ebb_role {
    EBB_ROLE_ACTIVATION,
    EBB_ROLE_PARAMETER,
    EBB_ROLE_GRADIENT,
    EBB_ROLE_OPTIMIZER,
    EBB_ROLE_COUNT
} ebb_role;

typedef enum ebb_phase {
    EBB_PHASE_FORWARD,
    EBB_PHASE_BACKWARD,
    EBB_PHASE_UPDATE,
    EBB_PHASE_COUNT
} ebb_phase;

typedef struct ebb_point {
    uint64_t compute_ns;      /* without stalls, and without the work of moving */
    uint64_t unmovable_bytes; /* the peak, in the first tier, of all that is not a piece */
    ebb_phase phase;
} ebb_point;

typedef enum ebb_placement {
    EBB_PLACE_PLANNED, /* the planner decides */
    EBB_PLACE_KEEP,    /* never leaves the first tier */
    EBB_PLACE_OFFLOAD  /* leaves between its uses, even where memory is ample */
} ebb_placement;

/* What moves as a whole: one chunk of a block. */
typedef struct ebb_traced_piece {
    uint64_t size_bytes;
    ebb_role role;
    ebb_placement placement;
} ebb_traced_piece;

typedef enum ebb_access {
    EBB_ACCESS_READ,
    EBB_ACCESS_WRITE,  /* reads too; any copy in a lower tier is stale afterwards */
    EBB_ACCESS_CREATE, /* the piece appears in the first tier, with no copy below */
    EBB_ACCESS_DISCARD /* the piece is gone, wherever it was, from the start of the point on */
} ebb_access;

/* The piece is in the first tier from the start of `first_point` to the end of `last_point`.
 * Uses are sorted by `first_point`. Those of one piece may overlap, and none wraps around. A piece
 * takes no space ahead of a CREATE, back to its previous use or DISCARD, around the cycle. A piece
 * with no use at all exists, and is idle, throughout. A recorded step need not repeat exactly, so
 * the first use after a DISCARD counts as a CREATE. */
typedef struct ebb_use {
    uint32_t piece;
    uint32_t first_point;
    uint32_t last_point;
    ebb_access access;
    uint32_t fetch_point; /* 0: planned; else 1 + the point before which no fetch for it starts */
} ebb_use;

typedef struct ebb_trace {
    const ebb_point *points;
    const ebb_traced_piece *pieces;
    const ebb_use *uses;
    size_t point_count;
    size_t piece_count;
    size_t use_count;
} ebb_trace;

#endif
