#include "swap/space.h"

#include <stdlib.h>

#include "base/error.h"
#include "io/queue_files.h"
#include "os/memory.h"
#include "os/process.h"

enum {
    UNUSED_STEPS = 8
};

typedef struct forked_child {
    ebb_link link;
    uint64_t fork; /* it maps what was taken before this fork and dropped after it */
    ebb_child_watch watch;
} forked_child;

/* The page cache writes back whole folios, of up to a huge page. Two extents in one folio would
 * let a write to a shared mapping of one overwrite the other. */
static size_t alignment_for(size_t size_bytes) {
    size_t alignment = EBB_HUGE_PAGE_BYTES;
    while (alignment < ebb_min(size_bytes, EBB_STRIPE_BYTES)) {
        alignment *= 2;
    }
    return alignment;
}

static void discard_unused(ebb_space *space, uint64_t dropped_by_step) {
    for (size_t index = 0; index < EBB_CLASS_COUNT; index++) {
        EBB_EACH (ebb_extent, extent, space->free[index], link) {
            if (extent->reserved_bytes > 0 && extent->dropped_step <= dropped_by_step) {
                ebb_queue_discard(space->queue, extent->offset, extent->reserved_bytes);
                space->reserved_bytes -= extent->reserved_bytes;
                extent->reserved_bytes = 0;
            }
        }
    }
}

static void put_away(ebb_space *space, ebb_extent *extent) {
    extent->dropped_step = space->step_count;
    ebb_list_append(ebb_space_is_shared(space, extent)
                        ? &space->quarantine
                        : &space->free[ebb_class_index(extent->class_bytes)],
                    &extent->link);
}

static void forget_children(ebb_space *space, bool living_too) {
    EBB_EACH (forked_child, child, space->children, link) {
        if (living_too || ebb_os_child_watch_ended(&child->watch)) {
            ebb_list_remove(&space->children, &child->link);
            ebb_os_child_watch_close(&child->watch);
            free(child);
        }
    }
}

static void end_quarantines(ebb_space *space) {
    forget_children(space, false);
    ebb_list waiting = space->quarantine;
    space->quarantine = (ebb_list){0};
    EBB_EACH (ebb_extent, extent, waiting, link) {
        put_away(space, extent);
    }
}

static ebb_status reserve(ebb_space *space, ebb_extent *extent, size_t size_bytes) {
    if (extent->reserved_bytes >= size_bytes) {
        return EBB_OK;
    }
    ebb_status status = ebb_queue_reserve(space->queue, extent->offset, size_bytes);
    if (status == EBB_DISK_FULL) {
        end_quarantines(space);
        discard_unused(space, UINT64_MAX);
        status = ebb_queue_reserve(space->queue, extent->offset, size_bytes);
    }
    if (status == EBB_OK) {
        space->reserved_bytes += size_bytes - extent->reserved_bytes;
        extent->reserved_bytes = size_bytes;
    }
    return status;
}

ebb_status ebb_space_take(ebb_space *space, size_t size_bytes, ebb_extent **extent) {
    size_t class_bytes = ebb_class_round(size_bytes);
    ebb_list *free_list = &space->free[ebb_class_index(class_bytes)];
    ebb_extent *taken = EBB_ITEM(free_list->last, ebb_extent, link);
    if (taken) {
        ebb_list_remove(free_list, &taken->link);
    } else {
        taken = calloc(1, sizeof *taken);
        if (!taken) {
            return ebb_out_of_memory("an extent of swap space");
        }
        taken->class_bytes = class_bytes;
        taken->offset = ebb_round_up(space->end_offset, alignment_for(class_bytes));
        space->end_offset = taken->offset + class_bytes;
    }
    taken->references = 1;
    taken->mapped = false;
    taken->taken_fork = space->fork_count;
    ebb_status status = reserve(space, taken, size_bytes);
    if (status != EBB_OK) {
        ebb_space_drop(space, taken);
        return status;
    }
    *extent = taken;
    return EBB_OK;
}

void ebb_space_drop(ebb_space *space, ebb_extent *extent) {
    if (extent && --extent->references == 0) {
        extent->dropped_fork = space->fork_count;
        put_away(space, extent);
    }
}

bool ebb_space_is_shared(const ebb_space *space, const ebb_extent *extent) {
    uint64_t last_fork = extent->references ? space->fork_count : extent->dropped_fork;
    if (!extent->mapped) {
        return false;
    }
    if (extent->taken_fork < space->unwatched_fork) {
        return true;
    }
    EBB_EACH (forked_child, child, space->children, link) {
        if (extent->taken_fork < child->fork && child->fork <= last_fork) {
            return true;
        }
    }
    return false;
}

void ebb_space_tidy(ebb_space *space) {
    end_quarantines(space);
    if (++space->step_count > UNUSED_STEPS) {
        discard_unused(space, space->step_count - UNUSED_STEPS);
    }
}

void ebb_space_before_fork(ebb_space *space) {
    end_quarantines(space);
    space->fork_count++;
    forked_child *child = calloc(1, sizeof *child);
    if (child && ebb_os_child_watch_open(&child->watch)) {
        child->fork = space->fork_count;
        ebb_list_append(&space->children, &child->link);
    } else {
        free(child);
        space->unwatched_fork = space->fork_count;
    }
}

void ebb_space_after_fork(ebb_space *space) {
    if (space->children.last) {
        ebb_os_child_watch_arm(&EBB_ITEM(space->children.last, forked_child, link)->watch);
    }
}

static void free_extents(ebb_list *list) {
    EBB_EACH (ebb_extent, extent, *list, link) {
        free(extent);
    }
}

void ebb_space_free(ebb_space *space) {
    forget_children(space, true);
    for (size_t index = 0; index < EBB_CLASS_COUNT; index++) {
        free_extents(&space->free[index]);
    }
    free_extents(&space->quarantine);
    *space = (ebb_space){0};
}

ebb_disk_facts ebb_space_facts(const ebb_space *space, size_t least_bytes) {
    ebb_queue_info info = {.struct_size = sizeof info};
    (void)ebb_queue_describe(space->queue, &info);
    return (ebb_disk_facts){info.read_bytes + info.written_bytes,
                            ebb_per_second(info.read_bytes, least_bytes, info.read_ns),
                            ebb_per_second(info.written_bytes, least_bytes, info.write_ns),
                            info.in_memory};
}

uint64_t ebb_space_capacity_bytes(const ebb_space *space) {
    return space->reserved_bytes + ebb_queue_free_bytes(space->queue);
}
