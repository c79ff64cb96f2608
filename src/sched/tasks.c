/* Streams tasks through memory. Each slice is a point of the step like any other, so the plan
 * overlaps fetching, computing and copying, and hides them behind whatever else the step does. */
#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"
#include "sched/internal.h"

ebb_range ebb_slice_range(const ebb_job *job, const ebb_slice *slice, size_t operand) {
    ebb_range place = job->places[operand];
    size_t group_bytes = job->task.operands[operand].group_bytes;
    return (ebb_range){place.storage, place.offset_bytes + slice->first * group_bytes,
                       slice->count * group_bytes};
}

/* Up to the next multiple of the usual length, since the memory may have cut the last one short. */
static ebb_slice slice_from(const ebb_sched *sched, const ebb_job *job, size_t first) {
    size_t widest_bytes = 1;
    for (size_t i = 0; i < EBB_MOST_OPERANDS; i++) {
        widest_bytes = ebb_max(widest_bytes, job->task.operands[i].group_bytes);
    }
    size_t length = ebb_max(sched->slice_bytes / widest_bytes, 1);
    size_t count = ebb_min(length - first % length, job->task.group_count - first);
    return (ebb_slice){.first = first, .count = count};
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

static ebb_status run_slice(ebb_sched *sched, ebb_job *job) {
    ebb_hold *hold = NULL;
    EBB_TRY(ebb_hold_create(sched, EBB_MOST_OPERANDS, &hold));
    ebb_sched_place_state(sched);
    ebb_slice slice = slice_from(sched, job, job->done_count);
    uint64_t point = ebb_reach_point(sched, EBB_POINT_SLICE, ebb_hash(job->task.key, slice.first));
    EBB_TELL_MEMORY(begin_slice, sched, job, &slice);
    EBB_EACH_OPERAND (i, job) {
        if (!slice.in_host_memory[i]) {
            ebb_hold_add(sched, hold, ebb_span_in_block(ebb_slice_range(job, &slice, i)),
                         job->task.operands[i].write);
        }
    }
    if (ebb_hold_request(sched, hold, point) && hold->count > 0) {
        ebb_look_past_job(sched, job, &slice);
    }
    ebb_error error = {0};
    ebb_error_keep(&error, ebb_hold_await(sched, hold));
    bool held = error.status == EBB_OK && !ebb_must_stop(sched);
    if (sched->memory->finish_slice(sched, job, &slice, held, &error)) {
        job->done_count += slice.count;
    }
    ebb_sched_end_hold(sched, hold);
    return ebb_error_raise(&error);
}

ebb_status ebb_sched_run(ebb_sched *sched, void *stream, ebb_job *job) {
    ebb_status status = EBB_OK;
    (void)ebb_sched_enter(sched, stream);
    while (status == EBB_OK && job->done_count < job->task.group_count && !ebb_must_stop(sched)) {
        /* A signal handler may finish this very job, so none runs while a slice is in hand. */
        ebb_watch watch = ebb_watch_exchange((ebb_watch){0});
        status = run_slice(sched, job);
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
                      job->task.group_count)) {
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
