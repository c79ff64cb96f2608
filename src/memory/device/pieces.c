/* A piece's way off the device and back. These functions do as they are told, and decide nothing.
 * A side stream is ordered once for a whole piece; its segments follow as buffers come free. */
#include "memory/device/internal.h"

void ebb_device_count_resident(ebb_device *device, const ebb_device_piece *piece, bool add) {
    device->budget.resident_bytes += add ? piece->base.size_bytes : -piece->base.size_bytes;
    ebb_count_bytes(ebb_device_counts(device, piece), EBB_ON_DEVICE, piece->base.size_bytes, add);
}

static void join_line(ebb_device_piece *piece, ebb_list *line) {
    piece->line = line;
    piece->next_segment = 0;
    ebb_list_append(line, &piece->line_link);
}

static void leave_line(ebb_device_piece *piece) {
    if (piece->line) {
        ebb_list_remove(piece->line, &piece->line_link);
        piece->line = NULL;
    }
}

void ebb_device_rerack_piece(ebb_device *device, ebb_device_piece *piece) {
    EBB_EACH_SEGMENT (segment, piece) {
        ebb_device_rerack(device, segment);
    }
}

void ebb_device_use(ebb_device *device, ebb_device_piece *piece) {
    if (ebb_device_order(device, EBB_WAIT_FOR_LAST_USER, device->sched.stream, piece->user)) {
        piece->user = device->sched.stream;
    }
}

void ebb_device_invalidate(ebb_device *device, ebb_device_piece *piece) {
    leave_line(piece);
    piece->outbound = false;
    piece->has_stale_downloads = piece->transfers > 0;
    EBB_EACH_SEGMENT (segment, piece) {
        ebb_device_drop_copy(device, segment);
    }
}

static bool is_clean(const ebb_device_piece *piece) {
    EBB_EACH_SEGMENT (segment, piece) {
        if (!ebb_segment_has_copy(segment)) {
            return false;
        }
    }
    return true;
}

void ebb_device_write_out(ebb_device *device, ebb_device_piece *piece) {
    if (!is_clean(piece)) {
        if (!ebb_device_order(device, EBB_WAIT_TO_EVICT, device->outward.stream, piece->user)) {
            return;
        }
        join_line(piece, &device->sending);
    }
    piece->outbound = true;
    ebb_device_rerack_piece(device, piece);
    if (device->sending.first == &piece->line_link) {
        (void)ebb_device_advance(device, piece, false);
    }
}

static bool send_segment(ebb_device *device, ebb_segment *segment, bool wait) {
    if (segment->piece->line == &device->sending) {
        return ebb_segment_has_copy(segment) || ebb_device_download(device, segment, wait);
    }
    (void)ebb_device_stage_piece(device, segment->piece);
    return ebb_device_load(device, segment, wait) &&
           ebb_device_upload(device, segment, 0, segment->size_bytes);
}

bool ebb_device_advance(ebb_device *device, ebb_device_piece *piece, bool wait) {
    if (!piece->line) {
        return true;
    }
    for (; piece->next_segment < piece->segment_count; piece->next_segment++) {
        if (!send_segment(device, &piece->segments[piece->next_segment], wait)) {
            return false;
        }
    }
    if (piece->line == &device->receiving &&
        !((piece->arrival || EBB_DRIVE(device, event_create, false, &piece->arrival)) &&
          EBB_DRIVE(device, event_record, piece->arrival, device->inward.stream))) {
        return false;
    }
    leave_line(piece);
    return true;
}

static void finish_those_on(ebb_device *device, ebb_rack rack, const ebb_device_piece *piece) {
    EBB_EACH (ebb_buffer, buffer, device->pool.racks[rack], link) {
        if (piece->transfers == 0) {
            return;
        }
        if (buffer->piece == piece) {
            ebb_device_finish(device, buffer);
        }
    }
}

void ebb_device_finish_downloads(ebb_device *device, ebb_device_piece *piece) {
    finish_those_on(device, EBB_RACK_DOWNLOADING, piece);
    piece->has_stale_downloads = false;
}

