/* The timeline: what runs, the points that it reaches, and the end of a step. */
#include "memory/device/internal.h"

enum {
    STEP_START_KEY = 1,
    STEP_END_KEY,
    ACTIVITY_KEY
};

static ebb_sample sample_now(const ebb_tier_runtime *runtime) {
    ebb_sample sample = {.unmovable_bytes = runtime->budget.unmovable_bytes};
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        const ebb_tier_role_report *counts = &runtime->report.roles[role];
        sample.resident_bytes[role] = counts->bytes[EBB_ON_DEVICE];
        sample.read_bytes += counts->to_device_bytes;
        sample.written_bytes += counts->to_host_bytes;
    }
    return sample;
}

/* The user's code counts to the phase that it follows. */
static uint64_t record_point(ebb_tier_runtime *runtime, uint64_t key) {
    const ebb_point *latest = ebb_recorder_point(&runtime->recorder);
    ebb_phase phase = latest ? latest->phase : EBB_PHASE_FORWARD;
    if (runtime->activity >= EBB_FORWARD) {
        phase = (ebb_phase)(EBB_PHASE_FORWARD + runtime->activity - EBB_FORWARD);
    }
    return ebb_recorder_add_point(&runtime->recorder, key, phase, sample_now(runtime));
}

static void end_brief_hold(ebb_tier_runtime *runtime) {
    ebb_tier_end_hold(runtime, runtime->brief_hold);
    runtime->brief_hold = NULL;
}

void ebb_tier_keep_briefly(ebb_tier_runtime *runtime, ebb_tier_hold *hold) {
    end_brief_hold(runtime);
    runtime->brief_hold = hold;
}

static uint64_t open_point(ebb_tier_runtime *runtime, uint64_t key, bool recorded) {
    uint64_t name = recorded ? record_point(runtime, key) : ebb_hash(key, ++runtime->unique_names);
    ebb_tier_open_mark(runtime, recorded);
    ebb_tier_watch_host(runtime);
    return name;
}

uint64_t ebb_tier_reach_point(ebb_tier_runtime *runtime, uint64_t key, bool is_anchor) {
    end_brief_hold(runtime);
    if (runtime->closed || runtime->activity == EBB_IDLE) {
        return 0;
    }
    bool recorded = ebb_tier_is_recording(runtime);
    uint64_t name = open_point(runtime, key, recorded);
    runtime->anchor = is_anchor ? name : runtime->anchor;
    runtime->has_run |= is_anchor && recorded;
    return name;
}

void ebb_tier_start_recording(ebb_tier_runtime *runtime) {
    (void)ebb_recorder_add_point(&runtime->recorder, STEP_START_KEY, EBB_PHASE_FORWARD,
                                 sample_now(runtime));
}

static void change_activity(ebb_tier_runtime *runtime, ebb_activity activity) {
    ebb_activity before = runtime->activity;
    bool ends_evaluation = before == EBB_EVALUATING && activity == EBB_IDLE;
    if (activity == EBB_EVALUATING) {
        runtime->after_evaluation = before == EBB_AWAITING_BACKWARD ? before : EBB_IDLE;
    }
    runtime->activity = ends_evaluation ? runtime->after_evaluation : activity;
    end_brief_hold(runtime);
    if (runtime->closed) {
        return;
    }
    if (!runtime->training) {
        runtime->training = true;
        runtime->budget.pressed_until_step = 0;
    }
    runtime->evaluated |= ends_evaluation;
    bool recorded = activity != EBB_EVALUATING && !ends_evaluation;
    ebb_tier_follow(runtime, open_point(runtime, ebb_hash(ACTIVITY_KEY, activity), recorded));
    ebb_tier_clear(runtime, 0);
    ebb_tier_keep_moving(runtime);
    if (ends_evaluation && runtime->activity == EBB_IDLE) {
        ebb_tier_check_budgets(runtime);
    }
}

ebb_status ebb_tier_begin(ebb_tier_runtime *runtime, ebb_device_stream stream,
                          ebb_activity activity) {
    if ((unsigned)activity > EBB_UPDATING) {
        return ebb_fail(EBB_INVALID, "unknown activity %d", (int)activity);
    }
    /* Even a call that fails must take note that the user's code is about to run. */
    if (!ebb_tier_enter(runtime, stream)) {
        runtime->activity = activity < EBB_EVALUATING ? activity : runtime->activity;
    } else if (activity != runtime->activity) {
        change_activity(runtime, activity);
    }
    return ebb_tier_leave(runtime);
}

