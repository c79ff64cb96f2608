/* The timeline: what the driver is doing, the points that it reaches, and the end of a step. */
#include "io/queue_files.h"
#include "memory/ram/internal.h"
#include "os/clock.h"

#define GUESSED_BYTES_PER_S 1e9
#define GUESSED_HANDLING_NS_PER_BYTE 0.05

enum {
    STEP_START_KEY = 1,
    STEP_END_KEY
};

static ebb_queue_info disk_so_far(const ebb_runtime *runtime) {
    ebb_queue_info info = {.struct_size = sizeof info};
    (void)ebb_queue_describe(runtime->store.queue, &info);
    return info;
}

static ebb_sample take_sample(const ebb_runtime *runtime) {
    ebb_queue_info disk = disk_so_far(runtime);
    ebb_sample sample = {.start_ns = ebb_os_now_ns() - runtime->session.paused_ns,
                         .unmovable_bytes = ebb_unmovable_bytes(runtime),
                         .read_bytes = disk.read_bytes,
                         .written_bytes = disk.written_bytes};
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        sample.resident_bytes[role] = runtime->store.roles[role].resident_bytes;
    }
    return sample;
}

static void restart_clocks(ebb_runtime *runtime) {
    runtime->session.point_moving_ns = runtime->store.moving_ns;
    runtime->session.point_stall_ns = runtime->store.stall_ns;
}

static uint64_t add_point(ebb_runtime *runtime, uint64_t key, ebb_phase phase) {
    ebb_session *session = &runtime->session;
    ebb_sample now = take_sample(runtime);
    ebb_point *point = ebb_recorder_point(&session->recorder);
    ebb_sample *sample = ebb_recorder_sample(&session->recorder);
    if (point) {
        point->compute_ns = ebb_excess(now.start_ns - sample->start_ns,
                                       runtime->store.moving_ns - session->point_moving_ns);
        sample->stall_ns = runtime->store.stall_ns - session->point_stall_ns;
    }
    restart_clocks(runtime);
    return ebb_recorder_add_point(&session->recorder, key, phase, now);
}

static void end_brief_hold(ebb_runtime *runtime) {
    ebb_hold_release(runtime, runtime->session.brief_hold);
    runtime->session.brief_hold = NULL;
}

uint64_t ebb_reach_point(ebb_runtime *runtime, uint64_t key, bool is_anchor) {
    static const ebb_phase phases[] = {[EBB_FORWARD] = EBB_PHASE_FORWARD,
                                       [EBB_BACKWARD] = EBB_PHASE_BACKWARD,
                                       [EBB_UPDATING] = EBB_PHASE_UPDATE};
    ebb_session *session = &runtime->session;
    if (!ebb_is_driver(runtime)) {
        return 0;
    }
    end_brief_hold(runtime);
    ebb_observe(runtime, 0);
    /* Live blocks cannot leave while another thread allocates: catch up on that here. */
    (void)ebb_make_room(runtime, 0, EBB_REACH_ALL);
    if (!ebb_is_inside(runtime)) {
        return 0;
    }
    uint64_t name = ebb_is_recording(runtime) ? add_point(runtime, key, phases[session->activity])
                                              : ebb_hash(key, ++session->unique_names);
    session->anchor = is_anchor ? name : session->anchor;
    return name;
}

/* An evaluation is cut out of the step's time. */
static void set_activity(ebb_runtime *runtime, ebb_activity activity) {
    ebb_session *session = &runtime->session;
    bool was_evaluating = session->activity == EBB_EVALUATING;
    if (activity == EBB_EVALUATING && !was_evaluating) {
        session->pause_start_ns = ebb_os_now_ns();
        session->after_evaluation =
            session->activity == EBB_AWAITING_BACKWARD ? EBB_AWAITING_BACKWARD : EBB_IDLE;
    } else if (activity != EBB_EVALUATING && was_evaluating) {
        session->paused_ns += ebb_os_now_ns() - session->pause_start_ns;
        restart_clocks(runtime);
        activity = activity == EBB_IDLE ? session->after_evaluation : activity;
    }
    session->activity = activity;
}

static ebb_status begin(ebb_runtime *runtime, ebb_activity activity) {
    ebb_session *session = &runtime->session;
    bool ends_evaluation = session->activity == EBB_EVALUATING && activity == EBB_IDLE;
    if (activity >= EBB_EVALUATING && !session->training) {
        ebb_observe(runtime, 0); /* what building left mapped is no overshoot */
        session->training = true;
    }
    set_activity(runtime, activity);
    if (ebb_is_inside(runtime)) {
        return EBB_OK;
    }
    end_brief_hold(runtime);
    ebb_settle(runtime);
    EBB_TRY(ebb_raise_deferred(runtime));
    return ends_evaluation && session->activity == EBB_IDLE ? ebb_check_budget(runtime) : EBB_OK;
}

