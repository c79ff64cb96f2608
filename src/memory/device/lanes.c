/* The two side streams, and how fast they copy. */
#include "memory/device/internal.h"

/* Smaller copies show the link's latency, not its rate. */
#define PROBED_SHARE_OF_SEGMENT 4

static bool open_lane(ebb_device *device, ebb_lane *lane) {
    return EBB_DRIVE(device, stream_create, &lane->stream) &&
           EBB_DRIVE(device, event_create, true, &lane->probe.start) &&
           EBB_DRIVE(device, event_create, true, &lane->probe.end);
}

bool ebb_device_open_lanes(ebb_device *device) {
    return open_lane(device, &device->outward) && open_lane(device, &device->inward) &&
           EBB_DRIVE(device, event_create, false, &device->fence);
}

static void close_lane(ebb_device *device, ebb_lane *lane) {
    ebb_device_destroy_event(device, &lane->probe.start);
    ebb_device_destroy_event(device, &lane->probe.end);
    if (lane->stream) {
        (void)device->driver->table->stream_destroy(device->driver, lane->stream);
    }
}

void ebb_device_close_lanes(ebb_device *device) {
    close_lane(device, &device->outward);
    close_lane(device, &device->inward);
    ebb_device_destroy_event(device, &device->fence);
}

void ebb_device_destroy_event(ebb_device *device, ebb_device_event *event) {
    if (*event) {
        (void)ebb_device_driver_ok(device,
                                   device->driver->table->event_destroy(device->driver, *event));
        *event = NULL;
    }
}

bool ebb_device_submit(ebb_device *device, ebb_device_stream stream) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    return !callbacks->submit || stream == device->outward.stream ||
           stream == device->inward.stream ||
           ebb_device_driver_ok(device, callbacks->submit(callbacks->context));
}

bool ebb_device_record(ebb_device *device, ebb_device_event event, ebb_device_stream stream) {
    return ebb_device_submit(device, stream) && EBB_DRIVE(device, event_record, event, stream);
}

bool ebb_device_order(ebb_device *device, ebb_wait reason, ebb_device_stream later,
                      ebb_device_stream earlier) {
    return later == earlier ||
           (ebb_device_record(device, device->fence, earlier) && ebb_device_submit(device, later) &&
            ebb_device_driver_ok(device,
                                 ebb_stream_waits(device->driver, reason, later, device->fence)));
}

static void read_probe(ebb_device *device, ebb_probe *probe) {
    bool done = false;
    uint64_t elapsed_ns = 0;
    if (probe->pending_bytes > 0 && EBB_DRIVE(device, event_query, probe->end, &done) && done &&
        EBB_DRIVE(device, event_elapsed, probe->start, probe->end, &elapsed_ns)) {
        probe->total_bytes += probe->pending_bytes;
        probe->total_ns += elapsed_ns;
        probe->pending_bytes = 0;
    }
}

bool ebb_device_copy(ebb_device *device, ebb_lane *lane, const ebb_segment *segment,
                     size_t offset_bytes, size_t size_bytes) {
    ebb_probe *probe = &lane->probe;
    read_probe(device, probe);
    bool probed = probe->pending_bytes == 0 &&
                  size_bytes >= device->segment_bytes / PROBED_SHARE_OF_SEGMENT &&
                  EBB_DRIVE(device, event_record, probe->start, lane->stream);
    char *host = segment->buffer->address + offset_bytes;
    ebb_device_address there = segment->piece->address + segment->offset_bytes + offset_bytes;
    bool started = lane == &device->outward
                       ? EBB_DRIVE(device, copy_to_host, host, there, size_bytes, lane->stream)
                       : EBB_DRIVE(device, copy_to_device, there, host, size_bytes, lane->stream);
    if (probed && EBB_DRIVE(device, event_record, probe->end, lane->stream)) {
        probe->pending_bytes = size_bytes;
    }
    return started;
}

double ebb_device_lane_rate(ebb_device *device, ebb_lane *lane) {
    ebb_probe *probe = &lane->probe;
    read_probe(device, probe);
    return ebb_per_second(probe->total_bytes, device->segment_bytes, probe->total_ns);
}

/* A second failure means a dead context, in which nothing runs any more. */
void ebb_device_drain(ebb_device *device, ebb_device_stream stream) {
    ebb_driver *driver = device->driver;
    if (!ebb_device_submit(device, stream)) {
        (void)ebb_device_submit(device, stream);
    }
    if (!ebb_device_driver_ok(device, driver->table->stream_synchronize(driver, stream))) {
        (void)driver->table->stream_synchronize(driver, stream);
    }
}

void ebb_device_quiesce(ebb_device *device) {
    for (ebb_rack rack = EBB_RACK_DOWNLOADING; rack <= EBB_RACK_MAPPED; rack++) {
        EBB_EACH (ebb_buffer, buffer, device->pool.racks[rack], link) {
            ebb_device_drain(device, buffer->stream);
        }
    }
}
