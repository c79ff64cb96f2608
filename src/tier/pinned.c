/* The pool of pinned buffers. Each is made at the size that was asked for, to a page, and is kept:
 * pinning is slow, and the next step asks for the same sizes. */
#include <stdlib.h>

#include "os/buffer.h"
#include "os/memory.h"
#include "runtime/sharing.h"
#include "tier/internal.h"

/* A full pool lends a buffer this many times too large, before it unpins one to pin another. */
enum {
    MOST_OVERSIZE = 4
};

static void take_off(ebb_pinned_pool *pool, ebb_buffer *buffer) {
    ebb_list_remove(&pool->racks[buffer->rack], &buffer->link);
    pool->rack_bytes[buffer->rack] -= buffer->size_bytes;
}

static void add_to(ebb_pinned_pool *pool, ebb_buffer *buffer, ebb_rack rack) {
    buffer->rack = rack;
    ebb_list_append(&pool->racks[rack], &buffer->link);
    pool->rack_bytes[rack] += buffer->size_bytes;
}

void ebb_tier_put_on(ebb_tier_runtime *runtime, ebb_buffer *buffer, ebb_rack rack) {
    take_off(&runtime->pool, buffer);
    add_to(&runtime->pool, buffer, rack);
}

static ebb_buffer *create_buffer(ebb_tier_runtime *runtime, size_t size_bytes) {
    ebb_pinned_pool *pool = &runtime->pool;
    ebb_tier_report *report = &runtime->report;
    ebb_buffer *buffer = calloc(1, sizeof *buffer);
    char *address = buffer ? ebb_os_buffer_map(size_bytes) : NULL;
    if (!address) {
        free(buffer);
        (void)ebb_tier_ok(runtime, ebb_out_of_memory("a copy of a device tensor"));
        return NULL;
    }
    /* Resident even if pinning is refused, so that the process's size includes all of the pool. */
    ebb_os_memory_populate(address, size_bytes);
    buffer->address = address;
    buffer->size_bytes = size_bytes;
    buffer->pinned =
        runtime->device->table->host_pin(runtime->device, address, size_bytes) == EBB_OK;
    add_to(pool, buffer, EBB_RACK_FREE);
    pool->held_bytes += size_bytes;
    pool->pageable_bytes += buffer->pinned ? 0 : size_bytes;
    report->pinned_peak_bytes = ebb_max(report->pinned_peak_bytes, pool->held_bytes);
    report->pageable_peak_bytes = ebb_max(report->pageable_peak_bytes, pool->pageable_bytes);
    if (!EBB_DRIVE(runtime, event_create, false, &buffer->event)) {
        ebb_tier_destroy_buffer(runtime, buffer);
        return NULL;
    }
    return buffer;
}

void ebb_tier_destroy_buffer(ebb_tier_runtime *runtime, ebb_buffer *buffer) {
    ebb_pinned_pool *pool = &runtime->pool;
    ebb_device *device = runtime->device;
    take_off(pool, buffer);
    pool->held_bytes -= buffer->size_bytes;
    pool->pageable_bytes -= buffer->pinned ? 0 : buffer->size_bytes;
    ebb_tier_destroy_event(runtime, &buffer->event);
    /* An address that the driver still knows must never be given to anyone else. */
    if (!buffer->pinned ||
        ebb_tier_driver_ok(runtime, device->table->host_unpin(device, buffer->address))) {
        ebb_os_buffer_unmap(buffer->address, buffer->size_bytes);
    }
    free(buffer);
}

static void set_share(ebb_tier_runtime *runtime, size_t share_bytes) {
    ebb_pinned_pool *pool = &runtime->pool;
    /* The gap keeps small changes in the rest of the process from unpinning anything. */
    size_t limit_bytes = ebb_min(pool->cap_bytes, share_bytes - share_bytes / 16);
    pool->share_bytes = ebb_min(pool->cap_bytes, share_bytes);
    pool->limit_bytes = ebb_max(limit_bytes, EBB_FEWEST_BUFFERS * runtime->segment_bytes);
}

void ebb_tier_learn_share(ebb_tier_runtime *runtime, size_t coming_bytes) {
    ebb_runtime *host = runtime->host;
    size_t held_bytes = runtime->pool.held_bytes;
    set_share(runtime,
              host ? ebb_runtime_share(host, held_bytes, coming_bytes).most_bytes : SIZE_MAX);
}

void ebb_tier_watch_host(ebb_tier_runtime *runtime) {
    size_t held_bytes = runtime->pool.held_bytes;
    size_t least_bytes = EBB_FEWEST_BUFFERS * runtime->segment_bytes;
    if (runtime->host) {
        set_share(runtime, ebb_runtime_watch(runtime->host, held_bytes, least_bytes).most_bytes);
    }
}

