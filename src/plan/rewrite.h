/* Turns a trace into that of the same step with some regions recomputed. */
#ifndef EBB_PLAN_REWRITE_H
#define EBB_PLAN_REWRITE_H

#include "plan/pile.h"
#include "plan/regions.h"

/* The points at which backward reads something. With `last` at 0, it never does. */
typedef struct ebb_reads {
    uint32_t first;
    uint32_t last;
} ebb_reads;

typedef struct ebb_rewriter {
    const ebb_trace *trace;
    const ebb_regions *regions;
    uint32_t *first_saved; /* for each point, and each piece: 1 + a piece that was saved there */
    uint32_t *next_saved;
    ebb_reads *reads; /* for each piece */
    bool *is_dropped;
    ebb_use *added;
    size_t added_count;
    ebb_point *points; /* the result's */
    ebb_traced_piece *pieces;
    ebb_use *uses;
    ebb_pile pile; /* the caller's to free, also after a failure */
} ebb_rewriter;

/* The trace has been checked. */
ebb_status ebb_rewriter_open(ebb_rewriter *self, const ebb_trace *trace,
                             const ebb_regions *regions);

/* The result is valid until the next call. */
ebb_trace ebb_rewrite(ebb_rewriter *self, const bool *chosen);

typedef struct ebb_region_facts {
    uint64_t dropped_bytes;
    uint64_t cost_ns;
    ebb_reads reads;
} ebb_region_facts;

/* Of what the latest rewriting has left of a region. */
ebb_region_facts ebb_facts_of_region(const ebb_rewriter *self, const ebb_region *region);

#endif
