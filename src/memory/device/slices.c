/* Runs a batch of slices: on the device, with operands in its own memory or in mapped host memory,
 * or on the host. */
#include <stdlib.h>
#include <string.h>

#include "memory/device/internal.h"
#include "os/clock.h"

/* For each operand: little enough to fit the host's margin. */
#define TRIAL_BYTES EBB_MIB

/* Scratch takes twice this. A longer batch would gain nothing: the device needs longer for it than
 * the host does. */
size_t ebb_device_batch_bytes(const ebb_sched *sched) {
    if (sched->policy.state_mode == EBB_STATE_HOST) {
        return 0;
    }
    size_t share_bytes = ebb_min(ebb_device_of(sched)->budget.total_bytes / 128, 256 * EBB_MIB);
    return ebb_max(share_bytes, sched->slice_bytes);
}

bool ebb_device_runs_tasks_on_host(ebb_device *device) {
    ebb_sched_lock(&device->sched);
    bool on_host = device->sched.policy.state_mode == EBB_STATE_HOST;
    (void)ebb_sched_unlock(&device->sched, EBB_OK);
    return on_host;
}

/* The policy may have changed since a job with bare addresses was announced. */
static bool runs_on_host(const ebb_device *device, const ebb_job *job) {
    bool on_host = device->sched.policy.state_mode == EBB_STATE_HOST;
    for (size_t i = 0; i < EBB_MOST_OPERANDS; i++) {
        on_host &= job->task.operands[i].storage || job->task.operands[i].group_bytes == 0;
    }
    return on_host || !job->task.launch;
}

static ebb_spot spot_of(const ebb_device *device, const ebb_job *job, const ebb_slice *slice,
                        size_t operand) {
    ebb_range range = ebb_slice_range(job, slice, operand);
    return ebb_device_spot(device, range.storage, range.offset_bytes);
}

/* Where pinning was refused the device cannot reach the segment, which then streams through. */
static bool map_segment(ebb_device *device, ebb_spot spot, void **at) {
    ebb_segment *segment = spot.segment;
    if (!segment->piece->base.stays_below || segment->piece->residence != EBB_AWAY ||
        !ebb_device_hold_segment(device, segment, true)) {
        return false;
    }
    const ebb_slab *slab = segment->buffer->slab;
    ebb_device_address base = 0;
    if (!slab->pinned || !EBB_DRIVE(device, host_map, slab->address, &base)) {
        ebb_device_release_segment(device, segment);
        return false;
    }
    *at = (void *)(uintptr_t)(base + (size_t)(segment->buffer->address - slab->address) +
                              spot.offset_bytes);
    ebb_sched_send_away(&device->sched, &segment->piece->base); /* a plan may have called for it */
    return true;
}

/* A slice lies within one segment of each operand that is not at one address. */
void ebb_device_begin_slice(ebb_sched *sched, const ebb_job *job, ebb_slice *slice) {
    ebb_device *device = ebb_device_of(sched);
    bool on_host = runs_on_host(device, job);
    size_t unit = 1;
    EBB_EACH_OPERAND (i, job) {
        ebb_spot spot = spot_of(device, job, slice, i);
        const ebb_operand *operand = &job->task.operands[i];
        size_t sharers = ebb_max(operand->sharers, 1);
        unit = ebb_max(unit, sharers);
        if (on_host || !spot.segment->piece->owner) {
            size_t left_bytes = spot.segment->size_bytes - spot.offset_bytes;
            slice->count = ebb_min(slice->count, left_bytes / operand->group_bytes * sharers);
        }
        slice->in_host_memory[i] = on_host || map_segment(device, spot, &slice->at[i]);
    }
    if (slice->first + slice->count < job->task.group_count) {
        slice->count -= slice->count % unit;
    }
    if (slice->count == 0) {
        (void)ebb_device_ok(device, ebb_fail(EBB_UNSUPPORTED, "a task's group crosses a segment"));
    }
}

static bool apply_timed(ebb_device *device, const ebb_task *task, const ebb_slice *slice,
                        ebb_error *error) {
    uint64_t start_ns = ebb_os_now_ns();
    ebb_error_keep(error, task->apply(slice));
    device->host_update_ns += ebb_os_now_ns() - start_ns;
    device->host_updated_count += slice->count;
    return error->status == EBB_OK;
}