static ebb_buffer *smallest_free(const ebb_tier_runtime *runtime, size_t size_bytes) {
    ebb_buffer *best = NULL;
    for (ebb_link *link = runtime->pool.racks[EBB_RACK_FREE].last; link; link = link->previous) {
        ebb_buffer *buffer = EBB_ITEM(link, ebb_buffer, link);
        if (buffer->size_bytes == size_bytes) {
            return buffer;
        }
        if (buffer->size_bytes > size_bytes && (!best || buffer->size_bytes < best->size_bytes)) {
            best = buffer;
        }
    }
    return best;
}

static bool may_grow(ebb_tier_runtime *runtime, size_t size_bytes) {
    const ebb_pinned_pool *pool = &runtime->pool;
    if (pool->held_bytes + size_bytes > pool->limit_bytes) {
        return false;
    }
    ebb_tier_learn_share(runtime, size_bytes);
    return pool->held_bytes + size_bytes <= pool->limit_bytes;
}

/* Takes the oldest buffer of a rack one move closer to being free. False if there is none. */
static bool work_on(ebb_tier_runtime *runtime, ebb_rack rack) {
    ebb_buffer *buffer = ebb_tier_first_on(runtime, rack);
    if (!buffer) {
        return false;
    }
    if (ebb_buffer_is_busy(buffer)) {
        ebb_tier_finish(runtime, buffer);
    } else if (rack == EBB_RACK_DUE || rack == EBB_RACK_KEPT) {
        ebb_tier_spill(runtime, buffer);
    } else if (rack == EBB_RACK_FREE) {
        ebb_tier_destroy_buffer(runtime, buffer);
    } else {
        ebb_tier_drop_buffer(runtime, buffer->segment);
    }
    return true;
}

/* One move towards a free buffer, the cheapest first. False when none is left. */
static bool work_for_buffer(ebb_tier_runtime *runtime) {
    static const ebb_rack ORDER[] = {EBB_RACK_CACHED,      EBB_RACK_DUE,       EBB_RACK_WRITING,
                                     EBB_RACK_DOWNLOADING, EBB_RACK_UPLOADING, EBB_RACK_MAPPED,
                                     EBB_RACK_REDUNDANT,   EBB_RACK_KEPT,      EBB_RACK_AHEAD,
                                     EBB_RACK_READING};
    for (size_t i = 0; i < sizeof ORDER / sizeof *ORDER; i++) {
        if (work_on(runtime, ORDER[i])) {
            return true;
        }
    }
    return false;
}

ebb_buffer *ebb_tier_take_buffer(ebb_tier_runtime *runtime, size_t size_bytes, bool wait) {
    size_bytes = ebb_round_up(size_bytes, runtime->pool.unit_bytes);
    while (!ebb_tier_has_failed(runtime)) {
        ebb_buffer *buffer = smallest_free(runtime, size_bytes);
        if (buffer && buffer->size_bytes == size_bytes) {
            return buffer;
        }
        if (may_grow(runtime, size_bytes)) {
            return create_buffer(runtime, size_bytes);
        }
        if (buffer && buffer->size_bytes <= MOST_OVERSIZE * size_bytes) {
            return buffer;
        }
        if (work_on(runtime, EBB_RACK_CACHED) || work_on(runtime, EBB_RACK_FREE)) {
            continue;
        }
        if (!wait) {
            break;
        }
        if (!work_for_buffer(runtime)) {
            return create_buffer(runtime, size_bytes); /* the few that are held are oversized */
        }
    }
    return NULL;
}

static void shrink(ebb_tier_runtime *runtime) {
    ebb_pinned_pool *pool = &runtime->pool;
    while (pool->held_bytes > pool->limit_bytes && !ebb_tier_has_failed(runtime) &&
           (work_on(runtime, EBB_RACK_FREE) || work_for_buffer(runtime))) {
    }
    pool->fell_short |=
        pool->held_bytes > pool->share_bytes && pool->limit_bytes > pool->share_bytes;
}

/* A plan leaves room for the copies on their way. With none, nobody knows where those will stay. */
static bool is_crowded(const ebb_tier_runtime *runtime) {
    const size_t *bytes = runtime->pool.rack_bytes;
    size_t limit_bytes = runtime->pool.limit_bytes;
    size_t staying_bytes = bytes[EBB_RACK_KEPT] + bytes[EBB_RACK_REDUNDANT] +
                           (runtime->course.on_course ? 0 : bytes[EBB_RACK_DOWNLOADING]);
    return staying_bytes > limit_bytes - limit_bytes / 8;
}

void ebb_tier_tend_pool(ebb_tier_runtime *runtime) {
    ebb_pinned_pool *pool = &runtime->pool;
    if (pool->held_bytes > pool->share_bytes) {
        shrink(runtime);
    }
    while (!ebb_tier_has_failed(runtime) &&
           (work_on(runtime, EBB_RACK_DUE) ||
            (is_crowded(runtime) &&
             (work_on(runtime, EBB_RACK_REDUNDANT) || work_on(runtime, EBB_RACK_KEPT))))) {
    }
}
