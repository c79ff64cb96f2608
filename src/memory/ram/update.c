/* Streams AdamW through memory. Each slice is a point of the step like any other, so the plan
 * overlaps reading, updating and writing, and hides them behind whatever else the step does. */
#include <stdlib.h>

#include "base/interrupt.h"
#include "memory/ram/internal.h"
#include "optim/kernels.h"

size_t ebb_slice_count(const ebb_runtime *runtime) {
    return ebb_is_open(runtime) ? runtime->store.chunk_bytes / sizeof(float) : SIZE_MAX / 8;
}

static size_t element_bytes(const ebb_update_task *task, ebb_update_array array) {
    if (array == EBB_ARRAY_PARAMETER) {
        return ebb_dtype_bytes(task->dtype);
    }
    return array == EBB_ARRAY_GRADIENT ? ebb_dtype_bytes(task->gradient_dtype) : sizeof(float);
}

ebb_range ebb_update_slice(const ebb_runtime *runtime, const ebb_update_task *task,
                           ebb_update_array array, size_t first) {
    ebb_range slice = task->arrays[array];
    slice.offset_bytes += first * element_bytes(task, array);
    slice.size_bytes =
        ebb_min(ebb_slice_count(runtime), task->count - first) * element_bytes(task, array);
    return slice;
}

static bool only_scales(const ebb_update_task *task) {
    return !task->arrays[EBB_ARRAY_PARAMETER].storage;
}

static ebb_status compute(const ebb_update_task *task, const ebb_range *slices, size_t count) {
    void *at[EBB_ARRAY_COUNT];
    for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        char *storage = (char *)slices[array].storage;
        at[array] = storage ? storage + slices[array].offset_bytes : NULL;
    }
    if (only_scales(task)) {
        return ebb_scale_on(ebb_os_best_isa(), at[EBB_ARRAY_GRADIENT], task->gradient_dtype, count,
                            task->options.gradient_scale);
    }
    ebb_adamw_arrays arrays = ebb_arrays_at(at, count, task->dtype, task->gradient_dtype);
    return ebb_adamw_update(&task->options, &arrays);
}

static ebb_status hold_next_slice(ebb_runtime *runtime, ebb_update *update, ebb_range *slices,
                                  ebb_hold **hold) {
    const ebb_update_task *task = &update->task;
    EBB_TRY(ebb_hold_create(EBB_ARRAY_COUNT, hold));
    ebb_place_optimizer_state(runtime);
    ebb_activity activity = runtime->session.activity;
    if (activity == EBB_FORWARD && ebb_is_driver(runtime)) {
        runtime->session.activity = EBB_UPDATING; /* only so that the trace shows it as such */
    }
    uint64_t point = ebb_reach_point(runtime, ebb_hash(task->key, update->done_count), false);
    runtime->session.activity = activity;
    for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        slices[array] = ebb_update_slice(runtime, task, array, update->done_count);
        ebb_hold_add(runtime, *hold, ebb_span_of(runtime, slices[array]),
                     array != EBB_ARRAY_GRADIENT || only_scales(task));
    }
    ebb_guide_follow(runtime, point);
    if (ebb_hold_request(runtime, *hold) && point) {
        ebb_look_past_update(runtime, update);
    }
    return ebb_hold_await(runtime, hold);
}

static ebb_status run_slice(ebb_runtime *runtime, ebb_update *update) {
    ebb_range slices[EBB_ARRAY_COUNT];
    ebb_hold *hold = NULL;
    ebb_lock(runtime);
    /* A signal handler may finish this very update, so none runs while a slice is in hand. */
    ebb_watch watch = ebb_watch_exchange((ebb_watch){0});
    ebb_status status = hold_next_slice(runtime, update, slices, &hold);
    (void)ebb_watch_exchange(watch);
    EBB_TRY(ebb_unlock(runtime, status));
    size_t count = slices[EBB_ARRAY_EXP_AVG].size_bytes / sizeof(float);
    status = compute(&update->task, slices, count);
    ebb_lock(runtime);
    ebb_hold_release(runtime, hold);
    update->done_count += status == EBB_OK ? count : 0;
    return ebb_unlock(runtime, status);
}

ebb_status ebb_runtime_expect_update(ebb_runtime *runtime, const ebb_update_task *task,
                                     ebb_update **update) {
    /* Updating no elements checks the rest now, while the caller can still be told. */
    EBB_TRY(compute(task, task->arrays, 0));
    *update = calloc(1, sizeof **update);
    if (!*update) {
        return ebb_out_of_memory("an update");
    }
    (*update)->task = *task;
    ebb_lock(runtime);
    ebb_list_append(&runtime->updates, &(*update)->link);
    return ebb_unlock(runtime, EBB_OK);
}

ebb_status ebb_runtime_run_update(ebb_runtime *runtime, ebb_update *update) {
    while (update->done_count < update->task.count) {
        EBB_TRY(run_slice(runtime, update));
        EBB_TRY(ebb_watch_is_due() ? ebb_watch_ask() : EBB_OK);
    }
    return EBB_OK;
}

void ebb_runtime_drop_update(ebb_runtime *runtime, ebb_update *update) {
    ebb_lock(runtime);
    ebb_list_remove(&runtime->updates, &update->link);
    (void)ebb_unlock(runtime, EBB_OK);
    free(update);
}
