/* Streams tasks through memory. Each batch is a point of the step like any other, so the plan
 * overlaps fetching, computing and copying, and hides them behind whatever else the step does. */
#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"
#include "sched/internal.h"

/* The operand's items of `group_bytes` that so many groups have. */
static size_t item_count(const ebb_operand *operand, size_t group_count) {
    return operand->sharers ? ebb_divide_up(group_count, operand->sharers) : group_count;
}

static size_t bytes_of(const ebb_operand *operand, size_t group_count) {
    return item_count(operand, group_count) * operand->group_bytes;
}

ebb_range ebb_slice_range(const ebb_job *job, const ebb_slice *slice, size_t operand) {
    ebb_range place = job->places[operand];
    const ebb_operand *array = &job->task.operands[operand];
    return (ebb_range){place.storage, place.offset_bytes + bytes_of(array, slice->first),
                       bytes_of(array, slice->count)};
}

void *ebb_slice_address(const ebb_slice *slice, size_t operand) {
    const ebb_operand *array = &slice->job->task.operands[operand];
    return (void *)((uintptr_t)array->storage + array->offset_bytes +
                    bytes_of(array, slice->first));
}

/* Scratch counts half, since it is needed for one batch at a time and never in transit. */
static size_t widest_bytes(const ebb_job *job) {
    size_t most_bytes = ebb_max(job->task.scratch_bytes / 2, 1);
    for (size_t i = 0; i < EBB_MOST_OPERANDS; i++) {
        const ebb_operand *operand = &job->task.operands[i];
        most_bytes = ebb_max(most_bytes, operand->sharers ? 0 : operand->group_bytes);
    }
    return most_bytes;
}

/* Up to the next multiple of the usual length, since the memory may have cut the last one short. */
static ebb_slice slice_from(const ebb_sched *sched, const ebb_job *job, size_t first) {
    size_t length = ebb_max(sched->slice_bytes / widest_bytes(job), 1);
    size_t count = ebb_min(length - first % length, job->task.group_count - first);
    return (ebb_slice){
        .job = (ebb_job *)job, .context = job->task.context, .first = first, .count = count};
}

void ebb_sched_look_past_slice(ebb_sched *sched, const ebb_job *job, const ebb_slice *slice,
                               ebb_look *look, size_t window_bytes) {
    size_t first = slice->first + slice->count;
    for (int n = 0; job && window_bytes > 0 && n < EBB_MOST_BLOCKS_AHEAD; n++) {
        while (first < job->task.group_count && window_bytes > 0) {
            ebb_slice next = slice_from(sched, job, first);
            EBB_EACH_OPERAND (i, job) {
                window_bytes = look(sched, ebb_slice_range(job, &next, i), window_bytes);
            }
            first += next.count;
        }
        job = EBB_ITEM(job->link.next, ebb_job, link);
        first = job ? job->done_count : 0;
    }
}

/* Pins what the slice uses. False if it must end its batch. */
static bool hold_slice(ebb_sched *sched, ebb_hold *hold, ebb_slice *slice) {
    const ebb_job *job = slice->job;
    bool may_go_on = true;
    EBB_TELL_MEMORY(begin_slice, sched, job, slice);
    EBB_EACH_OPERAND (i, job) {
        may_go_on &= !slice->in_host_memory[i];
        if (!slice->in_host_memory[i]) {
            ebb_hold_add(sched, hold, ebb_span_in_block(ebb_slice_range(job, slice, i)),
                         job->task.operands[i].write);
        }
    }
    return may_go_on && !ebb_must_stop(sched);
}

/* From the first job, which is not done. Where a batch ends depends on sizes alone, so that the
 * points repeat from step to step. Returns its last slice. */
static ebb_slice *hold_batch(ebb_sched *sched, ebb_job *const *jobs, size_t count, ebb_hold *hold,
                             ebb_slice *batch) {
    const ebb_task *task = &jobs[0]->task;
    size_t left_bytes = sched->memory->batch_bytes(sched);
    ebb_slice *last = NULL;
    for (size_t j = 0; j < count; j++) {
        const ebb_job *job = jobs[j];
        bool is_alike = job->task.apply == task->apply && job->task.launch == task->launch;
        for (size_t first = job->done_count; first < job->task.group_count; first += last->count) {
            ebb_slice slice = slice_from(sched, job, first);
            size_t size_bytes = slice.count * widest_bytes(job);
            if (last &&
                (!is_alike || size_bytes > left_bytes || last + 1 == batch + EBB_MOST_SLICES)) {
                return last;
            }
            left_bytes = ebb_excess(left_bytes, size_bytes);
            last = last ? (last->next = last + 1) : batch;
            *last = slice;
            if (!hold_slice(sched, hold, last)) {
                return last;
            }
        }
    }
    return last;
}

