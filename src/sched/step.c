/* The timeline: what the model thread is doing, the points that it reaches, and the end of a step.
 */
#include "os/clock.h"
#include "sched/internal.h"

static ebb_sample take_sample(const ebb_sched *sched) {
    ebb_level level = sched->memory->level;
    ebb_sample sample = {.unmovable_bytes = sched->memory->occupancy(sched).unmovable_bytes};
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        const ebb_role_counts *counts = &sched->roles[role];
        sample.resident_bytes[role] = counts->bytes[level];
        sample.read_bytes += level == EBB_IN_RAM ? counts->read_bytes : counts->to_device_bytes;
        sample.written_bytes += level == EBB_IN_RAM ? counts->written_bytes : counts->to_host_bytes;
    }
    return sample;
}

/* The user's code counts to the phase that it follows. */
static ebb_phase phase_of(ebb_sched *sched, ebb_point_kind kind) {
    const ebb_point *latest = ebb_tracer_point(&sched->tracer);
    if (sched->activity < EBB_FORWARD) {
        return latest ? latest->phase : EBB_PHASE_FORWARD;
    }
    if (sched->activity == EBB_BACKWARD) {
        return EBB_PHASE_BACKWARD;
    }
    bool updates = sched->activity == EBB_UPDATING || kind == EBB_POINT_SLICE;
    return updates ? EBB_PHASE_UPDATE : EBB_PHASE_FORWARD;
}

uint64_t ebb_trace_point(ebb_sched *sched, ebb_point_kind kind, uint64_t key) {
    return ebb_tracer_add_point(&sched->tracer, ebb_hash(kind, key), phase_of(sched, kind),
                                take_sample(sched));
}

static uint64_t open_point(ebb_sched *sched, ebb_point_kind kind, uint64_t key, bool traced) {
    sched->memory->time_point(sched, traced);
    return traced ? ebb_trace_point(sched, kind, key) : ebb_hash(key, ++sched->unique_names);
}

uint64_t ebb_reach_point(ebb_sched *sched, ebb_point_kind kind, uint64_t key) {
    if (!ebb_sched_on_model_thread(sched)) {
        return 0;
    }
    ebb_keep_briefly(sched, NULL);
    sched->memory->observe(sched);
    if (!ebb_has_points(sched)) {
        return 0;
    }
    bool traced = ebb_is_tracing(sched);
    uint64_t name = open_point(sched, kind, key, traced);
    if (kind <= EBB_POINT_RESTORE) {
        sched->anchor = name;
        sched->has_run |= traced && sched->activity != EBB_UPDATING;
    }
    return name;
}

void ebb_give_notice_of_activity(ebb_sched *sched, bool traced) {
    sched->memory->observe(sched);
    ebb_follow_plan(sched, open_point(sched, EBB_POINT_ACTIVITY, sched->activity, traced));
    (void)ebb_sched_make_room(sched, 0, EBB_REACH_ALL);
    ebb_sched_keep_moving(sched);
}

/* An evaluation is cut out of the step. */
static ebb_status change_activity(ebb_sched *sched, ebb_activity activity) {
    ebb_activity before = sched->activity;
    bool ends_evaluation = before == EBB_EVALUATING && activity == EBB_IDLE;
    if (sched->is_open && activity >= EBB_EVALUATING && !sched->training) {
        sched->memory->observe(sched); /* what building the model left behind is no overshoot */
        sched->training = true;
    }
    if (activity == EBB_EVALUATING) {
        sched->after_evaluation = before == EBB_AWAITING_BACKWARD ? before : EBB_IDLE;
    }
    sched->activity = ends_evaluation ? sched->after_evaluation : activity;
    sched->evaluated |= ends_evaluation;
    ebb_keep_briefly(sched, NULL);
    /* Whether the plan is to be followed at all is for the step's first check-in to say. */
    bool may_rest = activity == EBB_FORWARD && sched->rest.is_allowed && !sched->rest.has_begun;
    if (!sched->is_open || !sched->training || may_rest) {
        return EBB_OK;
    }
    if (sched->rest.is_on) {
        ebb_check_in_activity(sched);
        return EBB_OK;
    }
    if (!sched->memory->needs_notice) {
        sched->memory->observe(sched); /* the user's code may have freed what was last seen */
        sched->memory->time_point(sched, activity != EBB_EVALUATING);
    } else if (!ebb_sched_has_failed(sched)) {
        ebb_give_notice_of_activity(sched, activity != EBB_EVALUATING && !ends_evaluation);
        ebb_check_in_activity(sched);
    }
    bool checks = ends_evaluation && sched->activity == EBB_IDLE && !ebb_sched_has_failed(sched);
    return checks ? sched->memory->check_budget(sched) : EBB_OK;
}

