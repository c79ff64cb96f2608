/* A trace, with what was measured over its step: the source of trace files and pictures. */
#ifndef EBB_PLAN_STEP_H
#define EBB_PLAN_STEP_H

#include "plan/plan.h"

/* One point, as it really ran. The sizes are those at its start. */
typedef struct ebb_sample {
    uint64_t duration_ns;
    uint64_t stall_ns;   /* of that, spent waiting for transfers */
    uint64_t read_bytes; /* into the first tier, counted from any origin */
    uint64_t written_bytes;
    uint64_t unmovable_bytes;
    uint64_t resident_bytes[EBB_ROLE_COUNT]; /* in the first tier, those in flight included */
    uint64_t recomputed_bytes;               /* during the point */
} ebb_sample;

typedef struct ebb_step_trace {
    ebb_trace trace;           /* its last point is the end of the step, and takes no time */
    ebb_plan_options options;  /* the first tier's capacity is the budget */
    const ebb_sample *samples; /* one for each point */
} ebb_step_trace;

#endif
