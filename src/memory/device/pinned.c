/* The pool of pinned buffers: when it grows and shrinks, and which copy makes way for another. */
#include "memory/device/internal.h"

/* A slab is small beside the pool, of which one may be unused, and large beside a segment, of which
 * a part may be left over at the end of each. */
enum {
    SLABS_IN_POOL = 16,
    FEWEST_SEGMENTS_IN_SLAB = 4,
    MOST_SEGMENTS_IN_SLAB = 16,
    EARLY_SHARES_IN_POOL = 32
};

static void set_share(ebb_device *device, size_t share_bytes) {
    ebb_pinned_pool *pool = &device->pool;
    /* The gap keeps small changes in the rest of the process from unpinning anything. */
    size_t limit_bytes = ebb_min(pool->cap_bytes, share_bytes - share_bytes / 16);
    pool->share_bytes = ebb_min(pool->cap_bytes, share_bytes);
    pool->limit_bytes = ebb_max(limit_bytes, EBB_FEWEST_BUFFERS * device->segment_bytes);
}

void ebb_device_learn_share(ebb_device *device, size_t coming_bytes) {
    ebb_ram *host = device->host;
    size_t held_bytes = device->pool.held_bytes;
    set_share(device,
              host ? ebb_ram_share(host, held_bytes, coming_bytes, 0).most_bytes : SIZE_MAX);
}

void ebb_device_watch_host(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    size_t held_bytes = device->pool.held_bytes;
    size_t least_bytes = EBB_FEWEST_BUFFERS * device->segment_bytes;
    if (device->host && sched->training && sched->activity != EBB_IDLE) {
        set_share(device, ebb_ram_share(device->host, held_bytes, 0, least_bytes).most_bytes);
    }
}

static size_t next_slab_bytes(const ebb_device *device) {
    const ebb_pinned_pool *pool = &device->pool;
    size_t share_bytes = SLABS_IN_POOL * device->segment_bytes;
    size_t count = ebb_max(pool->held_bytes / share_bytes, FEWEST_SEGMENTS_IN_SLAB);
    count = ebb_min(ebb_min(count, MOST_SEGMENTS_IN_SLAB), pool->limit_bytes / share_bytes);
    size_t left_bytes = ebb_excess(pool->limit_bytes, pool->held_bytes);
    return ebb_min(ebb_max(count, 1) * device->segment_bytes,
                   left_bytes - left_bytes % pool->unit_bytes);
}

/* By a slab with room for `size_bytes`. False if the limit forbids it. */
static bool grow(ebb_device *device, size_t size_bytes) {
    size_t slab_bytes = next_slab_bytes(device);
    if (slab_bytes >= size_bytes) {
        ebb_device_learn_share(device, slab_bytes);
        slab_bytes = ebb_min(slab_bytes, next_slab_bytes(device));
    }
    if (slab_bytes < size_bytes) {
        return false;
    }
    ebb_device_add_slab(device, slab_bytes);
    return true;
}

/* Whole copies of pieces that keep their place on the device until it is wanted, as it may never
 * be: a plan made for another length sends other pieces than a lack of room does. */
static bool has_many_early_copies(const ebb_device *device) {
    static const ebb_rack RACKS[] = {EBB_RACK_DOWNLOADING, EBB_RACK_KEPT};
    const ebb_pinned_pool *pool = &device->pool;
    size_t left_bytes = ebb_max(pool->held_bytes / EARLY_SHARES_IN_POOL,
                                FEWEST_SEGMENTS_IN_SLAB * device->segment_bytes);
    for (size_t i = 0; i < sizeof RACKS / sizeof *RACKS; i++) {
        for (ebb_link *link = pool->racks[RACKS[i]].last; link && left_bytes > 0;
             link = link->previous) {
            const ebb_segment *segment = EBB_ITEM(link, ebb_buffer, link)->segment;
            const ebb_device_piece *piece = segment ? segment->piece : NULL;
            if (piece && piece->outbound && !piece->line &&
                piece->base.placement != EBB_PLACE_OFFLOAD) {
                left_bytes = ebb_excess(left_bytes, segment->size_bytes);
            }
        }
    }
    return left_bytes == 0;
}

/* Takes a buffer that is neither free nor held one move closer to being free. */
static void work_on_buffer(ebb_device *device, ebb_buffer *buffer) {
    if (ebb_buffer_is_busy(buffer)) {
        ebb_device_finish(device, buffer);
    } else if (buffer->rack == EBB_RACK_DUE || buffer->rack == EBB_RACK_KEPT) {
        ebb_device_spill(device, buffer);
    } else {
        ebb_device_drop_buffer(device, buffer->segment);
    }
}

/* The same for the oldest of a rack. False if there is none. */
static bool work_on(ebb_device *device, ebb_rack rack) {
    ebb_buffer *buffer = ebb_device_first_on(device, rack);
    if (buffer) {
        work_on_buffer(device, buffer);
    }
    return buffer != NULL;
}

