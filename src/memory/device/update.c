/* Streams AdamW, on the device or on the host. Each slice is a point of the step like any other. */
#include <stdlib.h>

#include "memory/device/internal.h"
#include "os/clock.h"

#define EACH_ARRAY(array, task)                                            \
    for (ebb_update_array array = 0; (array) < EBB_ARRAY_COUNT; (array)++) \
        if ((task)->arrays[array])

static size_t bytes_per_element(const ebb_tier_task *task, ebb_update_array array) {
    return array >= EBB_ARRAY_EXP_AVG
               ? sizeof(float)
               : ebb_dtype_bytes(array == EBB_ARRAY_GRADIENT ? task->gradient_dtype : task->dtype);
}

static size_t start_bytes(const ebb_tier_task *task, ebb_update_array array) {
    if (array == EBB_ARRAY_PARAMETER) {
        return task->parameter_offset_bytes;
    }
    return array == EBB_ARRAY_GRADIENT ? task->gradient_offset_bytes : 0;
}

ebb_spot ebb_tier_element(const ebb_tier_runtime *runtime, const ebb_tier_task *task,
                          ebb_update_array array, size_t index) {
    return ebb_tier_spot(runtime, task->arrays[array],
                         start_bytes(task, array) + index * bytes_per_element(task, array));
}

static ebb_status run_kernel(const ebb_tier_task *task, void *const *at, size_t count) {
    ebb_adamw_arrays arrays = ebb_arrays_at(at, count, task->dtype, task->gradient_dtype);
    return ebb_adamw_update(&task->options, &arrays);
}

/* One slice: as many elements as lie in one segment of each array that is cut. */
typedef struct slice_work {
    ebb_tier_update *update;
    size_t count;
    ebb_spot spots[EBB_ARRAY_COUNT];
    bool in_ram[EBB_ARRAY_COUNT]; /* its segment is held */
} slice_work;

static slice_work next_slice(const ebb_tier_runtime *runtime, ebb_tier_update *update) {
    const ebb_tier_task *task = &update->task;
    slice_work work = {.update = update, .count = task->count - update->done_count};
    EACH_ARRAY (array, task) {
        ebb_spot spot = ebb_tier_element(runtime, task, array, update->done_count);
        work.spots[array] = spot;
        if (array >= EBB_ARRAY_EXP_AVG || runtime->policy.state_mode == EBB_STATE_HOST) {
            work.count = ebb_min(work.count, (spot.segment->size_bytes - spot.offset_bytes) /
                                                 bytes_per_element(task, array));
        }
    }
    return work;
}

static void release_segments(ebb_tier_runtime *runtime, const slice_work *work) {
    for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        if (work->in_ram[array]) {
            ebb_tier_release_segment(runtime, work->spots[array].segment);
        }
    }
}

/* Where pinning was refused the device cannot reach the slice, which then streams through. */
static bool map_slice(ebb_tier_runtime *runtime, ebb_spot spot, ebb_tier_place *place) {
    ebb_segment *segment = spot.segment;
    if (!segment->piece->host_side || segment->piece->state != EBB_PIECE_ABSENT ||
        !ebb_tier_hold_segment(runtime, segment, true)) {
        return false;
    }
    ebb_buffer *buffer = segment->buffer;
    const ebb_slab *slab = buffer->slab;
    if (!slab->pinned || !EBB_DRIVE(runtime, host_map, slab->address, &place->base)) {
        ebb_tier_release_segment(runtime, segment);
        return false;
    }
    place->base += (size_t)(buffer->address - slab->address);
    place->host = buffer->address;
    place->offset_bytes = spot.offset_bytes;
    ebb_tier_send_away(runtime, segment->piece); /* a plan may have called for it */
    return true;
}

static void launch(ebb_tier_runtime *runtime, slice_work *work, ebb_tier_slice *slice) {
    EACH_ARRAY (array, &work->update->task) {
        const ebb_segment *segment = work->spots[array].segment;
        if (!work->in_ram[array]) {
            slice->arrays[array] = (ebb_tier_place){.base = segment->piece->address,
                                                    .offset_bytes = segment->offset_bytes +
                                                                    work->spots[array].offset_bytes,
                                                    .owner = segment->piece->block->owner};
        }
    }
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    if (ebb_tier_ok(runtime, callbacks->update(callbacks->context, slice, runtime->stream))) {
        work->update->done_count += work->count;
    }
    /* After a failure too, since some of its work may be on the stream. */
    EACH_ARRAY (array, &work->update->task) {
        if (work->in_ram[array]) {
            ebb_tier_lend(runtime, work->spots[array].segment);
        }
    }
}

static void update_on_device(ebb_tier_runtime *runtime, slice_work *work, uint64_t point,
                             ebb_tier_hold *hold) {
    const ebb_tier_task *task = &work->update->task;
    ebb_tier_slice slice = {.key = task->key,
                            .options = task->options,
                            .dtype = task->dtype,
                            .gradient_dtype = task->gradient_dtype,
                            .count = work->count};
    EACH_ARRAY (array, task) {
        work->in_ram[array] = map_slice(runtime, work->spots[array], &slice.arrays[array]);
        if (!work->in_ram[array]) {
            ebb_tier_add_to_hold(runtime, hold, work->spots[array].segment->piece,
                                 array != EBB_ARRAY_GRADIENT);
        }
    }
    ebb_tier_follow(runtime, point);
    ebb_tier_look_past_update(runtime, work->update, ebb_tier_request(runtime, hold));
    ebb_tier_await(runtime, hold);
    ebb_tier_begin_stretch(runtime);
    if (!ebb_tier_has_failed(runtime)) {
        launch(runtime, work, &slice);
    }
}

