/* The life of a segment, between the device, a buffer and the disk. A buffer has one user at a
 * time, and the host sees each finish before it starts the next. */
#include <string.h>

#include "base/crc32c.h"
#include "memory/device/internal.h"

static ebb_rack resting_rack(const ebb_segment *segment) {
    if (!segment) {
        return EBB_RACK_FREE;
    }
    if (segment->holds > 0) {
        return EBB_RACK_HELD;
    }
    const ebb_tier_piece *piece = segment->piece;
    if (segment->on_disk || segment->blank) {
        return segment->wanted ? EBB_RACK_AHEAD : EBB_RACK_CACHED;
    }
    if (piece->state == EBB_PIECE_RESIDENT && !piece->outbound) {
        return segment->wanted ? EBB_RACK_AHEAD : EBB_RACK_REDUNDANT;
    }
    bool is_due = piece->to_disk && !segment->wanted && piece->state != EBB_PIECE_ARRIVING;
    return is_due ? EBB_RACK_DUE : EBB_RACK_KEPT;
}

void ebb_tier_rerack(ebb_tier_runtime *runtime, ebb_segment *segment) {
    ebb_buffer *buffer = segment->buffer;
    if (buffer && !ebb_buffer_is_busy(buffer) && buffer->rack != resting_rack(segment)) {
        ebb_tier_put_on(runtime, buffer, resting_rack(segment));
    }
}

static bool give_buffer(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait) {
    ebb_buffer *buffer = ebb_tier_take_buffer(runtime, segment->size_bytes, wait);
    if (buffer) {
        buffer->segment = segment;
        segment->buffer = buffer;
        ebb_tier_count(runtime, segment->piece, EBB_IN_RAM, segment->size_bytes, true);
        ebb_tier_rerack(runtime, segment);
    }
    return buffer != NULL;
}

void ebb_tier_drop_buffer(ebb_tier_runtime *runtime, ebb_segment *segment) {
    ebb_buffer *buffer = segment->buffer;
    segment->wanted = false;
    if (!buffer) {
        return;
    }
    buffer->segment = NULL;
    segment->buffer = NULL;
    ebb_tier_count(runtime, segment->piece, EBB_IN_RAM, segment->size_bytes, false);
    if (!ebb_buffer_is_busy(buffer)) {
        ebb_tier_put_on(runtime, buffer, EBB_RACK_FREE);
    }
}

static void set_on_disk(ebb_tier_runtime *runtime, ebb_segment *segment, bool on_disk) {
    if (segment->on_disk != on_disk) {
        ebb_tier_count(runtime, segment->piece, EBB_ON_DISK, segment->size_bytes, on_disk);
        segment->on_disk = on_disk;
    }
}

void ebb_tier_note_change(ebb_tier_runtime *runtime, ebb_segment *segment) {
    set_on_disk(runtime, segment, false);
    ebb_space_drop(&runtime->space, segment->extent);
    segment->extent = NULL;
    segment->blank = segment->damaged = false;
    segment->piece->summed = false;
}

void ebb_tier_drop_copy(ebb_tier_runtime *runtime, ebb_segment *segment) {
    ebb_tier_drop_buffer(runtime, segment);
    ebb_tier_note_change(runtime, segment);
}

/* The buffer is in use by the work that was last put on `stream`. */
static bool hand_to_device(ebb_tier_runtime *runtime, ebb_buffer *buffer, ebb_rack rack,
                           ebb_device_stream stream) {
    buffer->stream = stream;
    if (rack != EBB_RACK_MAPPED) {
        buffer->piece = buffer->segment->piece;
        buffer->piece->transfers++;
    }
    ebb_tier_put_on(runtime, buffer, rack);
    return EBB_DRIVE(runtime, event_record, buffer->event, stream);
}

bool ebb_tier_download(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait) {
    if (!give_buffer(runtime, segment, wait)) {
        return false;
    }
    if (!ebb_tier_copy(runtime, &runtime->outward, segment, 0, segment->size_bytes)) {
        ebb_tier_drop_buffer(runtime, segment);
        return false;
    }
    ebb_tier_counts(runtime, segment->piece)->to_host_bytes += segment->size_bytes;
    runtime->usable_copies |= ebb_tier_is_reachable(segment->piece->block);
    return hand_to_device(runtime, segment->buffer, EBB_RACK_DOWNLOADING, runtime->outward.stream);
}