ebb_status ebb_runtime_begin(ebb_runtime *runtime, ebb_activity activity, bool claim) {
    ebb_lock(runtime);
    if (claim && !ebb_is_inside(runtime)) {
        runtime->session.driver = pthread_self();
    }
    return ebb_unlock(runtime, ebb_is_driver(runtime) ? begin(runtime, activity) : EBB_OK);
}

static double rate(uint64_t size_bytes, uint64_t duration_ns) {
    bool measured = size_bytes >= EBB_MEASURED_AFTER_BYTES && duration_ns > 0;
    return measured ? 1e9 * (double)size_bytes / (double)duration_ns : GUESSED_BYTES_PER_S;
}

static ebb_plan_options plan_options(const ebb_runtime *runtime) {
    const ebb_store *store = &runtime->store;
    const ebb_budget *budget = &runtime->session.budget;
    ebb_queue_info disk = disk_so_far(runtime);
    uint64_t moved_bytes = disk.read_bytes + disk.written_bytes;
    double handling = moved_bytes < EBB_MEASURED_AFTER_BYTES
                          ? GUESSED_HANDLING_NS_PER_BYTE
                          : (double)(store->moving_ns - store->stall_ns) / (double)moved_bytes;
    return (ebb_plan_options){
        .tiers = {{.capacity_bytes = budget->total_bytes},
                  {.capacity_bytes =
                       store->space.reserved_bytes + ebb_queue_free_bytes(store->queue),
                   .read_bytes_per_s = rate(disk.read_bytes, disk.read_ns),
                   .write_bytes_per_s = rate(disk.written_bytes, disk.write_ns),
                   .handling_ns_per_byte = handling}},
        .tier_count = 2,
        .margin_bytes = budget->margin_bytes + store->pages.limit_bytes / 64};
}

/* Adds what the hooks did not see: chunks with no use, and the process outside the pool. */
static void complete_recording(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    ebb_recorder *recorder = &session->recorder;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        for (ebb_link *link = session->by_role[role].first; link; link = link->next) {
            EBB_EACH_CHUNK (chunk, EBB_ITEM(link, ebb_block, role_link)) {
                ebb_recorder_close_use(recorder, chunk);
                (void)ebb_recorder_piece(recorder, chunk);
            }
        }
    }
    ebb_point *points = recorder->points.items;
    ebb_sample *samples = recorder->samples.items;
    size_t outside_bytes = session->budget.other_peak_bytes + session->budget.scratch_bytes;
    for (size_t i = 0; !recorder->spoiled && i < recorder->points.count; i++) {
        points[i].unmovable_bytes += outside_bytes;
        samples[i].unmovable_bytes += outside_bytes;
    }
}

static void close_recording(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    (void)add_point(runtime, STEP_END_KEY, EBB_PHASE_UPDATE);
    complete_recording(runtime);
    ebb_recorder_free(&session->previous);
    session->previous = session->recorder;
    session->recorder = (ebb_recorder){0};
    if (session->previous.spoiled) {
        ebb_recorder_free(&session->previous);
    }
    session->last_step = (ebb_step_trace){.trace = ebb_recorder_trace(&session->previous),
                                          .options = plan_options(runtime),
                                          .budget_bytes = session->budget.total_bytes,
                                          .samples = session->previous.samples.items,
                                          .end = take_sample(runtime)};
    (void)add_point(runtime, STEP_START_KEY, EBB_PHASE_FORWARD);
    ebb_guide_renew(runtime);
}

static bool has_run_the_model(const ebb_session *session) {
    return session->anchor != 0;
}

static ebb_status end_step(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    ebb_observe(runtime, 0);
    EBB_TRY(begin(runtime, EBB_IDLE));
    /* A second optimizer's step is part of the same cycle. */
    if (has_run_the_model(session)) {
        close_recording(runtime);
        session->anchor = 0;
        session->steps++;
        session->norm_unused = !session->norm_asked;
        session->norm_asked = false;
        session->budget.other_prior_peak_bytes = session->budget.other_peak_bytes;
        session->budget.other_peak_bytes = 0;
        session->budget.prior_scratch_bytes = session->budget.scratch_bytes;
        session->budget.scratch_bytes = 0;
        ebb_space_tidy(&runtime->store.space);
    }
    EBB_TRY(ebb_raise_deferred(runtime));
    return ebb_check_budget(runtime);
}

ebb_status ebb_runtime_end_step(ebb_runtime *runtime) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, ebb_is_driver(runtime) ? end_step(runtime) : EBB_OK);
}

ebb_status ebb_runtime_last_step(ebb_runtime *runtime,
                                 void (*visit)(const ebb_step_trace *, void *), void *context) {
    ebb_lock(runtime);
    if (runtime->session.last_step.trace.point_count == 0) {
        return ebb_unlock(runtime,
                          ebb_fail(EBB_INVALID, "no whole step, with its update, has run yet"));
    }
    visit(&runtime->session.last_step, context);
    return ebb_unlock(runtime, EBB_OK);
}
