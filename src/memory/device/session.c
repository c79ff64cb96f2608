/* Opening and destroying the device runtime. */
#include <stdlib.h>

#include "memory/device/internal.h"
#include "os/buffer.h"

#define SMALLEST_SEGMENT_BYTES (64 * EBB_KIB)

/* Larger segments mean fewer calls, and smaller ones a finer grain within the budgets. */
enum {
    FEWEST_SEGMENTS_IN_BUDGET = 128
};

static ebb_status check_options(const ebb_tier_options *options) {
    const ebb_tier_callbacks *callbacks = &options->callbacks;
    size_t segment_bytes = options->segment_bytes;
    if (!options->device || !callbacks->obtain || !callbacks->give_back || !callbacks->disown ||
        !callbacks->usage || !callbacks->update || !callbacks->sum_squares) {
        return ebb_fail(EBB_INVALID, "the device runtime needs a device and its callbacks");
    }
    if (options->device_bytes == 0) {
        return ebb_fail(EBB_INVALID, "the device's budget must not be 0");
    }
    if (segment_bytes != 0 && ((segment_bytes & (segment_bytes - 1)) != 0 ||
                               segment_bytes < 4 * EBB_KIB || segment_bytes > EBB_STRIPE_BYTES)) {
        return ebb_fail(EBB_INVALID, "a segment is a power of two from 4 KiB to 32 MiB, not %zu",
                        segment_bytes);
    }
    return EBB_OK;
}

static size_t default_segment_bytes(const ebb_tier_runtime *runtime) {
    size_t least_bytes = ebb_min(runtime->budget.total_bytes, runtime->pool.share_bytes);
    size_t segment_bytes = EBB_STRIPE_BYTES;
    while (segment_bytes > SMALLEST_SEGMENT_BYTES &&
           segment_bytes > least_bytes / FEWEST_SEGMENTS_IN_BUDGET) {
        segment_bytes /= 2;
    }
    return segment_bytes;
}

static ebb_status open_lower_tiers(ebb_tier_runtime *runtime, const ebb_tier_options *options) {
    ebb_pinned_pool *pool = &runtime->pool;
    ebb_queue_options disk = options->disk;
    disk.stripe_bytes = EBB_STRIPE_BYTES;
    EBB_TRY(ebb_queue_open(&disk, &runtime->space.queue));
    ebb_queue_info info = {.struct_size = sizeof info};
    EBB_TRY(ebb_queue_describe(runtime->space.queue, &info));
    pool->unit_bytes = ebb_max(ebb_os_buffer_page_bytes(), info.alignment_bytes);
    pool->cap_bytes = options->pinned_bytes ? ebb_min(options->pinned_bytes, EBB_UNLIMITED_BYTES)
                                            : EBB_UNLIMITED_BYTES;
    ebb_tier_learn_share(runtime, 0);
    runtime->segment_bytes =
        ebb_max(options->segment_bytes ? options->segment_bytes : default_segment_bytes(runtime),
                pool->unit_bytes);
    if (pool->cap_bytes < EBB_FEWEST_BUFFERS * runtime->segment_bytes) {
        return ebb_fail(EBB_OVER_BUDGET, "pinned memory needs at least %zu bytes",
                        EBB_FEWEST_BUFFERS * runtime->segment_bytes);
    }
    ebb_tier_learn_share(runtime, 0);
    return EBB_OK;
}

ebb_status ebb_tier_open(const ebb_tier_options *options, ebb_tier_runtime **runtime) {
    *runtime = NULL;
    EBB_TRY(check_options(options));
    ebb_tier_runtime *made = calloc(1, sizeof *made);
    if (!made) {
        return ebb_out_of_memory("the device runtime");
    }
    pthread_mutex_init(&made->lock, NULL);
    made->device = options->device;
    made->callbacks = options->callbacks;
    made->host = options->host;
    made->policy =
        (ebb_tier_policy){EBB_STATE_PLANNED, EBB_PLANNED, EBB_PLANNED, EBB_TIER_SMALLEST_BYTES};
    ebb_tier_open_budget(made, options);
    if (ebb_tier_ok(made, open_lower_tiers(made, options)) && ebb_tier_open_lanes(made)) {
        ebb_tier_start_recording(made);
        *runtime = made;
        return EBB_OK;
    }
    ebb_error error = ebb_tier_is_broken(made) ? made->driver_error : made->error;
    ebb_tier_destroy(made);
    return ebb_error_raise(&error);
}