bool ebb_tier_upload(ebb_tier_runtime *runtime, ebb_segment *segment, size_t offset_bytes,
                     size_t size_bytes) {
    if (!ebb_tier_copy(runtime, &runtime->inward, segment, offset_bytes, size_bytes)) {
        return false;
    }
    ebb_tier_counts(runtime, segment->piece)->to_device_bytes += size_bytes;
    segment->wanted = false;
    return hand_to_device(runtime, segment->buffer, EBB_RACK_UPLOADING, runtime->inward.stream);
}

void ebb_tier_lend(ebb_tier_runtime *runtime, ebb_segment *segment) {
    ebb_tier_note_change(runtime, segment);
    ebb_tier_counts(runtime, segment->piece)->mapped_bytes += segment->size_bytes;
    ebb_tier_time_mapped(runtime, segment->size_bytes);
    (void)hand_to_device(runtime, segment->buffer, EBB_RACK_MAPPED, runtime->stream);
}

static size_t disk_bytes(const ebb_tier_runtime *runtime, const ebb_segment *segment) {
    return ebb_round_up(segment->size_bytes, runtime->pool.unit_bytes);
}

static bool hand_to_disk(ebb_tier_runtime *runtime, ebb_segment *segment, ebb_direction direction) {
    ebb_buffer *buffer = segment->buffer;
    ebb_request request = {direction, buffer->address, disk_bytes(runtime, segment),
                           segment->extent->offset};
    if (!ebb_tier_ok(runtime,
                     ebb_queue_submit(runtime->space.queue, &request, 1, &buffer->ticket))) {
        return false;
    }
    buffer->extent = segment->extent;
    buffer->extent->references++;
    ebb_tier_role_report *counts = ebb_tier_counts(runtime, segment->piece);
    *(direction == EBB_READ ? &counts->read_bytes : &counts->written_bytes) += segment->size_bytes;
    ebb_tier_put_on(runtime, buffer, direction == EBB_READ ? EBB_RACK_READING : EBB_RACK_WRITING);
    return true;
}

static uint32_t checksum_of(const ebb_segment *segment) {
    return ebb_crc32c_threaded(0, segment->buffer->address, segment->size_bytes);
}

void ebb_tier_spill(ebb_tier_runtime *runtime, ebb_buffer *buffer) {
    ebb_segment *segment = buffer->segment;
    if (segment->extent ||
        ebb_tier_ok(runtime, ebb_space_take(&runtime->space, disk_bytes(runtime, segment),
                                            &segment->extent))) {
        segment->checksum = checksum_of(segment);
        (void)hand_to_disk(runtime, segment, EBB_WRITE);
    }
}

static bool start_loading(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait) {
    if (!ebb_segment_has_copy(segment)) {
        return ebb_tier_order(runtime, EBB_WAIT_TO_READ, runtime->outward.stream,
                              segment->piece->user) &&
               ebb_tier_download(runtime, segment, wait);
    }
    if (!give_buffer(runtime, segment, wait)) {
        return false;
    }
    if (segment->blank) {
        memset(segment->buffer->address, 0, segment->size_bytes);
    } else if (!hand_to_disk(runtime, segment, EBB_READ)) {
        ebb_tier_drop_buffer(runtime, segment);
    }
    return segment->buffer != NULL;
}

bool ebb_tier_stage(ebb_tier_runtime *runtime, ebb_segment *segment) {
    segment->wanted = segment->buffer || start_loading(runtime, segment, false);
    ebb_tier_rerack(runtime, segment);
    return segment->wanted;
}

static bool has_ended(ebb_tier_runtime *runtime, const ebb_buffer *buffer) {
    if (buffer->rack >= EBB_RACK_WRITING) {
        return ebb_queue_done(runtime->space.queue, buffer->ticket);
    }
    bool done = false;
    return EBB_DRIVE(runtime, event_query, buffer->event, &done) && done;
}