static void compute_on_host(ebb_tier_runtime *runtime, slice_work *work) {
    const ebb_tier_task *task = &work->update->task;
    void *at[EBB_ARRAY_COUNT] = {0};
    EACH_ARRAY (array, task) {
        at[array] = work->spots[array].segment->buffer->address + work->spots[array].offset_bytes;
    }
    uint64_t start_ns = ebb_os_now_ns();
    if (!ebb_tier_ok(runtime, run_kernel(task, at, work->count))) {
        return;
    }
    runtime->host_update_ns += ebb_os_now_ns() - start_ns;
    runtime->host_updated_count += work->count;
    work->update->done_count += work->count;
    EACH_ARRAY (array, task) {
        if (array != EBB_ARRAY_GRADIENT) {
            ebb_tier_commit(runtime, work->spots[array],
                            work->count * bytes_per_element(task, array));
            work->in_ram[array] = false;
        }
    }
}

/* Gradients come down and parameters go up only if they are on the device at all. */
static void update_on_host(ebb_tier_runtime *runtime, slice_work *work, uint64_t point) {
    const ebb_tier_task *task = &work->update->task;
    ebb_tier_follow(runtime, point);
    ebb_tier_clear(runtime, 0);
    ebb_tier_keep_moving(runtime);
    EACH_ARRAY (array, task) {
        (void)ebb_tier_finish_arriving(runtime, work->spots[array].segment->piece);
    }
    EACH_ARRAY (array, task) {
        work->in_ram[array] = !ebb_tier_has_failed(runtime) &&
                              ebb_tier_hold_segment(runtime, work->spots[array].segment, true);
    }
    ebb_tier_look_past_update(runtime, work->update, false);
    ebb_tier_begin_stretch(runtime);
    if (!ebb_tier_has_failed(runtime)) {
        compute_on_host(runtime, work);
    }
}

static void run_slice(ebb_tier_runtime *runtime, ebb_tier_update *update) {
    ebb_tier_hold *hold = ebb_tier_create_hold(runtime, EBB_ARRAY_COUNT);
    if (!hold) {
        return;
    }
    slice_work work = next_slice(runtime, update);
    uint64_t point =
        ebb_tier_reach_point(runtime, ebb_hash(update->task.key, update->done_count), false);
    if (runtime->policy.state_mode == EBB_STATE_HOST) {
        update_on_host(runtime, &work, point);
    } else {
        update_on_device(runtime, &work, point, hold);
    }
    release_segments(runtime, &work);
    ebb_tier_end_hold(runtime, hold);
}

ebb_status ebb_tier_run_update(ebb_tier_runtime *runtime, ebb_device_stream stream,
                               ebb_tier_update *update) {
    if (ebb_tier_enter(runtime, stream)) {
        ebb_tier_place_state(runtime);
    }
    while (update->done_count < update->task.count && !ebb_tier_has_failed(runtime)) {
        run_slice(runtime, update);
        ebb_tier_end_stretch(runtime);
        ebb_tier_collect(runtime);
    }
    return ebb_tier_leave(runtime);
}

static bool fits_block(const ebb_tier_task *task, ebb_update_array array) {
    const ebb_tier_block *block = task->arrays[array];
    size_t element_bytes = bytes_per_element(task, array);
    size_t offset_bytes = start_bytes(task, array);
    size_t room_count = ebb_excess(block->size_bytes, offset_bytes) / element_bytes;
    if (array >= EBB_ARRAY_EXP_AVG) {
        return !block->owner && room_count == task->count;
    }
    return block->owner && block->movable && offset_bytes % element_bytes == 0 &&
           room_count >= task->count;
}

/* Updating no elements checks the rest now, while the caller can still be told. */
static ebb_status check_task(const ebb_tier_task *task) {
    static float nothing;
    void *at[EBB_ARRAY_COUNT] = {0};
    for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        if (task->arrays[array] ? !fits_block(task, array) : array <= EBB_ARRAY_EXP_AVG_SQ) {
            return ebb_fail(EBB_INVALID,
                            "array %d of an update of %zu elements is missing, or does not fit it",
                            (int)array, task->count);
        }
        at[array] = task->arrays[array] ? &nothing : NULL;
    }
    return run_kernel(task, at, 0);
}

static ebb_tier_update *expect(ebb_tier_runtime *runtime, const ebb_tier_task *task) {
    ebb_tier_update *update = calloc(1, sizeof *update);
    if (!update) {
        (void)ebb_tier_ok(runtime, ebb_out_of_memory("an update"));
        return NULL;
    }
    update->task = *task;
    ebb_update_load *load = &runtime->load;
    load->count += task->count;
    EACH_ARRAY (array, task) {
        task->arrays[array]->references++;
        size_t *state_bytes = array == EBB_ARRAY_MASTER ? &load->master_bytes : &load->moment_bytes;
        *(array < EBB_ARRAY_EXP_AVG ? &load->weight_bytes : state_bytes) +=
            task->count * bytes_per_element(task, array);
    }
    ebb_list_append(&runtime->updates, &update->link);
    return update;
}

ebb_status ebb_tier_expect_update(ebb_tier_runtime *runtime, const ebb_tier_task *task,
                                  ebb_tier_update **update) {
    *update = NULL;
    if (ebb_tier_lock(runtime) && ebb_tier_ok(runtime, check_task(task))) {
        *update = expect(runtime, task);
    }
    return ebb_tier_unlock(runtime);
}
