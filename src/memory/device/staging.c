/* Reads from disk into pinned memory what is about to be fetched, or worked on by the host. */
#include "memory/device/internal.h"

enum {
    MOST_SEGMENTS_AHEAD = 32,
    MOST_ACTIONS_AHEAD = 512
};

static size_t staging_bytes(const ebb_device *device) {
    return ebb_min(device->pool.limit_bytes / 8, MOST_SEGMENTS_AHEAD * device->segment_bytes);
}

bool ebb_device_stage_piece(ebb_device *device, ebb_device_piece *piece) {
    const size_t *rack_bytes = device->pool.rack_bytes;
    size_t first = piece->residence == EBB_ARRIVING ? piece->next_segment : 0;
    for (size_t i = first; i < piece->segment_count; i++) {
        ebb_segment *segment = &piece->segments[i];
        if (segment->on_disk && !segment->wanted &&
            (rack_bytes[EBB_RACK_READING] + rack_bytes[EBB_RACK_AHEAD] >= staging_bytes(device) ||
             !ebb_device_stage(device, segment))) {
            return false;
        }
    }
    return true;
}

static void stage_queue(ebb_device *device, ebb_piece_queue queue) {
    ebb_link *link = device->sched.queues[queue].first;
    while (link && ebb_device_stage_piece(device, (ebb_device_piece *)ebb_queued_piece(link))) {
        link = link->next;
    }
}

static void stage_plan(ebb_device *device) {
    const ebb_progress *progress = &device->sched.progress;
    size_t end = ebb_min(progress->plan.action_count, progress->next_action + MOST_ACTIONS_AHEAD);
    for (size_t i = progress->next_action; progress->on_plan && i < end; i++) {
        const ebb_action *action = &progress->plan.actions[i];
        ebb_device_piece *piece =
            action->kind == EBB_START_FETCH
                ? (ebb_device_piece *)ebb_sched_planned_piece(&device->sched, action->piece)
                : NULL;
        if (piece && piece->residence == EBB_AWAY && !ebb_device_stage_piece(device, piece)) {
            return;
        }
    }
}

void ebb_device_stage_fetches(ebb_device *device) {
    if (ebb_bytes_in(device->report.roles, EBB_ON_DISK) > 0) {
        stage_queue(device, EBB_QUEUE_ARRIVING);
        stage_queue(device, EBB_QUEUE_WANTED);
        stage_plan(device);
    }
}

static size_t stage_operand(ebb_sched *sched, ebb_range range, size_t window_bytes) {
    ebb_device *device = ebb_device_of(sched);
    ebb_segment *segment = ebb_device_spot(device, range.storage, range.offset_bytes).segment;
    if (window_bytes == 0 ||
        !(segment->piece->base.stays_below || sched->policy.state_mode == EBB_STATE_HOST)) {
        return window_bytes;
    }
    bool staged = segment->blank || ebb_device_stage(device, segment);
    return staged ? ebb_excess(window_bytes, segment->size_bytes) : 0;
}

void ebb_device_stage_slices(ebb_device *device, const ebb_job *job, const ebb_slice *slice) {
    if (device->sched.policy.state_mode != EBB_STATE_PLANNED) {
        ebb_sched_look_past_slice(&device->sched, job, slice, stage_operand, staging_bytes(device));
    }
}

void ebb_device_forget_wants(ebb_device *device) {
    ebb_buffer *buffer = NULL;
    while ((buffer = ebb_device_first_on(device, EBB_RACK_AHEAD))) {
        buffer->segment->wanted = false;
        ebb_device_rerack(device, buffer->segment);
    }
}
