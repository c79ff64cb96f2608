/* Opening and destroying a device as a memory. */
#include <stdlib.h>

#include "memory/device/internal.h"
#include "os/memory.h"

#define SMALLEST_SEGMENT_BYTES (64 * EBB_KIB)

/* Larger segments mean fewer calls, and smaller ones a finer grain within the budgets. */
enum {
    FEWEST_SEGMENTS_IN_BUDGET = 128
};

static ebb_status check_options(const ebb_device_options *options) {
    const ebb_device_callbacks *callbacks = &options->callbacks;
    size_t segment_bytes = options->segment_bytes;
    if (!options->driver || !callbacks->obtain || !callbacks->give_back || !callbacks->disown ||
        !callbacks->usage || !callbacks->sum_squares) {
        return ebb_fail(EBB_INVALID, "a device needs its driver and its callbacks");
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

static size_t default_segment_bytes(const ebb_device *device) {
    size_t least_bytes = ebb_min(device->budget.total_bytes, device->pool.share_bytes);
    size_t segment_bytes = EBB_STRIPE_BYTES;
    while (segment_bytes > SMALLEST_SEGMENT_BYTES &&
           segment_bytes > least_bytes / FEWEST_SEGMENTS_IN_BUDGET) {
        segment_bytes /= 2;
    }
    return segment_bytes;
}

static ebb_status open_lower_tiers(ebb_device *device, const ebb_device_options *options) {
    ebb_pinned_pool *pool = &device->pool;
    ebb_queue_options disk = options->disk;
    disk.stripe_bytes = EBB_STRIPE_BYTES;
    EBB_TRY(ebb_queue_open(&disk, &device->space.queue));
    ebb_queue_info info = {.struct_size = sizeof info};
    EBB_TRY(ebb_queue_describe(device->space.queue, &info));
    pool->unit_bytes = ebb_max(ebb_os_memory_page_bytes(), info.alignment_bytes);
    pool->cap_bytes = options->pinned_bytes ? ebb_min(options->pinned_bytes, EBB_UNLIMITED_BYTES)
                                            : EBB_UNLIMITED_BYTES;
    ebb_device_learn_share(device, 0);
    device->segment_bytes =
        ebb_max(options->segment_bytes ? options->segment_bytes : default_segment_bytes(device),
                pool->unit_bytes);
    if (pool->cap_bytes < EBB_FEWEST_BUFFERS * device->segment_bytes) {
        return ebb_fail(EBB_OVER_BUDGET, "pinned memory needs at least %zu bytes",
                        EBB_FEWEST_BUFFERS * device->segment_bytes);
    }
    ebb_device_learn_share(device, 0);
    return EBB_OK;
}

ebb_status ebb_device_open(const ebb_device_options *options, ebb_device **device) {
    *device = NULL;
    EBB_TRY(check_options(options));
    ebb_device *made = calloc(1, sizeof *made);
    if (!made) {
        return ebb_out_of_memory("a device's scheduler");
    }
    ebb_sched_init(&made->sched, &ebb_device_table, made->report.roles);
    made->driver = options->driver;
    made->callbacks = options->callbacks;
    made->host = options->host;
    ebb_device_open_budget(made, options);
    if (ebb_device_ok(made, open_lower_tiers(made, options)) && ebb_device_open_lanes(made)) {
        made->sched.slice_bytes = made->segment_bytes;
        ebb_sched_open(&made->sched);
        made->sched.policy.smallest_bytes = EBB_DEVICE_SMALLEST_BYTES;
        *device = made;
        return EBB_OK;
    }
    ebb_error error = {0};
    ebb_error_keep(&error, ebb_sched_raise(&made->sched));
    ebb_device_destroy(made);
    return ebb_error_raise(&error);
}

/* No stream uses a buffer any more, whatever its event says. */
static void free_buffers(ebb_device *device) {
    for (ebb_rack rack = EBB_RACK_WRITING; rack <= EBB_RACK_READING; rack++) {
        ebb_buffer *buffer = NULL;
        while ((buffer = ebb_device_first_on(device, rack))) {
            ebb_device_finish(device, buffer);
        }
    }
    ebb_device_free_slabs(device);
}

static void free_blocks(ebb_device *device) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    EBB_EACH (ebb_block, block, device->sched.dying, link) {
        EBB_EACH_DEVICE_PIECE (piece, block) {
            if (piece->residence != EBB_AWAY && !ebb_device_order_home(device, piece)) {
                ebb_device_drain(device, piece->user);
            }
            if (piece->residence == EBB_ARRIVING ||
                (piece->residence == EBB_USABLE && !piece->owner)) {
                (void)callbacks->give_back(callbacks->context, piece->owner, piece->address);
            }
        }
        ebb_device_free_block(device, block);
    }
}

void ebb_device_destroy(ebb_device *device) {
    if (!device) {
        return;
    }
    /* The lock is never given up, so a notice from a callback is not heard. */
    (void)ebb_device_lock(device);
    ebb_sched_close(&device->sched);
    device->pages_on = false;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH (ebb_block, block, device->sched.by_role[role], link) {
            block->references = 1;
            ebb_sched_drop_reference(&device->sched, block);
        }
    }
    ebb_device_quiesce(device);
    free_buffers(device);
    free_blocks(device);
    ebb_device_free_marks(device);
    ebb_device_close_lanes(device);
    ebb_queue_close(device->space.queue);
    ebb_space_free(&device->space);
    pthread_mutex_unlock(&device->sched.lock);
    ebb_sched_destroy(&device->sched);
    free(device);
}