/* Adds what the hooks did not see: the pieces with no use. */
static void complete_recording(ebb_tier_runtime *runtime) {
    (void)record_point(runtime, STEP_END_KEY);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH_TIER_BLOCK (block, &runtime->by_role[role]) {
            EBB_EACH_PIECE (piece, block) {
                ebb_recorder_end_use(&runtime->recorder, &piece->open_use);
                if (block->movable && !piece->host_side) {
                    (void)ebb_recorder_enrol(&runtime->recorder, ebb_tier_subject(piece));
                }
            }
        }
    }
}

static void turn_recording(ebb_tier_runtime *runtime) {
    complete_recording(runtime);
    ebb_recorder_free(&runtime->previous);
    runtime->previous = runtime->recorder;
    runtime->recorder = (ebb_recorder){0};
    if (runtime->previous.spoiled) {
        ebb_recorder_free(&runtime->previous);
    }
    ebb_tier_age_marks(runtime);
    runtime->last_step = (ebb_step_trace){.trace = ebb_recorder_trace(&runtime->previous),
                                          .budget_bytes = runtime->budget.total_bytes,
                                          .samples = runtime->previous.samples.items,
                                          .end = sample_now(runtime)};
    ebb_tier_start_recording(runtime);
    ebb_tier_open_mark(runtime, true);
}

/* What was read ahead for a use that never came must not keep others from being read. */
static void forget_wants(ebb_tier_runtime *runtime) {
    ebb_buffer *buffer = NULL;
    while ((buffer = ebb_tier_first_on(runtime, EBB_RACK_AHEAD))) {
        buffer->segment->wanted = false;
        ebb_tier_rerack(runtime, buffer->segment);
    }
}

static void close_step(ebb_tier_runtime *runtime) {
    turn_recording(runtime);
    forget_wants(runtime);
    ebb_tier_renew_plan(runtime);
    runtime->report.steps++;
    runtime->has_run = false;
    runtime->anchor = 0;
    runtime->norm_unused = !runtime->norm_asked;
    runtime->norm_asked = false;
    runtime->budget.saved_bytes = runtime->budget.saved_before_bytes = 0;
    runtime->last_load = runtime->load;
    runtime->load = (ebb_update_load){0};
    ebb_space_tidy(&runtime->space);
}

ebb_status ebb_tier_end_step(ebb_tier_runtime *runtime, ebb_device_stream stream) {
    bool entered = ebb_tier_enter(runtime, stream);
    runtime->activity = EBB_IDLE;
    end_brief_hold(runtime);
    if (entered && !runtime->closed) {
        runtime->course.on_course = false;
        runtime->budget.headroom_bytes = 0;
        ebb_tier_keep_moving(runtime);
        ebb_tier_settle(runtime);
        /* A second optimizer's step is part of the same cycle. */
        if (runtime->has_run) {
            close_step(runtime);
        }
        ebb_tier_check_budgets(runtime);
    }
    return ebb_tier_leave(runtime);
}

static void visit_last_step(ebb_tier_runtime *runtime,
                            void (*visit)(const ebb_step_trace *, void *), void *context) {
    ebb_step_trace *step = &runtime->last_step;
    if (step->trace.point_count == 0) {
        (void)ebb_tier_ok(runtime,
                          ebb_fail(EBB_INVALID, "no whole step, with its update, has run yet"));
        return;
    }
    while (ebb_tier_catch_up(runtime, 0)) {
    }
    ebb_sample *samples = runtime->previous.samples.items;
    step->end.start_ns = 0;
    for (size_t i = 0; i < step->trace.point_count; i++) {
        samples[i].start_ns = step->end.start_ns;
        step->end.start_ns += samples[i].stall_ns + step->trace.points[i].compute_ns;
    }
    if (!ebb_tier_has_failed(runtime)) {
        visit(step, context);
    }
}

ebb_status ebb_tier_last_step(ebb_tier_runtime *runtime,
                              void (*visit)(const ebb_step_trace *, void *), void *context) {
    if (ebb_tier_lock(runtime)) {
        visit_last_step(runtime, visit, context);
    }
    return ebb_tier_unlock(runtime);
}
