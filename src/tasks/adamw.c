#include "tasks/adamw.h"

#include "base/error.h"
#include "base/numbers.h"
#include "optim/kernels.h"

static bool has(const ebb_adamw_task *task, ebb_adamw_array array) {
    return task->arrays[array].storage || task->arrays[array].offset_bytes != 0;
}

static bool has_low_master(const ebb_adamw_task *task) {
    return task->dtype == EBB_BF16 &&
           (has(task, EBB_ARRAY_MASTER_TIES) || has(task, EBB_ARRAY_MOMENT_SCALES));
}

static ebb_adamw_arrays arrays_of(const ebb_slice *slice) {
    const ebb_adamw_task *task = slice->context;
    void *const *at = slice->at;
    bool has_codes = has(task, EBB_ARRAY_MOMENT_SCALES);
    bool has_low = has_low_master(task);
    return (ebb_adamw_arrays){.struct_size = sizeof(ebb_adamw_arrays),
                              .count = slice->count,
                              .dtype = task->dtype,
                              .gradient_dtype = task->gradient_dtype,
                              .parameter = at[EBB_ARRAY_PARAMETER],
                              .gradient = at[EBB_ARRAY_GRADIENT],
                              .exp_avg = has_codes ? NULL : at[EBB_ARRAY_EXP_AVG],
                              .exp_avg_sq = has_codes ? NULL : at[EBB_ARRAY_EXP_AVG_SQ],
                              .max_exp_avg_sq = at[EBB_ARRAY_MAX_EXP_AVG_SQ],
                              .master = has_low ? NULL : at[EBB_ARRAY_MASTER],
                              .master_low = has_low ? at[EBB_ARRAY_MASTER] : NULL,
                              .master_ties = at[EBB_ARRAY_MASTER_TIES],
                              .exp_avg_codes = has_codes ? at[EBB_ARRAY_EXP_AVG] : NULL,
                              .exp_avg_sq_codes = has_codes ? at[EBB_ARRAY_EXP_AVG_SQ] : NULL,
                              .moment_scales = at[EBB_ARRAY_MOMENT_SCALES]};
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

static ebb_operand operand_of(const ebb_adamw_task *task, ebb_adamw_array array) {
    size_t moment_bytes = has(task, EBB_ARRAY_MOMENT_SCALES) ? 1 : sizeof(float);
    const size_t item_bytes[EBB_ARRAY_COUNT] = {
        [EBB_ARRAY_PARAMETER] = ebb_dtype_bytes(task->dtype),
        [EBB_ARRAY_GRADIENT] = ebb_dtype_bytes(task->gradient_dtype),
        [EBB_ARRAY_EXP_AVG] = moment_bytes,
        [EBB_ARRAY_EXP_AVG_SQ] = moment_bytes,
        [EBB_ARRAY_MAX_EXP_AVG_SQ] = sizeof(float),
        [EBB_ARRAY_MASTER] = has_low_master(task) ? sizeof(int16_t) : sizeof(float),
        [EBB_ARRAY_MASTER_TIES] = 1,
        [EBB_ARRAY_MOMENT_SCALES] = 2 * sizeof(float)};
    return (ebb_operand){.storage = task->arrays[array].storage,
                         .offset_bytes = task->arrays[array].offset_bytes,
                         .group_bytes = item_bytes[array],
                         .write = array != EBB_ARRAY_GRADIENT || !has(task, EBB_ARRAY_PARAMETER),
                         .sharers = array >= EBB_ARRAY_MASTER_TIES ? EBB_STATE_GROUP : 0};
}

ebb_status ebb_adamw_announce(ebb_sched *sched, const ebb_adamw_task *task, ebb_job **job) {
    bool only_scales = !has(task, EBB_ARRAY_PARAMETER);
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
        whole.operands[array] = has(task, array) ? operand_of(task, array) : (ebb_operand){0};
    }
    return ebb_sched_announce(sched, &whole, job);
}
