#include "tasks/adamw.h"

#include "base/error.h"
#include "base/numbers.h"
#include "optim/kernels.h"

static ebb_status update(const void *context, const ebb_slice *slice) {
    const ebb_adamw_task *task = context;
    ebb_adamw_arrays arrays = {.struct_size = sizeof arrays,
                               .count = slice->count,
                               .dtype = task->dtype,
                               .gradient_dtype = task->gradient_dtype,
                               .parameter = slice->at[EBB_ARRAY_PARAMETER],
                               .gradient = slice->at[EBB_ARRAY_GRADIENT],
                               .exp_avg = slice->at[EBB_ARRAY_EXP_AVG],
                               .exp_avg_sq = slice->at[EBB_ARRAY_EXP_AVG_SQ],
                               .max_exp_avg_sq = slice->at[EBB_ARRAY_MAX_EXP_AVG_SQ],
                               .master = slice->at[EBB_ARRAY_MASTER]};
    return ebb_adamw_update(&task->options, &arrays);
}

static ebb_status scale(const void *context, const ebb_slice *slice) {
    const ebb_adamw_task *task = context;
    return ebb_scale_on(ebb_os_best_isa(), slice->at[EBB_ARRAY_GRADIENT], task->gradient_dtype,
                        slice->count, task->options.gradient_scale);
}

ebb_status ebb_adamw_announce(ebb_sched *sched, const ebb_adamw_task *task, ebb_job **job) {
    bool only_scales = !task->arrays[EBB_ARRAY_PARAMETER].storage;
    ebb_task whole = {.key = task->key,
                      .group_count = task->count,
                      .apply = only_scales ? scale : update,
                      .launch = only_scales ? NULL : task->launch,
                      .context = task,
                      .context_bytes = sizeof *task};
    /* An empty slice checks the rest now, while the caller can still be told. */
    EBB_TRY(whole.apply(task, &(ebb_slice){0}));
    const ebb_dtype dtypes[EBB_ARRAY_COUNT] = {
        task->dtype, task->gradient_dtype, EBB_F32, EBB_F32, EBB_F32, EBB_F32};
    for (ebb_adamw_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        ebb_range range = task->arrays[array];
        whole.operands[array] = (ebb_operand){range.storage, range.offset_bytes,
                                              range.storage ? ebb_dtype_bytes(dtypes[array]) : 0,
                                              only_scales || array != EBB_ARRAY_GRADIENT};
    }
    return ebb_sched_announce(sched, &whole, job);
}
