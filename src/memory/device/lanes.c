/* The two side streams, and how fast they copy. */
#include "memory/device/internal.h"

/* Smaller copies show the link's latency, not its rate. */
#define PROBED_SHARE_OF_SEGMENT 4

static bool open_lane(ebb_tier_runtime *runtime, ebb_lane *lane) {
    return EBB_DRIVE(runtime, stream_create, &lane->stream) &&
           EBB_DRIVE(runtime, event_create, true, &lane->probe.start) &&
           EBB_DRIVE(runtime, event_create, true, &lane->probe.end);
}

bool ebb_tier_open_lanes(ebb_tier_runtime *runtime) {
    return open_lane(runtime, &runtime->outward) && open_lane(runtime, &runtime->inward) &&
           EBB_DRIVE(runtime, event_create, false, &runtime->fence);
}

static void close_lane(ebb_tier_runtime *runtime, ebb_lane *lane) {
    ebb_tier_destroy_event(runtime, &lane->probe.start);
    ebb_tier_destroy_event(runtime, &lane->probe.end);
    if (lane->stream) {
        (void)runtime->device->table->stream_destroy(runtime->device, lane->stream);
    }
}

void ebb_tier_close_lanes(ebb_tier_runtime *runtime) {
    close_lane(runtime, &runtime->outward);
    close_lane(runtime, &runtime->inward);
    ebb_tier_destroy_event(runtime, &runtime->fence);
}

void ebb_tier_destroy_event(ebb_tier_runtime *runtime, ebb_device_event *event) {
    if (*event) {
        (void)ebb_tier_driver_ok(runtime,
                                 runtime->device->table->event_destroy(runtime->device, *event));
        *event = NULL;
    }
}

bool ebb_tier_order(ebb_tier_runtime *runtime, ebb_wait reason, ebb_device_stream later,
                    ebb_device_stream earlier) {
    return later == earlier ||
           (EBB_DRIVE(runtime, event_record, runtime->fence, earlier) &&
            ebb_tier_driver_ok(runtime,
                               ebb_stream_waits(runtime->device, reason, later, runtime->fence)));
}

static void read_probe(ebb_tier_runtime *runtime, ebb_probe *probe) {
    bool done = false;
    uint64_t elapsed_ns = 0;
    if (probe->pending_bytes > 0 && EBB_DRIVE(runtime, event_query, probe->end, &done) && done &&
        EBB_DRIVE(runtime, event_elapsed, probe->start, probe->end, &elapsed_ns)) {
        probe->total_bytes += probe->pending_bytes;
        probe->total_ns += elapsed_ns;
        probe->pending_bytes = 0;
    }
}

bool ebb_tier_copy(ebb_tier_runtime *runtime, ebb_lane *lane, const ebb_segment *segment,
                   size_t offset_bytes, size_t size_bytes) {
    ebb_probe *probe = &lane->probe;
    read_probe(runtime, probe);
    bool probed = probe->pending_bytes == 0 &&
                  size_bytes >= runtime->segment_bytes / PROBED_SHARE_OF_SEGMENT &&
                  EBB_DRIVE(runtime, event_record, probe->start, lane->stream);
    char *host = segment->buffer->address + offset_bytes;
    ebb_device_address device = segment->piece->address + segment->offset_bytes + offset_bytes;
    bool started = lane == &runtime->outward
                       ? EBB_DRIVE(runtime, copy_to_host, host, device, size_bytes, lane->stream)
                       : EBB_DRIVE(runtime, copy_to_device, device, host, size_bytes, lane->stream);
    if (probed && EBB_DRIVE(runtime, event_record, probe->end, lane->stream)) {
        probe->pending_bytes = size_bytes;
    }
    return started;
}

double ebb_tier_lane_rate(ebb_tier_runtime *runtime, ebb_lane *lane) {
    ebb_probe *probe = &lane->probe;
    read_probe(runtime, probe);
    bool measured = probe->total_bytes >= runtime->segment_bytes && probe->total_ns > 0;
    return measured ? 1e9 * (double)probe->total_bytes / (double)probe->total_ns : 0;
}

/* A second failure means a dead context, in which nothing runs any more. */
void ebb_tier_drain(ebb_tier_runtime *runtime, ebb_device_stream stream) {
    ebb_driver *device = runtime->device;
    if (!ebb_tier_driver_ok(runtime, device->table->stream_synchronize(device, stream))) {
        (void)device->table->stream_synchronize(device, stream);
    }
}

void ebb_tier_quiesce(ebb_tier_runtime *runtime) {
    for (ebb_rack rack = EBB_RACK_DOWNLOADING; rack <= EBB_RACK_MAPPED; rack++) {
        for (ebb_link *link = runtime->pool.racks[rack].first; link; link = link->next) {
            ebb_tier_drain(runtime, EBB_ITEM(link, ebb_buffer, link)->stream);
        }
    }
}
