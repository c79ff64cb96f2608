/* The host's way to a block's bytes, a segment at a time, wherever they are. */
#include <string.h>

#include "memory/device/internal.h"

ebb_spot ebb_device_spot(const ebb_device *device, const ebb_block *block, size_t offset_bytes) {
    /* The segments of all its pieces lie in one row. */
    return (ebb_spot){ebb_device_pieces(block)->segments + offset_bytes / device->segment_bytes,
                      offset_bytes % device->segment_bytes};
}

bool ebb_device_finish_arriving(ebb_device *device, ebb_device_piece *piece) {
    if (piece->residence == EBB_ARRIVING) {
        return ebb_device_arrive(device, piece);
    }
    if (piece->residence == EBB_USABLE) {
        ebb_device_use(device, piece);
    }
    return !ebb_sched_has_failed(&device->sched);
}

void ebb_device_commit(ebb_device *device, ebb_spot spot, size_t size_bytes) {
    ebb_segment *segment = spot.segment;
    ebb_device_piece *piece = segment->piece;
    ebb_device_stream inward = device->inward.stream;
    ebb_device_note_change(device, segment);
    if (piece->residence == EBB_USABLE) {
        device->usable_copies |= ebb_device_is_reachable(piece->base.block);
        /* A copy that has been given up may still be reading the bytes. */
        if (piece->has_stale_downloads) {
            ebb_device_finish_downloads(device, piece);
        }
        (void)(ebb_device_order(device, EBB_WAIT_TO_OVERWRITE, inward, device->sched.stream) &&
               ebb_device_upload(device, segment, spot.offset_bytes, size_bytes) &&
               ebb_device_order(device, EBB_WAIT_FOR_NEW_BYTES, device->sched.stream, inward));
    }
    ebb_device_release_segment(device, segment);
}

static ebb_status check_range(const ebb_block *block, size_t offset_bytes, size_t size_bytes) {
    if (!block || offset_bytes > block->size_bytes ||
        size_bytes > block->size_bytes - offset_bytes) {
        return ebb_fail(EBB_INVALID, "%zu bytes at offset %zu lie outside their block", size_bytes,
                        offset_bytes);
    }
    return EBB_OK;
}

static void read_part(ebb_device *device, ebb_spot spot, size_t size_bytes, char *to,
                      bool reads_on) {
    ebb_segment *segment = spot.segment;
    if (segment->blank) {
        memset(to, 0, size_bytes);
    } else if (ebb_device_hold_segment(device, segment, true)) {
        if (reads_on && !segment[1].blank) {
            (void)ebb_device_stage(device, segment + 1);
        }
        memcpy(to, segment->buffer->address + spot.offset_bytes, size_bytes);
        ebb_device_release_segment(device, segment);
    }
}

static void write_part(ebb_device *device, ebb_spot spot, size_t size_bytes, const char *from) {
    ebb_segment *segment = spot.segment;
    if (ebb_device_finish_arriving(device, segment->piece) &&
        ebb_device_hold_segment(device, segment, size_bytes < segment->size_bytes)) {
        memcpy(segment->buffer->address + spot.offset_bytes, from, size_bytes);
        ebb_device_commit(device, spot, size_bytes);
    }
}

ebb_status ebb_device_transfer(ebb_device *device, ebb_device_stream stream, ebb_block *block,
                               size_t offset_bytes, size_t size_bytes, void *host, bool write) {
    EBB_TRY(check_range(block, offset_bytes, size_bytes));
    if (!host && size_bytes > 0) {
        return ebb_fail(EBB_INVALID, "the host's side of the copy is NULL");
    }
    if (ebb_sched_enter(&device->sched, stream)) {
        ebb_sched_place_state(&device->sched);
        ebb_device_learn_share(device, 0);
    }
    ebb_status status = EBB_OK;
    for (size_t done = 0, part = 0;
         done < size_bytes && status == EBB_OK && !ebb_sched_has_failed(&device->sched);
         done += part) {
        ebb_spot spot = ebb_device_spot(device, block, offset_bytes + done);
        ebb_device_piece *piece = spot.segment->piece;
        part = ebb_min(size_bytes - done, spot.segment->size_bytes - spot.offset_bytes);
        if (piece->residence == EBB_USABLE) {
            ebb_device_use(device, piece);
        }
        if (write) {
            write_part(device, spot, part, (char *)host + done);
        } else {
            read_part(device, spot, part, (char *)host + done, done + part < size_bytes);
        }
        ebb_device_tend_pool(device);
        status = ebb_sched_heed_interrupt(&device->sched);
    }
    return ebb_sched_leave(&device->sched, status);
}

static void discard(ebb_device *device, ebb_segment *segment) {
    ebb_device_piece *piece = segment->piece;
    if (piece->residence == EBB_ARRIVING && piece->base.pins == 0) {
        ebb_device_give_up_fetch(device, piece);
    }
    if (piece->residence == EBB_USABLE) {
        ebb_device_invalidate(device, piece);
        ebb_sched_requeue(&device->sched, &piece->base);
    } else if (piece->residence == EBB_AWAY && segment->holds == 0) {
        ebb_device_drop_copy(device, segment);
        segment->blank = true;
    }
}

/* It collects no transfers, since one that has read ahead may have found the damage. */
ebb_status ebb_device_discard(ebb_device *device, ebb_block *block, size_t offset_bytes,
                              size_t size_bytes) {
    EBB_TRY(check_range(block, offset_bytes, size_bytes));
    size_t end_bytes = offset_bytes + size_bytes;
    (void)ebb_device_lock(device);
    for (size_t at = ebb_round_up(offset_bytes, device->segment_bytes);
         at < end_bytes && !ebb_sched_has_failed(&device->sched); at += device->segment_bytes) {
        ebb_segment *segment = ebb_device_spot(device, block, at).segment;
        if (at + segment->size_bytes <= end_bytes) {
            discard(device, segment);
        }
    }
    return ebb_device_unlock(device);
}

bool ebb_device_is_damaged(ebb_device *device, const ebb_block *block) {
    bool damaged = false;
    (void)ebb_device_lock(device);
    for (size_t i = 0; i < ebb_divide_up(block->size_bytes, device->segment_bytes); i++) {
        damaged |= ebb_device_pieces(block)->segments[i].damaged;
    }
    (void)ebb_sched_unlock(&device->sched, EBB_OK);
    return damaged;
}