ebb_status ebb_tier_set_policy(ebb_tier_runtime *runtime, ebb_tier_policy policy) {
    if ((unsigned)policy.state_mode >= EBB_STATE_MODE_COUNT) {
        return ebb_fail(EBB_INVALID, "unknown mode %d for optimizer state", (int)policy.state_mode);
    }
    if (policy.state_mode == EBB_STATE_VIRTUAL && !runtime->device->facts.maps_host_memory) {
        return ebb_fail(EBB_UNSUPPORTED,
                        "%s cannot address host memory, which virtual optimizer state needs",
                        runtime->device->facts.name);
    }
    if (ebb_tier_lock(runtime)) {
        runtime->policy = policy;
        runtime->state_placed = false;
        ebb_tier_place_state(runtime);
    }
    return ebb_tier_unlock(runtime);
}

static void free_handles(const ebb_list *list, size_t link_offset) {
    for (ebb_link *link = list->first, *next = NULL; link; link = next) {
        next = link->next;
        free(ebb_link_item(link, link_offset));
    }
}

/* No stream uses a buffer any more, whatever its event says. */
static void free_buffers(ebb_tier_runtime *runtime) {
    for (ebb_rack rack = EBB_RACK_WRITING; rack <= EBB_RACK_READING; rack++) {
        ebb_buffer *buffer = NULL;
        while ((buffer = ebb_tier_first_on(runtime, rack))) {
            ebb_tier_finish(runtime, buffer);
        }
    }
    ebb_tier_free_slabs(runtime);
}

static void free_blocks(ebb_tier_runtime *runtime) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    ebb_tier_block *block = NULL;
    while ((block = EBB_ITEM(runtime->dying.first, ebb_tier_block, link))) {
        EBB_EACH_PIECE (piece, block) {
            if (piece->state != EBB_PIECE_ABSENT && !ebb_tier_order_home(runtime, piece)) {
                ebb_tier_drain(runtime, piece->user);
            }
            if (piece->state == EBB_PIECE_ARRIVING ||
                (piece->state == EBB_PIECE_RESIDENT && !block->owner)) {
                (void)callbacks->give_back(callbacks->context, block->owner, piece->address);
            }
        }
        ebb_tier_free_block(runtime, block);
    }
}

void ebb_tier_destroy(ebb_tier_runtime *runtime) {
    if (!runtime) {
        return;
    }
    /* The lock is never given up, so a notice from a callback is not heard. */
    (void)ebb_tier_lock(runtime);
    runtime->closed = true;
    runtime->pages_on = false;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        ebb_tier_block *block = NULL;
        while ((block = EBB_ITEM(runtime->by_role[role].first, ebb_tier_block, link))) {
            block->references = 1;
            ebb_tier_drop_reference(runtime, block);
        }
    }
    ebb_tier_quiesce(runtime);
    free_buffers(runtime);
    free_blocks(runtime);
    free_handles(&runtime->holds, offsetof(ebb_tier_hold, link));
    free_handles(&runtime->saved, offsetof(ebb_tier_saved, link));
    free_handles(&runtime->updates, offsetof(ebb_tier_update, link));
    ebb_tier_free_marks(runtime);
    ebb_tier_close_lanes(runtime);
    ebb_queue_close(runtime->space.queue);
    ebb_space_free(&runtime->space);
    ebb_map_free(&runtime->block_by_name);
    ebb_recorder_free(&runtime->recorder);
    ebb_recorder_free(&runtime->previous);
    ebb_plan_free(&runtime->course.plan);
    pthread_mutex_unlock(&runtime->lock);
    pthread_mutex_destroy(&runtime->lock);
    free(runtime);
}
