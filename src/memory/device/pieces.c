/* A piece's way off the device and back. These functions do as they are told, and decide nothing.
 * A side stream is ordered once for a whole piece; its segments follow as buffers come free. */
#include "memory/device/internal.h"

void ebb_tier_count_resident(ebb_tier_runtime *runtime, const ebb_tier_piece *piece, bool add) {
    runtime->budget.resident_bytes += add ? piece->size_bytes : -piece->size_bytes;
    ebb_tier_count(runtime, piece, EBB_ON_DEVICE, piece->size_bytes, add);
}

static void enqueue(ebb_tier_piece *piece, ebb_list *queue) {
    piece->queue = queue;
    piece->next_segment = 0;
    ebb_list_append(queue, &piece->queue_link);
}

static void dequeue(ebb_tier_piece *piece) {
    if (piece->queue) {
        ebb_list_remove(piece->queue, &piece->queue_link);
        piece->queue = NULL;
    }
}

void ebb_tier_rerack_piece(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    EBB_EACH_SEGMENT (segment, piece) {
        ebb_tier_rerack(runtime, segment);
    }
}

void ebb_tier_use(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (ebb_tier_order(runtime, EBB_WAIT_FOR_LAST_USER, runtime->stream, piece->user)) {
        piece->user = runtime->stream;
    }
}

void ebb_tier_invalidate(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    dequeue(piece);
    piece->outbound = false;
    piece->has_stale_downloads = piece->transfers > 0;
    EBB_EACH_SEGMENT (segment, piece) {
        ebb_tier_drop_copy(runtime, segment);
    }
}

static bool is_clean(const ebb_tier_piece *piece) {
    EBB_EACH_SEGMENT (segment, piece) {
        if (!ebb_segment_has_copy(segment)) {
            return false;
        }
    }
    return true;
}

void ebb_tier_write_out(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->state != EBB_PIECE_RESIDENT || piece->stand == EBB_STAND_NONE || piece->outbound ||
        piece->writers > 0 || ebb_tier_has_failed(runtime)) {
        return;
    }
    if (!is_clean(piece)) {
        if (!ebb_tier_order(runtime, EBB_WAIT_TO_EVICT, runtime->outward.stream, piece->user)) {
            return;
        }
        enqueue(piece, &runtime->sending);
    }
    piece->outbound = true;
    ebb_tier_rerack_piece(runtime, piece);
    if (runtime->sending.first == &piece->queue_link) {
        (void)ebb_tier_advance(runtime, piece, false);
    }
}

static bool send_segment(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait) {
    if (segment->piece->queue == &runtime->sending) {
        return ebb_segment_has_copy(segment) || ebb_tier_download(runtime, segment, wait);
    }
    (void)ebb_tier_stage_piece(runtime, segment->piece, segment->piece->next_segment);
    return ebb_tier_load(runtime, segment, wait) &&
           ebb_tier_upload(runtime, segment, 0, segment->size_bytes);
}

bool ebb_tier_advance(ebb_tier_runtime *runtime, ebb_tier_piece *piece, bool wait) {
    if (!piece->queue) {
        return true;
    }
    for (; piece->next_segment < piece->segment_count; piece->next_segment++) {
        if (!send_segment(runtime, &piece->segments[piece->next_segment], wait)) {
            return false;
        }
    }
    if (piece->queue == &runtime->receiving &&
        !((piece->arrival || EBB_DRIVE(runtime, event_create, false, &piece->arrival)) &&
          EBB_DRIVE(runtime, event_record, piece->arrival, runtime->inward.stream))) {
        return false;
    }
    dequeue(piece);
    return true;
}

static void finish_those_on(ebb_tier_runtime *runtime, ebb_rack rack, const ebb_tier_piece *piece) {
    for (ebb_link *link = runtime->pool.racks[rack].first, *next = NULL;
         link && piece->transfers > 0; link = next) {
        next = link->next;
        ebb_buffer *buffer = EBB_ITEM(link, ebb_buffer, link);
        if (buffer->piece == piece) {
            ebb_tier_finish(runtime, buffer);
        }
    }
}