void ebb_device_finish_transfers(ebb_device *device, ebb_device_piece *piece) {
    ebb_device_finish_downloads(device, piece);
    finish_those_on(device, EBB_RACK_UPLOADING, piece);
}

bool ebb_device_order_home(ebb_device *device, const ebb_device_piece *piece) {
    return ebb_device_order(device, EBB_WAIT_TO_GIVE_BACK, piece->home, piece->user);
}

bool ebb_device_give_back(ebb_device *device, ebb_device_piece *piece) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    if (!ebb_device_order_home(device, piece) ||
        !ebb_device_ok(device,
                       callbacks->give_back(callbacks->context, piece->owner, piece->address))) {
        return false;
    }
    leave_line(piece);
    device->budget.stirred = true;
    ebb_device_count_resident(device, piece, false);
    piece->residence = EBB_AWAY;
    piece->address = 0;
    piece->outbound = false;
    ebb_device_rerack_piece(device, piece);
    ebb_sched_requeue(&device->sched, &piece->base);
    return true;
}

bool ebb_device_is_all_zeros(const ebb_device_piece *piece) {
    EBB_EACH_SEGMENT (segment, piece) {
        if (!segment->blank) {
            return false;
        }
    }
    return true;
}

/* The allocator may hand out memory that earlier work on this stream still uses. */
static bool start_filling(ebb_device *device, ebb_device_piece *piece) {
    if (ebb_device_is_all_zeros(piece)) {
        ebb_device_destroy_event(device, &piece->arrival);
        return ebb_device_submit(device, device->sched.stream) &&
               EBB_DRIVE(device, fill_zeros, piece->address, piece->base.size_bytes,
                         device->sched.stream);
    }
    if (!ebb_device_order(device, EBB_WAIT_TO_FETCH, device->inward.stream, device->sched.stream)) {
        return false;
    }
    join_line(piece, &device->receiving);
    return true;
}

ebb_status ebb_device_start_fetch(ebb_device *device, ebb_device_piece *piece) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    ebb_device_budget *budget = &device->budget;
    budget->stirred = true;
    EBB_TRY(callbacks->obtain(callbacks->context, piece->owner, piece->base.size_bytes,
                              &piece->address));
    budget->reserved_bytes += piece->base.size_bytes + budget->page_bytes;
    piece->residence = EBB_ARRIVING;
    piece->home = piece->user = device->sched.stream;
    ebb_device_count_resident(device, piece, true);
    ebb_device_note_peak(device, budget->unmovable_bytes + budget->resident_bytes);
    ebb_device_rerack_piece(device, piece);
    ebb_sched_requeue(&device->sched, &piece->base);
    if (!start_filling(device, piece)) {
        (void)ebb_device_give_back(device, piece);
    } else if (device->receiving.first == &piece->line_link) {
        (void)ebb_device_advance(device, piece, false);
    }
    return EBB_OK;
}

void ebb_device_give_up_fetch(ebb_device *device, ebb_device_piece *piece) {
    ebb_device_finish_transfers(device, piece);
    if (piece->transfers == 0) {
        (void)ebb_device_give_back(device, piece);
    }
}

bool ebb_device_arrive(ebb_device *device, ebb_device_piece *piece) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    if (!ebb_device_advance(device, piece, true)) {
        ebb_device_give_up_fetch(device, piece);
        return false;
    }
    if (!piece->arrival) {
        ebb_device_use(device, piece);
    } else if (ebb_device_submit(device, device->sched.stream) &&
               ebb_device_driver_ok(device,
                                    ebb_stream_waits(device->driver, EBB_WAIT_FOR_FETCH,
                                                     device->sched.stream, piece->arrival))) {
        piece->user = device->sched.stream;
    }
    void *owner = piece->owner;
    if (ebb_device_is_broken(device) ||
        (owner && callbacks->arrive &&
         !ebb_device_ok(device, callbacks->arrive(callbacks->context, owner, piece->address)))) {
        return false;
    }
    piece->residence = EBB_USABLE;
    piece->summed = false;
    piece->user_turn = device->user_turn;
    device->usable_copies |= ebb_device_is_reachable(piece->base.block);
    ebb_device_rerack_piece(device, piece);
    ebb_sched_requeue(&device->sched, &piece->base);
    return true;
}
