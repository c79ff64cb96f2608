/* Traces a step for the planner. Tracing never fails a step: if memory runs out, or the step never
 * ends, the trace is spoiled and no plan is made from it. */
#ifndef EBB_SCHED_TRACER_H
#define EBB_SCHED_TRACER_H

#include "base/map.h"
#include "plan/regions.h"
#include "plan/step.h"
#include "sched/piece.h"

/* Which piece one in the trace stands for, in any step. */
typedef struct ebb_piece_name {
    uint64_t block;
    size_t index;
} ebb_piece_name;

typedef struct ebb_array {
    void *items;
    size_t count;
    size_t capacity;
} ebb_array;

/* All zeros is an empty trace. */
typedef struct ebb_tracer {
    ebb_array points;      /* ebb_point */
    ebb_array samples;     /* ebb_sample */
    ebb_array pieces;      /* ebb_traced_piece */
    ebb_array piece_names; /* ebb_piece_name */
    ebb_array uses;        /* ebb_use */
    ebb_array regions;     /* ebb_region */
    ebb_map point_by_name; /* these three hold 1 + the index */
    ebb_map piece_by_name;
    ebb_map point_by_layer; /* where backward entered it */
    ebb_map occurrences;
    uint64_t shape; /* a hash of the order of points and the sizes of pieces */
    bool spoiled;
} ebb_tracer;

/* The same for the same occurrence of a key in any step. */
uint64_t ebb_tracer_take_name(ebb_tracer *tracer, uint64_t key);

/* Starts the next point, and returns the name that it has taken. */
uint64_t ebb_tracer_add_point(ebb_tracer *tracer, uint64_t key, ebb_phase phase, ebb_sample sample);

/* The current point, or NULL if there is none. */
ebb_point *ebb_tracer_point(ebb_tracer *tracer);

typedef struct ebb_times {
    uint64_t compute_ns;
    uint64_t moving_ns; /* the rest: stalls, and the work of moving */
    uint64_t stall_ns;
} ebb_times;

/* Adds to the times of a point, if there is one with this index. */
void ebb_tracer_time(ebb_tracer *tracer, size_t point, ebb_times times);

/* The piece's index in the trace, to which it is added if it is new. */
uint32_t ebb_tracer_enrol(ebb_tracer *tracer, const ebb_piece *piece);

/* The piece of the same name in this trace, or NULL. */
const ebb_traced_piece *ebb_tracer_find(const ebb_tracer *tracer, const ebb_piece *piece);

/* Begins a use. CREATE and DISCARD count from the next point: the current one has already counted
 * the piece as it was. The use lasts until it is ended, if the piece is pinned. */
void ebb_tracer_begin_use(ebb_tracer *tracer, ebb_piece *piece, ebb_access access);
void ebb_tracer_end_use(ebb_tracer *tracer, ebb_piece *piece);

/* Backward is in `layer`, and uses the piece. Its fetch began `distance` layers earlier. */
void ebb_tracer_fix_fetch(ebb_tracer *tracer, const ebb_piece *piece, size_t layer,
                          size_t distance);

void ebb_tracer_add_region(ebb_tracer *tracer, const ebb_region *region);

/* The most that was in the first tier at once. */
size_t ebb_tracer_peak_bytes(const ebb_tracer *tracer);

/* Valid until the tracer next changes. */
ebb_trace ebb_tracer_trace(const ebb_tracer *tracer);

/* Leaves it empty. */
void ebb_tracer_free(ebb_tracer *tracer);

#endif