/* Where the host does no updates, one short trial on zeros gives its pace, for the advice. */
static void try_on_host(ebb_device *device, const ebb_job *job) {
    size_t size_bytes = ebb_min(TRIAL_BYTES, device->segment_bytes);
    char *zeros = malloc(EBB_MOST_OPERANDS * size_bytes);
    ebb_slice trial = {.context = job->task.context, .count = SIZE_MAX};
    for (size_t i = 0; zeros && i < EBB_MOST_OPERANDS; i++) {
        if (job->task.operands[i].group_bytes > 0) {
            trial.count = ebb_min(trial.count, size_bytes / job->task.operands[i].group_bytes);
            trial.at[i] = memset(zeros + i * size_bytes, 0, size_bytes);
        }
    }
    ebb_error ignored = {0};
    (void)(zeros && apply_timed(device, &job->task, &trial, &ignored));
    free(zeros);
}

static void locate(const ebb_device *device, ebb_slice *slice) {
    for (size_t i = 0; i < EBB_MOST_OPERANDS; i++) {
        if (!slice->job->places[i].storage) {
            slice->at[i] = ebb_slice_address(slice, i);
        } else if (!slice->in_host_memory[i]) {
            ebb_spot spot = spot_of(device, slice->job, slice, i);
            slice->at[i] = (void *)(uintptr_t)(spot.segment->piece->address +
                                               spot.segment->offset_bytes + spot.offset_bytes);
        }
    }
}

static bool launch(ebb_device *device, ebb_slice *batch) {
    if (device->host_updated_count == 0 && device->pool.held_bytes > 0) {
        try_on_host(device, batch->job);
    }
    EBB_EACH_SLICE (slice, batch) {
        locate(device, slice);
    }
    return ebb_device_ok(device, batch->job->task.launch(batch));
}

/* Only the last slice can have operands in host memory. */
static bool finish_on_device(ebb_device *device, ebb_slice *batch, ebb_slice *last, bool held) {
    ebb_device_stage_slices(device, last->job, last);
    ebb_device_begin_stretch(device);
    bool launches = held && !ebb_sched_has_failed(&device->sched);
    bool done = launches && launch(device, batch);
    EBB_EACH_OPERAND (i, last->job) {
        ebb_segment *segment = spot_of(device, last->job, last, i).segment;
        /* After a failed launch too, since some of its work may be on the stream. */
        if (last->in_host_memory[i] && launches) {
            ebb_device_lend(device, segment, ebb_slice_range(last->job, last, i).size_bytes);
        }
        if (last->in_host_memory[i]) {
            ebb_device_release_segment(device, segment);
        }
    }
    return done;
}

/* An operand comes down and goes up again only if it is on the device at all. */
static bool finish_on_host(ebb_device *device, const ebb_job *job, ebb_slice *slice,
                           ebb_error *error) {
    EBB_EACH_OPERAND (i, job) {
        (void)ebb_device_finish_arriving(device, spot_of(device, job, slice, i).segment->piece);
    }
    EBB_EACH_OPERAND (i, job) {
        ebb_spot spot = spot_of(device, job, slice, i);
        if (!ebb_sched_has_failed(&device->sched) &&
            ebb_device_hold_segment(device, spot.segment, true)) {
            slice->at[i] = spot.segment->buffer->address + spot.offset_bytes;
        }
    }
    ebb_device_stage_slices(device, job, slice);
    ebb_device_begin_stretch(device);
    bool done =
        !ebb_sched_has_failed(&device->sched) && apply_timed(device, &job->task, slice, error);
    EBB_EACH_OPERAND (i, job) {
        ebb_spot spot = spot_of(device, job, slice, i);
        if (done && job->task.operands[i].write) {
            ebb_device_commit(device, spot, ebb_slice_range(job, slice, i).size_bytes);
        } else if (slice->at[i]) {
            ebb_device_release_segment(device, spot.segment);
        }
    }
    return done;
}

static void note_load(ebb_update_load *load, const ebb_job *job, const ebb_slice *slice) {
    load->count += slice->count;
    EBB_EACH_OPERAND (i, job) {
        ebb_range range = ebb_slice_range(job, slice, i);
        const ebb_block *block = range.storage;
        size_t *state_bytes = block->is_mappable ? &load->moment_bytes : &load->master_bytes;
        *(block->role == EBB_ROLE_OPTIMIZER ? state_bytes : &load->weight_bytes) +=
            range.size_bytes;
    }
}

bool ebb_device_finish_batch(ebb_sched *sched, ebb_slice *batch, bool held, ebb_error *error) {
    ebb_device *device = ebb_device_of(sched);
    ebb_slice *last = batch;
    while (last->next) {
        last = last->next;
    }
    bool done = runs_on_host(device, batch->job)
                    ? held && finish_on_host(device, batch->job, batch, error)
                    : finish_on_device(device, batch, last, held);
    EBB_EACH_SLICE (slice, done ? batch : NULL) {
        note_load(&device->load, slice->job, slice);
    }
    ebb_device_end_stretch(device);
    return done;
}
