/* One parameter's AdamW update, as a task for the scheduler. */
#ifndef EBB_TASKS_ADAMW_H
#define EBB_TASKS_ADAMW_H

#include "ebbtide/adamw.h"
#include "sched/sched.h"

/* The task's operands. */
typedef enum ebb_adamw_array {
    EBB_ARRAY_PARAMETER,
    EBB_ARRAY_GRADIENT,
    EBB_ARRAY_EXP_AVG,
    EBB_ARRAY_EXP_AVG_SQ,
    EBB_ARRAY_MAX_EXP_AVG_SQ, /* from here on, each may be absent */
    EBB_ARRAY_MASTER,
    /* With either of these, a bf16 parameter's master is `master_low`. With the second, the moments
     * are codes. */
    EBB_ARRAY_MASTER_TIES,
    EBB_ARRAY_MOMENT_SCALES,
    EBB_ARRAY_COUNT
} ebb_adamw_array;

/* The task's context. With no storage but the gradient's, it multiplies that by
 * `options.gradient_scale`, in place. */
typedef struct ebb_adamw_task {
    uint64_t key; /* the parameter's */
    ebb_adamw_options options;
    ebb_dtype dtype;
    ebb_dtype gradient_dtype;
    size_t count;
    ebb_range arrays[EBB_ARRAY_COUNT]; /* as in ebb_operand; their sizes follow from `count` */
    /* The same arithmetic for a device, and whatever that needs. Master weights follow their
     * parameter: see ebbtide/adamw.h. */
    ebb_kernel *launch;
    void *launcher;
    size_t scratch_bytes; /* for each element */
} ebb_adamw_task;

ebb_status ebb_adamw_announce(ebb_sched *sched, const ebb_adamw_task *task, ebb_job **job);

#endif
