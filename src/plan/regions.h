/* Recomputation. A region is a part of the forward pass whose saved tensors can be dropped, and
 * made again in backward. */
#ifndef EBB_PLAN_REGIONS_H
#define EBB_PLAN_REGIONS_H

#include "plan/plan.h"

enum {
    EBB_MOST_SOURCES = 4
};

/* It drops the activations that were first saved from `first_point` to `last_point`. */
typedef struct ebb_region {
    uint64_t key; /* regions with one key are chosen together */
    uint32_t first_point;
    uint32_t last_point;
    uint64_t kept_bytes; /* the inputs that are saved only for it */
    /* A rerun repeats those points, with their time and their weights. Any other region is an
     * operator, which takes `cost_ns` and reads saved tensors. */
    bool is_rerun;
    uint64_t cost_ns;
    uint64_t scratch_bytes;
    uint32_t sources[EBB_MOST_SOURCES]; /* 1 + the point that first saved each, or 0 */
} ebb_region;

typedef struct ebb_regions {
    const ebb_region *items; /* in the order of the forward pass */
    size_t count;
    const uint32_t *saved_at; /* for each piece: 1 + the point that first saved it, or 0 */
    uint64_t hook_ns; /* what a point takes that computes nothing; what is dropped has none */
    bool may_rest;    /* and so do without hooks altogether */
} ebb_regions;

/* Sets `chosen`, for each region, to whether recomputing it pays: by simulated time, and where
 * times are as good as equal by the bytes that are written. */
ebb_status ebb_choose_regions(const ebb_trace *trace, const ebb_plan_options *options,
                              const ebb_regions *regions, bool *chosen);

#endif
