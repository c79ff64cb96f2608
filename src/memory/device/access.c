/* The host's way to a block's bytes, a segment at a time, wherever they are. */
#include <string.h>

#include "memory/device/internal.h"

ebb_spot ebb_tier_spot(const ebb_tier_runtime *runtime, ebb_tier_block *block,
                       size_t offset_bytes) {
    /* The segments of all its pieces lie in one row. */
    return (ebb_spot){block->pieces->segments + offset_bytes / runtime->segment_bytes,
                      offset_bytes % runtime->segment_bytes};
}

bool ebb_tier_finish_arriving(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->state == EBB_PIECE_ARRIVING) {
        return ebb_tier_arrive(runtime, piece);
    }
    if (piece->state == EBB_PIECE_RESIDENT) {
        ebb_tier_use(runtime, piece);
    }
    return !ebb_tier_has_failed(runtime);
}

void ebb_tier_commit(ebb_tier_runtime *runtime, ebb_spot spot, size_t size_bytes) {
    ebb_segment *segment = spot.segment;
    ebb_tier_piece *piece = segment->piece;
    ebb_device_stream inward = runtime->inward.stream;
    ebb_tier_note_change(runtime, segment);
    if (piece->state == EBB_PIECE_RESIDENT) {
        runtime->usable_copies |= ebb_tier_is_reachable(piece->block);
        /* A copy that has been given up may still be reading the bytes. */
        if (piece->has_stale_downloads) {
            ebb_tier_finish_downloads(runtime, piece);
        }
        (void)(ebb_tier_order(runtime, EBB_WAIT_TO_OVERWRITE, inward, runtime->stream) &&
               ebb_tier_upload(runtime, segment, spot.offset_bytes, size_bytes) &&
               ebb_tier_order(runtime, EBB_WAIT_FOR_NEW_BYTES, runtime->stream, inward));
    }
    ebb_tier_release_segment(runtime, segment);
}

static ebb_status check_range(const ebb_tier_block *block, size_t offset_bytes, size_t size_bytes) {
    if (!block || offset_bytes > block->size_bytes ||
        size_bytes > block->size_bytes - offset_bytes) {
        return ebb_fail(EBB_INVALID, "%zu bytes at offset %zu lie outside their block", size_bytes,
                        offset_bytes);
    }
    return EBB_OK;
}

static void read_part(ebb_tier_runtime *runtime, ebb_spot spot, size_t size_bytes, char *to,
                      bool reads_on) {
    ebb_segment *segment = spot.segment;
    if (segment->blank) {
        memset(to, 0, size_bytes);
    } else if (ebb_tier_hold_segment(runtime, segment, true)) {
        if (reads_on && !segment[1].blank) {
            (void)ebb_tier_stage(runtime, segment + 1);
        }
        memcpy(to, segment->buffer->address + spot.offset_bytes, size_bytes);
        ebb_tier_release_segment(runtime, segment);
    }
}

static void write_part(ebb_tier_runtime *runtime, ebb_spot spot, size_t size_bytes,
                       const char *from) {
    ebb_segment *segment = spot.segment;
    if (ebb_tier_finish_arriving(runtime, segment->piece) &&
        ebb_tier_hold_segment(runtime, segment, size_bytes < segment->size_bytes)) {
        memcpy(segment->buffer->address + spot.offset_bytes, from, size_bytes);
        ebb_tier_commit(runtime, spot, size_bytes);
    }
}

/* Writes if there is a `from`. */
static ebb_status transfer(ebb_tier_runtime *runtime, ebb_device_stream stream,
                           ebb_tier_block *block, size_t offset_bytes, size_t size_bytes, char *to,
                           const char *from) {
    EBB_TRY(check_range(block, offset_bytes, size_bytes));
    if (!to && !from && size_bytes > 0) {
        return ebb_fail(EBB_INVALID, "the host's side of the copy is NULL");
    }
    if (ebb_tier_enter(runtime, stream)) {
        ebb_tier_place_state(runtime);
        ebb_tier_learn_share(runtime, 0);
    }
    for (size_t done = 0, part = 0; done < size_bytes && !ebb_tier_has_failed(runtime);
         done += part) {
        ebb_spot spot = ebb_tier_spot(runtime, block, offset_bytes + done);
        ebb_tier_piece *piece = spot.segment->piece;
        part = ebb_min(size_bytes - done, spot.segment->size_bytes - spot.offset_bytes);
        if (piece->state == EBB_PIECE_RESIDENT) {
            ebb_tier_use(runtime, piece);
        }
        if (from) {
            write_part(runtime, spot, part, from + done);
        } else {
            read_part(runtime, spot, part, to + done, done + part < size_bytes);
        }
        ebb_tier_tend_pool(runtime);
    }
    return ebb_tier_leave(runtime);
}

ebb_status ebb_tier_read(ebb_tier_runtime *runtime, ebb_device_stream stream, ebb_tier_block *block,
                         size_t offset_bytes, size_t size_bytes, void *to) {
    return transfer(runtime, stream, block, offset_bytes, size_bytes, to, NULL);
}

ebb_status ebb_tier_write(ebb_tier_runtime *runtime, ebb_device_stream stream,
                          ebb_tier_block *block, size_t offset_bytes, size_t size_bytes,
                          const void *from) {
    return transfer(runtime, stream, block, offset_bytes, size_bytes, NULL, from);
}

static void discard(ebb_tier_runtime *runtime, ebb_segment *segment) {
    ebb_tier_piece *piece = segment->piece;
    if (piece->state == EBB_PIECE_ARRIVING && piece->pins == 0) {
        ebb_tier_give_up_fetch(runtime, piece);
    }
    if (piece->state == EBB_PIECE_RESIDENT) {
        ebb_tier_invalidate(runtime, piece);
        ebb_tier_restand(runtime, piece);
    } else if (piece->state == EBB_PIECE_ABSENT && segment->holds == 0) {
        ebb_tier_drop_copy(runtime, segment);
        segment->blank = true;
    }
}

/* It collects no transfers, since one that has read ahead may have found the damage. */
ebb_status ebb_tier_discard(ebb_tier_runtime *runtime, ebb_tier_block *block, size_t offset_bytes,
                            size_t size_bytes) {
    EBB_TRY(check_range(block, offset_bytes, size_bytes));
    size_t end_bytes = offset_bytes + size_bytes;
    (void)ebb_tier_lock(runtime);
    for (size_t at = ebb_round_up(offset_bytes, runtime->segment_bytes);
         at < end_bytes && !ebb_tier_has_failed(runtime); at += runtime->segment_bytes) {
        ebb_segment *segment = ebb_tier_spot(runtime, block, at).segment;
        if (at + segment->size_bytes <= end_bytes) {
            discard(runtime, segment);
        }
    }
    return ebb_tier_unlock(runtime);
}

bool ebb_tier_is_damaged(ebb_tier_runtime *runtime, const ebb_tier_block *block) {
    bool damaged = false;
    (void)ebb_tier_lock(runtime);
    for (size_t i = 0; i < ebb_divide_up(block->size_bytes, runtime->segment_bytes); i++) {
        damaged |= block->pieces->segments[i].damaged;
    }
    ebb_tier_unlock_quietly(runtime);
    return damaged;
}
