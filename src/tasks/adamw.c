#include "tasks/adamw.h"

#include "base/error.h"
#include "base/numbers.h"
#include "optim/kernels.h"

static ebb_adamw_arrays arrays_of(const ebb_slice *slice) {
    const ebb_adamw_task *task = slice->context;
    return (ebb_adamw_arrays){.struct_size = sizeof(ebb_adamw_arrays),
                              .count = slice->count,
                              .dtype = task->dtype,
                              .gradient_dtype = task->gradient_dtype,
                              .parameter = slice->at[EBB_ARRAY_PARAMETER],
                              .gradient = slice->at[EBB_ARRAY_GRADIENT],
                              .exp_avg = slice->at[EBB_ARRAY_EXP_AVG],
                              .exp_avg_sq = slice->at[EBB_ARRAY_EXP_AVG_SQ],
                              .max_exp_avg_sq = slice->at[EBB_ARRAY_MAX_EXP_AVG_SQ],
                              .master = slice->at[EBB_ARRAY_MASTER]};
}

static ebb_status update(const ebb_slice *batch) {
    ebb_adamw_call calls[EBB_MOST_SLICES];
    size_t count = 0;
    for (const ebb_slice *slice = batch; slice; slice = slice->next) {
        const ebb_adamw_task *task = slice->context;
        calls[count++] = (ebb_adamw_call){&task->options, arrays_of(slice)};
    }
    return count == 1 ? ebb_adamw_update(calls->options, &calls->arrays)
                      : ebb_adamw_update_all(ebb_os_best_isa(), calls, count);
}

/* What could fail was checked at the announcement, but for the alignment, which slices share. */
static ebb_status scale(const ebb_slice *batch) {
    for (const ebb_slice *slice = batch; slice; slice = slice->next) {
        const ebb_adamw_task *task = slice->context;
        EBB_TRY(ebb_scale_on(ebb_os_best_isa(), slice->at[EBB_ARRAY_GRADIENT], task->gradient_dtype,
                             slice->count, task->options.gradient_scale));
    }
    return EBB_OK;
}

static size_t element_bytes(const ebb_adamw_task *task, ebb_adamw_array array) {
    if (!task->arrays[array].storage && task->arrays[array].offset_bytes == 0) {
        return 0;
    }
    const ebb_dtype dtypes[EBB_ARRAY_COUNT] = {task->dtype, task->gradient_dtype};
    return ebb_dtype_bytes(dtypes[array]);
}

ebb_status ebb_adamw_announce(ebb_sched *sched, const ebb_adamw_task *task, ebb_job **job) {
    bool only_scales = element_bytes(task, EBB_ARRAY_PARAMETER) == 0;
    ebb_task whole = {.key = task->key,
                      .group_count = task->count,
                      .apply = only_scales ? scale : update,
                      .launch = only_scales ? NULL : task->launch,
                      .scratch_bytes = task->scratch_bytes,
                      .context = task,
                      .context_bytes = sizeof *task};
    /* An empty slice checks the rest now, while the caller can still be told. */
    EBB_TRY(whole.apply(&(ebb_slice){.context = task}));
    for (ebb_adamw_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        ebb_range range = task->arrays[array];
        whole.operands[array] = (ebb_operand){.storage = range.storage,
                                              .offset_bytes = range.offset_bytes,
                                              .group_bytes = element_bytes(task, array),
                                              .write = only_scales || array != EBB_ARRAY_GRADIENT};
    }
    return ebb_sched_announce(sched, &whole, job);
}