static ebb_status verify(const ebb_segment *segment) {
    static const char *const ROLES[EBB_ROLE_COUNT] = {"a saved activation", "a parameter",
                                                      "a gradient", "optimizer state"};
    if (checksum_of(segment) == segment->checksum) {
        return EBB_OK;
    }
    return ebb_fail(EBB_CORRUPT,
                    "%s of the device was damaged on disk: %zu bytes at offset %llu of the swap "
                    "space do not match their checksum",
                    ROLES[segment->piece->block->role], segment->size_bytes,
                    (unsigned long long)segment->extent->offset);
}

/* Nobody misses the outcome of a transfer whose segment has let go of the buffer. */
static void end_disk_use(ebb_tier_runtime *runtime, ebb_buffer *buffer) {
    ebb_status status = ebb_queue_wait(runtime->space.queue, buffer->ticket);
    ebb_segment *segment = buffer->segment;
    ebb_space_drop(&runtime->space, buffer->extent);
    buffer->extent = NULL;
    if (segment && buffer->rack == EBB_RACK_WRITING) {
        set_on_disk(runtime, segment, ebb_tier_ok(runtime, status));
    } else if (segment) {
        segment->damaged = !ebb_tier_ok(runtime, status == EBB_OK ? verify(segment) : status);
        if (segment->damaged) {
            ebb_tier_drop_buffer(runtime, segment);
        }
    }
}

/* The device's use is known to be over. The disk's is waited for. */
static void end_use(ebb_tier_runtime *runtime, ebb_buffer *buffer) {
    if (buffer->rack >= EBB_RACK_WRITING) {
        end_disk_use(runtime, buffer);
    } else if (buffer->piece) {
        buffer->piece->transfers--;
        buffer->piece = NULL;
    }
    ebb_tier_put_on(runtime, buffer, resting_rack(buffer->segment));
}

void ebb_tier_finish(ebb_tier_runtime *runtime, ebb_buffer *buffer) {
    static const ebb_wait REASONS[] = {[EBB_RACK_DOWNLOADING] = EBB_WAIT_FOR_DOWNLOAD,
                                       [EBB_RACK_UPLOADING] = EBB_WAIT_FOR_UPLOAD,
                                       [EBB_RACK_MAPPED] = EBB_WAIT_FOR_MAPPED};
    if (buffer->rack >= EBB_RACK_WRITING ||
        (!ebb_tier_is_broken(runtime) &&
         ebb_tier_driver_ok(
             runtime, ebb_host_waits(runtime->device, REASONS[buffer->rack], buffer->event)))) {
        end_use(runtime, buffer);
    }
}

void ebb_tier_collect(ebb_tier_runtime *runtime) {
    for (ebb_rack rack = 0; rack <= EBB_RACK_READING; rack++) {
        ebb_buffer *buffer = NULL;
        while ((buffer = ebb_tier_first_on(runtime, rack)) && has_ended(runtime, buffer)) {
            end_use(runtime, buffer);
        }
    }
}

/* Whether the segment has a buffer, which is not busy, after this. */
static bool quieten(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait) {
    ebb_buffer *buffer = segment->buffer;
    if (ebb_buffer_is_busy(buffer) && wait) {
        ebb_tier_finish(runtime, buffer);
    } else if (ebb_buffer_is_busy(buffer) && has_ended(runtime, buffer)) {
        end_use(runtime, buffer);
    }
    return segment->buffer && !ebb_buffer_is_busy(buffer);
}

bool ebb_tier_load(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait) {
    return (segment->buffer || start_loading(runtime, segment, wait)) &&
           quieten(runtime, segment, wait);
}

bool ebb_tier_hold_segment(ebb_tier_runtime *runtime, ebb_segment *segment, bool keep_bytes) {
    bool held = keep_bytes || segment->buffer ? ebb_tier_load(runtime, segment, true)
                                              : give_buffer(runtime, segment, true);
    segment->holds += held;
    segment->wanted = false;
    ebb_tier_rerack(runtime, segment);
    return held;
}

void ebb_tier_release_segment(ebb_tier_runtime *runtime, ebb_segment *segment) {
    segment->holds--;
    ebb_tier_rerack(runtime, segment);
}