void ebb_tier_finish_downloads(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    finish_those_on(runtime, EBB_RACK_DOWNLOADING, piece);
    piece->has_stale_downloads = false;
}

void ebb_tier_finish_transfers(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    ebb_tier_finish_downloads(runtime, piece);
    finish_those_on(runtime, EBB_RACK_UPLOADING, piece);
}

bool ebb_tier_order_home(ebb_tier_runtime *runtime, const ebb_tier_piece *piece) {
    return ebb_tier_order(runtime, EBB_WAIT_TO_GIVE_BACK, piece->home, piece->user);
}

bool ebb_tier_give_back(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    if (!ebb_tier_order_home(runtime, piece) ||
        !ebb_tier_ok(runtime, callbacks->give_back(callbacks->context, piece->block->owner,
                                                   piece->address))) {
        return false;
    }
    dequeue(piece);
    runtime->budget.stirred = true;
    ebb_tier_count_resident(runtime, piece, false);
    piece->state = EBB_PIECE_ABSENT;
    piece->address = 0;
    piece->outbound = false;
    ebb_tier_rerack_piece(runtime, piece);
    ebb_tier_restand(runtime, piece);
    return true;
}

bool ebb_piece_is_blank(const ebb_tier_piece *piece) {
    EBB_EACH_SEGMENT (segment, piece) {
        if (!segment->blank) {
            return false;
        }
    }
    return true;
}

/* The allocator may hand out memory that earlier work on this stream still uses. */
static bool start_filling(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (ebb_piece_is_blank(piece)) {
        ebb_tier_destroy_event(runtime, &piece->arrival);
        return EBB_DRIVE(runtime, fill_zeros, piece->address, piece->size_bytes, runtime->stream);
    }
    if (!ebb_tier_order(runtime, EBB_WAIT_TO_FETCH, runtime->inward.stream, runtime->stream)) {
        return false;
    }
    enqueue(piece, &runtime->receiving);
    return true;
}

ebb_status ebb_tier_start_fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    ebb_device_budget *budget = &runtime->budget;
    budget->stirred = true;
    EBB_TRY(callbacks->obtain(callbacks->context, piece->block->owner, piece->size_bytes,
                              &piece->address));
    budget->reserved_bytes += piece->size_bytes + budget->page_bytes;
    piece->state = EBB_PIECE_ARRIVING;
    piece->home = piece->user = runtime->stream;
    ebb_tier_count_resident(runtime, piece, true);
    ebb_tier_note_peak(runtime, budget->unmovable_bytes + budget->resident_bytes);
    ebb_tier_rerack_piece(runtime, piece);
    ebb_tier_restand(runtime, piece);
    if (!start_filling(runtime, piece)) {
        (void)ebb_tier_give_back(runtime, piece);
    } else if (runtime->receiving.first == &piece->queue_link) {
        (void)ebb_tier_advance(runtime, piece, false);
    }
    return EBB_OK;
}

void ebb_tier_give_up_fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    ebb_tier_finish_transfers(runtime, piece);
    if (piece->transfers == 0) {
        (void)ebb_tier_give_back(runtime, piece);
    }
}

bool ebb_tier_arrive(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    if (!ebb_tier_advance(runtime, piece, true)) {
        ebb_tier_give_up_fetch(runtime, piece);
        return false;
    }
    if (!piece->arrival) {
        ebb_tier_use(runtime, piece);
    } else if (ebb_tier_driver_ok(runtime, ebb_stream_waits(runtime->device, EBB_WAIT_FOR_FETCH,
                                                            runtime->stream, piece->arrival))) {
        piece->user = runtime->stream;
    }
    void *owner = piece->block->owner;
    if (ebb_tier_is_broken(runtime) ||
        (owner && callbacks->arrive &&
         !ebb_tier_ok(runtime, callbacks->arrive(callbacks->context, owner, piece->address)))) {
        return false;
    }
    piece->state = EBB_PIECE_RESIDENT;
    piece->summed = false;
    piece->user_turn = runtime->user_turn;
    runtime->usable_copies |= ebb_tier_is_reachable(piece->block);
    ebb_tier_rerack_piece(runtime, piece);
    ebb_tier_restand(runtime, piece);
    return true;
}
