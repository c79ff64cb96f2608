/* What the runtime measured over one whole step: the source of trace files and pictures. */
#ifndef EBB_PLAN_STEP_H
#define EBB_PLAN_STEP_H

#include "plan/plan.h"

/* One point, as it really ran. Times and traffic may count from any origin. */
typedef struct ebb_sample {
    uint64_t start_ns;
    uint64_t stall_ns;                       /* spent waiting for transfers within this point */
    uint64_t resident_bytes[EBB_ROLE_COUNT]; /* in the first tier, those in flight included */
    uint64_t unmovable_bytes;
    uint64_t read_bytes; /* cumulative, at the point's start */
    uint64_t written_bytes;
} ebb_sample;

/* Borrows its arrays. */
typedef struct ebb_step_trace {
    ebb_trace trace;
    ebb_plan_options options;
    /* The user's budget. What it has over the first tier's capacity is taken to be a reserve, which
     * stays the same at any other budget. */
    uint64_t budget_bytes;
    const ebb_sample *samples; /* one for each point of the trace */
    ebb_sample end;            /* after the last point: only its time and traffic count */
} ebb_step_trace;

#endif
