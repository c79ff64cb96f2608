/* The scheduler's life from one session to the next, its policy, and its report. */
#include <stdlib.h>
#include <string.h>

#include "os/clock.h"
#include "sched/internal.h"

void ebb_sched_init(ebb_sched *sched, const ebb_memory *memory, ebb_role_counts *roles) {
    pthread_mutex_init(&sched->lock, NULL);
    sched->memory = memory;
    sched->roles = roles;
    sched->slice_bytes = EBB_GIB;
}

void ebb_sched_open(ebb_sched *sched) {
    ebb_sched_forget(sched);
    sched->era++;
    sched->is_open = true;
    sched->policy = (ebb_policy){EBB_STATE_PLANNED, EBB_PLANNED, EBB_PLANNED, 0};
    sched->model_thread = pthread_self();
    sched->at_step_end.time_ns = ebb_os_now_ns();
    (void)ebb_trace_point(sched, EBB_POINT_STEP_START, 0);
}

void ebb_sched_close(ebb_sched *sched) {
    ebb_keep_briefly(sched, NULL);
    sched->era++;
    sched->is_open = false;
    sched->activity = EBB_IDLE;
    sched->progress.on_plan = sched->rest.is_on = false;
}

void ebb_sched_forget(ebb_sched *sched) {
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH_BLOCK (block, &sched->by_role[role]) {
            block->role = EBB_ROLE_UNKNOWN;
            block->movable = false;
            block->name = 0;
            EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
                piece->queue = EBB_QUEUE_NONE;
                piece->placement = EBB_PLACE_PLANNED;
                piece->open_use = 0;
            }
        }
    }
    ebb_map_free(&sched->block_by_name);
    ebb_tracer_free(&sched->tracer);
    ebb_tracer_free(&sched->previous);
    ebb_plan_free(&sched->progress.plan);
    ebb_map_free(&sched->choice.keys);
    free(sched->rest.readings);
    size_t lasting_bytes = offsetof(ebb_sched, is_open);
    memset((char *)sched + lasting_bytes, 0, sizeof *sched - lasting_bytes);
}

void ebb_sched_destroy(ebb_sched *sched) {
    ebb_sched_forget(sched);
    EBB_EACH (ebb_hold, hold, sched->holds, link) {
        free(hold);
    }
    EBB_EACH (ebb_saved, saved, sched->saved, link) {
        free(saved);
    }
    EBB_EACH (ebb_job, job, sched->jobs, link) {
        free(job);
    }
    pthread_mutex_destroy(&sched->lock);
}

static ebb_status set_policy(ebb_sched *sched, ebb_policy policy) {
    ebb_state_mode mode = policy.state_mode;
    if (mode != EBB_STATE_PLANNED) {
        if ((unsigned)mode >= EBB_STATE_MODE_COUNT || !sched->memory->check_mode) {
            return ebb_fail(EBB_INVALID, "unknown mode %d for optimizer state", (int)mode);
        }
        EBB_TRY(sched->memory->check_mode(sched, mode));
    }
    sched->policy = policy;
    sched->state_placed = false;
    ebb_forget_choices(sched);
    ebb_sched_place_state(sched);
    return EBB_OK;
}

ebb_status ebb_sched_set_policy(ebb_sched *sched, ebb_policy policy) {
    ebb_sched_lock(sched);
    return ebb_sched_unlock(sched, set_policy(sched, policy));
}

void ebb_count_bytes(ebb_role_counts *counts, ebb_level level, size_t size_bytes, bool add) {
    size_t *bytes = counts->bytes;
    bytes[level] += add ? size_bytes : -size_bytes;
    counts->peak_bytes[level] = ebb_max(counts->peak_bytes[level], bytes[level]);
    counts->peak_total_bytes = ebb_max(
        counts->peak_total_bytes, bytes[EBB_ON_DEVICE] + bytes[EBB_IN_RAM] + bytes[EBB_ON_DISK]);
}

size_t ebb_bytes_in(const ebb_role_counts *roles, ebb_level level) {
    size_t size_bytes = 0;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        size_bytes += roles[role].bytes[level];
    }
    return size_bytes;
}

void ebb_sched_report(ebb_sched *sched, ebb_report *report) {
    ebb_sched_lock(sched);
    ebb_blame blame = sched->blame; /* before the memory takes another look */
    *report = (ebb_report){0};
    sched->memory->report(sched, report);
    report->blame = blame;
    report->steps = sched->steps;
    report->last_step = sched->last_step;
    for (size_t i = 0; i < sched->previous.samples.count; i++) {
        report->last_step_stall_ns +=
            ((const ebb_sample *)sched->previous.samples.items)[i].stall_ns;
    }
    report->took_the_norm = !sched->norm_unused;
    report->missed_bytes = sched->missed_bytes;
    report->recomputed_bytes = sched->choice.total_bytes;
    report->resting_steps = sched->rest.steps;
    report->planned = sched->progress.exists;
    report->state_mode = sched->policy.state_mode;
    memcpy(report->roles, sched->roles, sizeof report->roles);
    (void)ebb_sched_unlock(sched, EBB_OK);
}

size_t ebb_sched_room_bytes(ebb_sched *sched) {
    ebb_sched_lock(sched);
    ebb_occupancy now = sched->memory->occupancy(sched);
    size_t fixed_bytes = sched->queue_bytes[EBB_QUEUE_FIXED];
    (void)ebb_sched_unlock(sched, EBB_OK);
    /* A device's limit leaves out what cannot move already. */
    return ebb_excess(now.limit_bytes,
                      fixed_bytes + (sched->memory->level == EBB_IN_RAM ? now.unmovable_bytes : 0));
}

ebb_status ebb_sched_last_step(ebb_sched *sched, ebb_step_reader *read, void *context) {
    const ebb_tracer *last = &sched->previous;
    ebb_sched_lock(sched);
    if (last->points.count == 0) {
        return ebb_sched_unlock(
            sched, ebb_fail(EBB_INVALID, "no whole step, with its update, has run yet"));
    }
    EBB_TELL_MEMORY(catch_up, sched);
    read(&(ebb_step_trace){ebb_tracer_trace(last), sched->options, last->samples.items}, context);
    return ebb_sched_unlock(sched, EBB_OK);
}
