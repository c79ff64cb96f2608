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
    const ebb_device_piece *piece = segment->piece;
    if (segment->on_disk || segment->blank) {
        return segment->wanted ? EBB_RACK_AHEAD : EBB_RACK_CACHED;
    }
    if (piece->residence == EBB_USABLE && !piece->outbound) {
        return segment->wanted ? EBB_RACK_AHEAD : EBB_RACK_REDUNDANT;
    }
    bool is_due = piece->to_disk && !segment->wanted && piece->residence != EBB_ARRIVING;
    return is_due ? EBB_RACK_DUE : EBB_RACK_KEPT;
}

void ebb_device_rerack(ebb_device *device, ebb_segment *segment) {
    ebb_buffer *buffer = segment->buffer;
    if (buffer && !ebb_buffer_is_busy(buffer) && buffer->rack != resting_rack(segment)) {
        ebb_device_put_on(device, buffer, resting_rack(segment));
    }
}

static bool give_buffer(ebb_device *device, ebb_segment *segment, bool wait) {
    ebb_buffer *buffer = ebb_device_take_buffer(device, segment->size_bytes, wait);
    if (buffer) {
        buffer->segment = segment;
        segment->buffer = buffer;
        ebb_count_bytes(ebb_device_counts(device, segment->piece), EBB_IN_RAM, segment->size_bytes,
                        true);
        ebb_device_rerack(device, segment);
    }
    return buffer != NULL;
}

void ebb_device_drop_buffer(ebb_device *device, ebb_segment *segment) {
    ebb_buffer *buffer = segment->buffer;
    segment->wanted = false;
    if (!buffer) {
        return;
    }
    buffer->segment = NULL;
    segment->buffer = NULL;
    ebb_count_bytes(ebb_device_counts(device, segment->piece), EBB_IN_RAM, segment->size_bytes,
                    false);
    if (!ebb_buffer_is_busy(buffer)) {
        ebb_device_put_on(device, buffer, EBB_RACK_FREE);
    }
}

static void set_on_disk(ebb_device *device, ebb_segment *segment, bool on_disk) {
    if (segment->on_disk != on_disk) {
        ebb_count_bytes(ebb_device_counts(device, segment->piece), EBB_ON_DISK, segment->size_bytes,
                        on_disk);
        segment->on_disk = on_disk;
    }
}

void ebb_device_note_change(ebb_device *device, ebb_segment *segment) {
    set_on_disk(device, segment, false);
    ebb_space_drop(&device->space, segment->extent);
    segment->extent = NULL;
    segment->blank = segment->damaged = false;
    segment->piece->summed = false;
}

void ebb_device_drop_copy(ebb_device *device, ebb_segment *segment) {
    ebb_device_drop_buffer(device, segment);
    ebb_device_note_change(device, segment);
}

/* The buffer is in use by the work that was last put on `stream`. */
static bool hand_to_device(ebb_device *device, ebb_buffer *buffer, ebb_rack rack,
                           ebb_device_stream stream) {
    buffer->stream = stream;
    if (rack != EBB_RACK_MAPPED) {
        buffer->piece = buffer->segment->piece;
        buffer->piece->transfers++;
    }
    ebb_device_put_on(device, buffer, rack);
    return ebb_device_record(device, buffer->event, stream);
}

bool ebb_device_download(ebb_device *device, ebb_segment *segment, bool wait) {
    if (!give_buffer(device, segment, wait)) {
        return false;
    }
    if (!ebb_device_copy(device, &device->outward, segment, 0, segment->size_bytes)) {
        ebb_device_drop_buffer(device, segment);
        return false;
    }
    ebb_device_counts(device, segment->piece)->to_host_bytes += segment->size_bytes;
    device->usable_copies |= ebb_device_is_reachable(segment->piece->base.block);
    return hand_to_device(device, segment->buffer, EBB_RACK_DOWNLOADING, device->outward.stream);
}

bool ebb_device_upload(ebb_device *device, ebb_segment *segment, size_t offset_bytes,
                       size_t size_bytes) {
    if (!ebb_device_copy(device, &device->inward, segment, offset_bytes, size_bytes)) {
        return false;
    }
    ebb_device_counts(device, segment->piece)->to_device_bytes += size_bytes;
    segment->wanted = false;
    return hand_to_device(device, segment->buffer, EBB_RACK_UPLOADING, device->inward.stream);
}

void ebb_device_lend(ebb_device *device, ebb_segment *segment, size_t used_bytes) {
    ebb_device_note_change(device, segment);
    ebb_device_counts(device, segment->piece)->mapped_bytes += used_bytes;
    ebb_device_time_mapped(device, used_bytes);
    (void)hand_to_device(device, segment->buffer, EBB_RACK_MAPPED, device->sched.stream);
}

static size_t disk_bytes(const ebb_device *device, const ebb_segment *segment) {
    return ebb_round_up(segment->size_bytes, device->pool.unit_bytes);
}

static bool hand_to_disk(ebb_device *device, ebb_segment *segment, ebb_direction direction) {
    ebb_buffer *buffer = segment->buffer;
    ebb_request request = {direction, buffer->address, disk_bytes(device, segment),
                           segment->extent->offset};
    if (!ebb_device_ok(device,
                       ebb_queue_submit(device->space.queue, &request, 1, &buffer->ticket))) {
        return false;
    }
    buffer->extent = segment->extent;
    buffer->extent->references++;
    ebb_role_counts *counts = ebb_device_counts(device, segment->piece);
    *(direction == EBB_READ ? &counts->read_bytes : &counts->written_bytes) += segment->size_bytes;
    ebb_device_put_on(device, buffer, direction == EBB_READ ? EBB_RACK_READING : EBB_RACK_WRITING);
    return true;
}