/* One move towards a free buffer, the cheapest first. False when none is left. */
static bool work_for_buffer(ebb_device *device) {
    static const ebb_rack ORDER[] = {EBB_RACK_CACHED,      EBB_RACK_DUE,       EBB_RACK_WRITING,
                                     EBB_RACK_DOWNLOADING, EBB_RACK_UPLOADING, EBB_RACK_MAPPED,
                                     EBB_RACK_REDUNDANT,   EBB_RACK_KEPT,      EBB_RACK_AHEAD,
                                     EBB_RACK_READING};
    for (size_t i = 0; i < sizeof ORDER / sizeof *ORDER; i++) {
        if (work_on(device, ORDER[i])) {
            return true;
        }
    }
    return false;
}

ebb_buffer *ebb_device_take_buffer(ebb_device *device, size_t size_bytes, bool wait) {
    size_bytes = ebb_round_up(size_bytes, device->pool.unit_bytes);
    while (!ebb_sched_has_failed(&device->sched)) {
        ebb_buffer *buffer = ebb_device_carve(device, size_bytes);
        if (buffer || ebb_sched_has_failed(&device->sched)) {
            return buffer;
        }
        bool may_grow = wait || !has_many_early_copies(device);
        if ((may_grow && grow(device, size_bytes)) || work_on(device, EBB_RACK_CACHED) ||
            ebb_device_remove_empty_slab(device)) {
            continue;
        }
        if (!wait) {
            break;
        }
        if (!work_for_buffer(device)) {
            ebb_device_add_slab(device, size_bytes); /* the few that are held leave no gap */
        }
    }
    return NULL;
}

/* What emptying it would cost, or SIZE_MAX while the host is at work in it. */
static size_t bytes_to_move(const ebb_slab *slab) {
    size_t size_bytes = 0;
    for (const ebb_buffer *buffer = slab->first; buffer; buffer = buffer->next_in_slab) {
        if (buffer->segment && buffer->segment->holds > 0) {
            return SIZE_MAX;
        }
        size_bytes += buffer->rack < EBB_RACK_CACHED ? buffer->size_bytes : 0;
    }
    return size_bytes;
}

static ebb_slab *cheapest_slab(const ebb_pinned_pool *pool) {
    ebb_slab *cheapest = NULL;
    size_t least_bytes = SIZE_MAX;
    for (ebb_link *link = pool->slabs.last; link; link = link->previous) {
        ebb_slab *slab = EBB_ITEM(link, ebb_slab, link);
        size_t size_bytes = bytes_to_move(slab);
        if (size_bytes < least_bytes) {
            cheapest = slab;
            least_bytes = size_bytes;
        }
    }
    return cheapest;
}

/* In rounds, so that its writes overlap. */
static void empty_and_remove(ebb_device *device, ebb_slab *slab) {
    bool is_empty = false;
    while (!is_empty && !ebb_sched_has_failed(&device->sched)) {
        is_empty = true;
        for (ebb_buffer *buffer = slab->first; buffer; buffer = buffer->next_in_slab) {
            is_empty &= buffer->rack == EBB_RACK_FREE;
            if (buffer->rack != EBB_RACK_FREE && !ebb_sched_has_failed(&device->sched)) {
                work_on_buffer(device, buffer);
            }
        }
    }
    if (is_empty) {
        ebb_device_remove_slab(device, slab);
    }
}

static void shrink(ebb_device *device) {
    ebb_pinned_pool *pool = &device->pool;
    ebb_slab *slab = NULL;
    while (pool->held_bytes > pool->limit_bytes && !ebb_sched_has_failed(&device->sched) &&
           (slab = cheapest_slab(pool))) {
        empty_and_remove(device, slab);
    }
    pool->fell_short |=
        pool->held_bytes > pool->share_bytes && pool->limit_bytes > pool->share_bytes;
}

/* A plan leaves room for the copies on their way. With none, nobody knows where those will stay. */
static bool is_crowded(const ebb_device *device) {
    const size_t *bytes = device->pool.rack_bytes;
    size_t limit_bytes = device->pool.limit_bytes;
    size_t staying_bytes = bytes[EBB_RACK_KEPT] + bytes[EBB_RACK_REDUNDANT] +
                           (device->sched.progress.on_plan ? 0 : bytes[EBB_RACK_DOWNLOADING]);
    return staying_bytes > limit_bytes - limit_bytes / 8;
}

void ebb_device_tend_pool(ebb_device *device) {
    ebb_pinned_pool *pool = &device->pool;
    if (pool->held_bytes > pool->share_bytes) {
        shrink(device);
    }
    while (!ebb_sched_has_failed(&device->sched) &&
           (work_on(device, EBB_RACK_DUE) ||
            (is_crowded(device) &&
             (work_on(device, EBB_RACK_REDUNDANT) || work_on(device, EBB_RACK_KEPT))))) {
    }
}