static ebb_status run_batch(ebb_sched *sched, ebb_job *const *jobs, size_t count) {
    ebb_hold *hold = NULL;
    size_t most_slices = sched->memory->batch_bytes(sched) > 0 ? EBB_MOST_SLICES : 1;
    EBB_TRY(ebb_hold_create(sched, most_slices * EBB_MOST_OPERANDS, &hold));
    ebb_sched_place_state(sched);
    uint64_t key = ebb_hash(jobs[0]->task.key, jobs[0]->done_count);
    uint64_t point = ebb_reach_point(sched, EBB_POINT_SLICE, key);
    ebb_slice batch[EBB_MOST_SLICES];
    const ebb_slice *last = hold_batch(sched, jobs, count, hold, batch);
    if (ebb_hold_request(sched, hold, point) && hold->count > 0) {
        ebb_look_past_job(sched, last->job, last);
    }
    ebb_error error = {0};
    ebb_error_keep(&error, ebb_hold_await(sched, hold));
    bool held = error.status == EBB_OK && !ebb_must_stop(sched);
    if (sched->memory->finish_batch(sched, batch, held, &error)) {
        EBB_EACH_SLICE (slice, batch) {
            slice->job->done_count += slice->count;
        }
    }
    ebb_sched_end_hold(sched, hold);
    return ebb_error_raise(&error);
}

ebb_status ebb_sched_run_all(ebb_sched *sched, void *stream, ebb_job *const *jobs, size_t count) {
    ebb_status status = EBB_OK;
    (void)ebb_sched_enter(sched, stream);
    for (size_t j = 0; j < count && status == EBB_OK && !ebb_must_stop(sched);) {
        if (jobs[j]->done_count == jobs[j]->task.group_count) {
            j++;
            continue;
        }
        /* A signal handler may finish these very jobs, so none runs while a batch is in hand. */
        ebb_watch watch = ebb_watch_exchange((ebb_watch){0});
        status = run_batch(sched, jobs + j, count - j);
        (void)ebb_watch_exchange(watch);
        status = status == EBB_OK ? ebb_sched_heed_interrupt(sched) : status;
    }
    return ebb_sched_leave(sched, status);
}

static ebb_status place_operand(const ebb_sched *sched, ebb_job *job, size_t index) {
    const ebb_operand *operand = &job->task.operands[index];
    ebb_range place =
        ebb_find(sched, (ebb_range){operand->storage, operand->offset_bytes, SIZE_MAX});
    const ebb_block *block = place.storage;
    job->places[index] = place;
    if (block && (operand->group_bytes == 0 || operand->offset_bytes % operand->group_bytes != 0 ||
                  ebb_excess(block->size_bytes, place.offset_bytes) / operand->group_bytes <
                      item_count(operand, job->task.group_count))) {
        return ebb_fail(EBB_INVALID, "operand %zu of a task of %zu groups does not fit its storage",
                        index, job->task.group_count);
    }
    return EBB_OK;
}

static ebb_status enlist(ebb_sched *sched, ebb_job *job) {
    for (size_t i = 0; i < EBB_MOST_OPERANDS; i++) {
        EBB_TRY(job->task.operands[i].storage ? place_operand(sched, job, i) : EBB_OK);
    }
    EBB_EACH_OPERAND (i, job) {
        ((ebb_block *)job->places[i].storage)->references++;
    }
    ebb_list_append(&sched->jobs, &job->link);
    return EBB_OK;
}

ebb_status ebb_sched_announce(ebb_sched *sched, const ebb_task *task, ebb_job **job) {
    *job = NULL;
    ebb_job *made = calloc(1, sizeof *made + task->context_bytes);
    if (!made) {
        return ebb_out_of_memory("a task");
    }
    made->task = *task;
    made->task.context = memcpy(made->context, task->context, task->context_bytes);
    ebb_sched_lock(sched);
    ebb_status status = ebb_sched_unlock(sched, enlist(sched, made));
    if (status != EBB_OK) {
        free(made);
        return status;
    }
    *job = made;
    return EBB_OK;
}

void ebb_drop_job(ebb_sched *sched, ebb_job *job) {
    ebb_list_remove(&sched->jobs, &job->link);
    EBB_EACH_OPERAND (i, job) {
        ebb_sched_drop_reference(sched, (ebb_block *)job->places[i].storage);
    }
    free(job);
}