static uint32_t checksum_of(const ebb_segment *segment) {
    return ebb_crc32c_threaded(0, segment->buffer->address, segment->size_bytes);
}

void ebb_device_spill(ebb_device *device, ebb_buffer *buffer) {
    ebb_segment *segment = buffer->segment;
    if (segment->extent ||
        ebb_device_ok(device, ebb_space_take(&device->space, disk_bytes(device, segment),
                                             &segment->extent))) {
        segment->checksum = checksum_of(segment);
        (void)hand_to_disk(device, segment, EBB_WRITE);
    }
}

static bool start_loading(ebb_device *device, ebb_segment *segment, bool wait) {
    if (!ebb_segment_has_copy(segment)) {
        return ebb_device_order(device, EBB_WAIT_TO_READ, device->outward.stream,
                                segment->piece->user) &&
               ebb_device_download(device, segment, wait);
    }
    if (!give_buffer(device, segment, wait)) {
        return false;
    }
    if (segment->blank) {
        memset(segment->buffer->address, 0, segment->size_bytes);
    } else if (!hand_to_disk(device, segment, EBB_READ)) {
        ebb_device_drop_buffer(device, segment);
    }
    return segment->buffer != NULL;
}

bool ebb_device_stage(ebb_device *device, ebb_segment *segment) {
    segment->wanted = segment->buffer || start_loading(device, segment, false);
    ebb_device_rerack(device, segment);
    return segment->wanted;
}

static bool has_ended(ebb_device *device, const ebb_buffer *buffer) {
    if (buffer->rack >= EBB_RACK_WRITING) {
        return ebb_queue_done(device->space.queue, buffer->ticket);
    }
    bool done = false;
    return EBB_DRIVE(device, event_query, buffer->event, &done) && done;
}

static ebb_status verify(const ebb_segment *segment) {
    if (checksum_of(segment) == segment->checksum) {
        return EBB_OK;
    }
    return ebb_fail(EBB_CORRUPT,
                    "%s of the device was damaged on disk: %zu bytes at offset %llu of the swap "
                    "space do not match their checksum",
                    ebb_role_words(segment->piece->base.block->role), segment->size_bytes,
                    (unsigned long long)segment->extent->offset);
}

/* Nobody misses the outcome of a transfer whose segment has let go of the buffer. */
static void end_disk_use(ebb_device *device, ebb_buffer *buffer) {
    ebb_status status = ebb_queue_wait(device->space.queue, buffer->ticket);
    ebb_segment *segment = buffer->segment;
    ebb_space_drop(&device->space, buffer->extent);
    buffer->extent = NULL;
    if (segment && buffer->rack == EBB_RACK_WRITING) {
        set_on_disk(device, segment, ebb_device_ok(device, status));
    } else if (segment) {
        segment->damaged = !ebb_device_ok(device, status == EBB_OK ? verify(segment) : status);
        if (segment->damaged) {
            ebb_device_drop_buffer(device, segment);
        }
    }
}

/* The device's use is known to be over. The disk's is waited for. */
static void end_use(ebb_device *device, ebb_buffer *buffer) {
    if (buffer->rack >= EBB_RACK_WRITING) {
        end_disk_use(device, buffer);
    } else if (buffer->piece) {
        buffer->piece->transfers--;
        buffer->piece = NULL;
    }
    ebb_device_put_on(device, buffer, resting_rack(buffer->segment));
}

void ebb_device_finish(ebb_device *device, ebb_buffer *buffer) {
    static const ebb_wait REASONS[] = {[EBB_RACK_DOWNLOADING] = EBB_WAIT_FOR_DOWNLOAD,
                                       [EBB_RACK_UPLOADING] = EBB_WAIT_FOR_UPLOAD,
                                       [EBB_RACK_MAPPED] = EBB_WAIT_FOR_MAPPED};
    if (buffer->rack >= EBB_RACK_WRITING ||
        (!ebb_device_is_broken(device) &&
         ebb_device_driver_ok(
             device, ebb_host_waits(device->driver, REASONS[buffer->rack], buffer->event)))) {
        end_use(device, buffer);
    }
}

void ebb_device_collect(ebb_device *device) {
    for (ebb_rack rack = 0; rack <= EBB_RACK_READING; rack++) {
        ebb_buffer *buffer = NULL;
        while ((buffer = ebb_device_first_on(device, rack)) && has_ended(device, buffer)) {
            end_use(device, buffer);
        }
    }
}

/* Whether the segment has a buffer, which is not busy, after this. */
static bool quieten(ebb_device *device, ebb_segment *segment, bool wait) {
    ebb_buffer *buffer = segment->buffer;
    if (ebb_buffer_is_busy(buffer) && wait) {
        ebb_device_finish(device, buffer);
    } else if (ebb_buffer_is_busy(buffer) && has_ended(device, buffer)) {
        end_use(device, buffer);
    }
    return segment->buffer && !ebb_buffer_is_busy(buffer);
}

bool ebb_device_load(ebb_device *device, ebb_segment *segment, bool wait) {
    return (segment->buffer || start_loading(device, segment, wait)) &&
           quieten(device, segment, wait);
}

bool ebb_device_hold_segment(ebb_device *device, ebb_segment *segment, bool keep_bytes) {
    bool held = keep_bytes || segment->buffer ? ebb_device_load(device, segment, true)
                                              : give_buffer(device, segment, true);
    segment->holds += held;
    segment->wanted = false;
    ebb_device_rerack(device, segment);
    return held;
}

void ebb_device_release_segment(ebb_device *device, ebb_segment *segment) {
    segment->holds--;
    ebb_device_rerack(device, segment);
}
