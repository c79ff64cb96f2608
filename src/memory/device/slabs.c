/* Pinned memory, which is pinned in large slabs and carved into buffers. Pinning is slow, and the
 * sizes that a step asks for change with its batch. */
#include <stdlib.h>

#include "memory/device/internal.h"
#include "os/buffer.h"
#include "os/memory.h"

static void take_off(ebb_pinned_pool *pool, ebb_buffer *buffer) {
    ebb_list_remove(&pool->racks[buffer->rack], &buffer->link);
    pool->rack_bytes[buffer->rack] -= buffer->size_bytes;
}

static void add_to(ebb_pinned_pool *pool, ebb_buffer *buffer, ebb_rack rack) {
    buffer->rack = rack;
    ebb_list_append(&pool->racks[rack], &buffer->link);
    pool->rack_bytes[rack] += buffer->size_bytes;
}

void ebb_device_put_on(ebb_device *device, ebb_buffer *buffer, ebb_rack rack) {
    take_off(&device->pool, buffer);
    add_to(&device->pool, buffer, rack);
}

/* One with an event, and no memory yet. */
static ebb_buffer *new_buffer(ebb_device *device) {
    ebb_list *spares = &device->pool.spare_buffers;
    ebb_buffer *buffer = EBB_ITEM(spares->last, ebb_buffer, link);
    if (buffer) {
        ebb_list_remove(spares, &buffer->link);
        return buffer;
    }
    buffer = calloc(1, sizeof *buffer);
    if (!buffer) {
        (void)ebb_device_ok(device, ebb_out_of_memory("a copy of a device tensor"));
    } else if (!EBB_DRIVE(device, event_create, false, &buffer->event)) {
        free(buffer);
        return NULL;
    }
    return buffer;
}

static void retire(ebb_pinned_pool *pool, ebb_buffer *buffer) {
    take_off(pool, buffer);
    *buffer = (ebb_buffer){.event = buffer->event};
    ebb_list_append(&pool->spare_buffers, &buffer->link);
}

static void pin(ebb_device *device, ebb_slab *slab) {
    ebb_pinned_pool *pool = &device->pool;
    ebb_report *report = &device->report;
    /* Resident even if pinning is refused, so that the process's size includes all of the pool. */
    ebb_os_memory_populate(slab->address, slab->size_bytes);
    slab->pinned =
        device->driver->table->host_pin(device->driver, slab->address, slab->size_bytes) == EBB_OK;
    pool->held_bytes += slab->size_bytes;
    pool->pageable_bytes += slab->pinned ? 0 : slab->size_bytes;
    report->pinned_peak_bytes = ebb_max(report->pinned_peak_bytes, pool->held_bytes);
    report->pageable_peak_bytes = ebb_max(report->pageable_peak_bytes, pool->pageable_bytes);
}

void ebb_device_add_slab(ebb_device *device, size_t size_bytes) {
    ebb_pinned_pool *pool = &device->pool;
    ebb_buffer *buffer = new_buffer(device);
    if (!buffer) {
        return;
    }
    ebb_slab *slab = calloc(1, sizeof *slab);
    char *address = slab ? ebb_os_buffer_map(size_bytes) : NULL;
    if (!address) {
        free(slab);
        ebb_list_append(&pool->spare_buffers, &buffer->link);
        (void)ebb_device_ok(device, ebb_out_of_memory("a copy of a device tensor"));
        return;
    }
    *slab = (ebb_slab){.address = address, .size_bytes = size_bytes, .first = buffer};
    ebb_list_append(&pool->slabs, &slab->link);
    pin(device, slab);
    buffer->slab = slab;
    buffer->address = address;
    buffer->size_bytes = size_bytes;
    add_to(pool, buffer, EBB_RACK_FREE);
}

void ebb_device_remove_slab(ebb_device *device, ebb_slab *slab) {
    ebb_pinned_pool *pool = &device->pool;
    ebb_driver *driver = device->driver;
    for (ebb_buffer *buffer = slab->first, *next = NULL; buffer; buffer = next) {
        next = buffer->next_in_slab;
        retire(pool, buffer);
    }
    ebb_list_remove(&pool->slabs, &slab->link);
    pool->held_bytes -= slab->size_bytes;
    pool->pageable_bytes -= slab->pinned ? 0 : slab->size_bytes;
    /* An address that the driver still knows must never be given to anyone else. */
    if (!slab->pinned ||
        ebb_device_driver_ok(device, driver->table->host_unpin(driver, slab->address))) {
        ebb_os_buffer_unmap(slab->address, slab->size_bytes);
    }
    free(slab);
}

/* Not as a buffer comes free, since whoever freed it may still look at it. */
static void join_free_buffers(ebb_device *device) {
    ebb_pinned_pool *pool = &device->pool;
    for (ebb_buffer *buffer = ebb_device_first_on(device, EBB_RACK_FREE); buffer;
         buffer = EBB_ITEM(buffer->link.next, ebb_buffer, link)) {
        ebb_buffer *next = NULL;
        while ((next = buffer->next_in_slab) && next->rack == EBB_RACK_FREE) {
            buffer->next_in_slab = next->next_in_slab;
            buffer->size_bytes += next->size_bytes;
            pool->rack_bytes[EBB_RACK_FREE] += next->size_bytes;
            retire(pool, next);
        }
    }
}

static bool cut(ebb_device *device, ebb_buffer *buffer, size_t size_bytes) {
    ebb_buffer *rest = new_buffer(device);
    if (!rest) {
        return false;
    }
    rest->slab = buffer->slab;
    rest->next_in_slab = buffer->next_in_slab;
    rest->address = buffer->address + size_bytes;
    rest->size_bytes = buffer->size_bytes - size_bytes;
    buffer->next_in_slab = rest;
    buffer->size_bytes = size_bytes;
    device->pool.rack_bytes[EBB_RACK_FREE] -= rest->size_bytes;
    add_to(&device->pool, rest, EBB_RACK_FREE);
    return true;
}

ebb_buffer *ebb_device_carve(ebb_device *device, size_t size_bytes) {
    join_free_buffers(device);
    ebb_buffer *best = NULL;
    EBB_EACH (ebb_buffer, buffer, device->pool.racks[EBB_RACK_FREE], link) {
        if (buffer->size_bytes >= size_bytes && (!best || buffer->size_bytes < best->size_bytes)) {
            best = buffer;
        }
    }
    return best && (best->size_bytes == size_bytes || cut(device, best, size_bytes)) ? best : NULL;
}

bool ebb_device_remove_empty_slab(ebb_device *device) {
    join_free_buffers(device);
    EBB_EACH (ebb_buffer, buffer, device->pool.racks[EBB_RACK_FREE], link) {
        if (buffer->size_bytes == buffer->slab->size_bytes) {
            ebb_device_remove_slab(device, buffer->slab);
            return true;
        }
    }
    return false;
}

void ebb_device_free_slabs(ebb_device *device) {
    ebb_pinned_pool *pool = &device->pool;
    EBB_EACH (ebb_slab, slab, pool->slabs, link) {
        ebb_device_remove_slab(device, slab);
    }
    EBB_EACH (ebb_buffer, buffer, pool->spare_buffers, link) {
        ebb_device_destroy_event(device, &buffer->event);
        free(buffer);
    }
}