ebb_status ebb_sched_begin(ebb_sched *sched, void *stream, ebb_activity activity, bool claim) {
    if ((unsigned)activity > EBB_UPDATING) {
        return ebb_fail(EBB_INVALID, "unknown activity %d", (int)activity);
    }
    ebb_sched_lock(sched);
    if (claim && !ebb_sched_is_inside(sched)) {
        sched->model_thread = pthread_self();
    }
    /* Even a call that fails must take note that the user's code is about to run. */
    bool changes = (ebb_begin_call(sched, stream) || activity < EBB_EVALUATING) &&
                   ebb_sched_on_model_thread(sched) && activity != sched->activity;
    return ebb_sched_leave(sched, changes ? change_activity(sched, activity) : EBB_OK);
}

/* Adds what the hooks did not see: the pieces with no use. */
static void complete_trace(ebb_sched *sched) {
    (void)open_point(sched, EBB_POINT_STEP_END, 0, true);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH_BLOCK (block, &sched->by_role[role]) {
            EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
                ebb_tracer_end_use(&sched->tracer, piece);
                if (block->movable && !piece->stays_below) {
                    (void)ebb_tracer_enrol(&sched->tracer, piece);
                }
            }
        }
    }
    sched->memory->end_step(sched);
}

static void count_step(ebb_sched *sched) {
    ebb_wear before = sched->at_step_end;
    ebb_wear now = {.time_ns = ebb_os_now_ns()};
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        now.written_bytes += sched->roles[role].written_bytes;
    }
    sched->last_step =
        (ebb_wear){now.time_ns - before.time_ns, now.written_bytes - before.written_bytes};
    sched->at_step_end = now;
    sched->steps++;
}

static void turn_trace(ebb_sched *sched) {
    complete_trace(sched);
    ebb_tracer_free(&sched->previous);
    sched->previous = sched->tracer;
    sched->tracer = (ebb_tracer){0};
    if (sched->previous.spoiled) {
        ebb_tracer_free(&sched->previous);
    }
    (void)open_point(sched, EBB_POINT_STEP_START, 0, true);
    ebb_renew_plan(sched);
}

/* A step at rest leaves the trace and the plan as they are. */
static void turn_step(ebb_sched *sched) {
    size_t peak_bytes = sched->rest.seen_peak_bytes;
    if (sched->rest.is_on) {
        ebb_tracer_free(&sched->tracer);
        (void)ebb_trace_point(sched, EBB_POINT_STEP_START, 0);
        sched->progress.next_point = 0;
        sched->rest.steps++;
        ebb_describe_tiers(sched);
    } else {
        turn_trace(sched);
        peak_bytes = ebb_tracer_peak_bytes(&sched->previous);
    }
    ebb_renew_rest(sched, peak_bytes);
    ebb_renew_choices(sched, peak_bytes);
    count_step(sched);
    sched->has_run = false;
    sched->anchor = 0;
    sched->norm_unused = !sched->norm_asked;
    sched->norm_asked = false;
    sched->saved_bytes = sched->saved_before_bytes = 0;
}

static ebb_status end_step(ebb_sched *sched) {
    if (sched->memory->needs_notice) {
        sched->progress.on_plan = false;
        EBB_TELL_MEMORY(foresee, sched);
        ebb_sched_keep_moving(sched);
    }
    sched->memory->settle(sched);
    /* A second optimizer's step is part of the same cycle. */
    if ((sched->has_run || sched->rest.is_on) && !ebb_sched_has_failed(sched)) {
        turn_step(sched);
    }
    return ebb_sched_has_failed(sched) ? EBB_OK : sched->memory->check_budget(sched);
}

ebb_status ebb_sched_end_step(ebb_sched *sched, void *stream) {
    bool entered = ebb_sched_enter(sched, stream);
    if (!ebb_sched_on_model_thread(sched)) {
        return ebb_sched_leave(sched, EBB_OK);
    }
    sched->memory->observe(sched);
    sched->activity = EBB_IDLE;
    ebb_keep_briefly(sched, NULL);
    return ebb_sched_leave(sched, entered && sched->is_open ? end_step(sched) : EBB_OK);
}
