/* Rest: where all but the optimizer's state fits, a step needs no hooks. What is saved meanwhile
 * cannot leave, so the scheduler must wake before a larger step outgrows the budget. It reads the
 * memory in use at a few places of each pass, and compares its growth with the step on record. */
#include <stdlib.h>

#include "sched/internal.h"

/* Larger tensors than those on record do not fit the gaps in the allocator's cache. */
#define CACHE_FACTOR 1.5

enum {
    MOST_READINGS = 1 << 16
};

/* Without what an overlapped update makes and frees during the pass. */
static size_t pass_bytes(const ebb_sched *sched) {
    ebb_level level = sched->memory->level;
    size_t absent_bytes = sched->rest.is_on ? 0
                                            : ebb_absent_bytes(sched, EBB_ROLE_ACTIVATION) +
                                                  ebb_absent_bytes(sched, EBB_ROLE_PARAMETER);
    return ebb_occupied_bytes(sched) + absent_bytes - sched->roles[EBB_ROLE_GRADIENT].bytes[level] -
           sched->roles[EBB_ROLE_OPTIMIZER].bytes[level];
}

static bool is_all_in_place(const ebb_sched *sched) {
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH_BLOCK (block, &sched->by_role[role]) {
            EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
                ebb_piece_state state = sched->memory->state(piece);
                if (state == EBB_PIECE_ABSENT || state == EBB_PIECE_ARRIVING ||
                    piece->placement == EBB_PLACE_OFFLOAD) {
                    return false;
                }
            }
        }
    }
    return true;
}

static bool plan_moves_nothing(const ebb_sched *sched) {
    return sched->progress.exists && sched->progress.plan.action_count == 0;
}

/* The rest of the step is taken to grow as this pass has, beyond the allocator's rounding. */
static bool will_fit(ebb_sched *sched, ebb_reading now) {
    ebb_rest *rest = &sched->rest;
    while (rest->next < rest->count && !rest->readings[rest->next].is_in_forward) {
        rest->next++;
    }
    const ebb_reading *then = rest->next < rest->count ? &rest->readings[rest->next++] : NULL;
    if (!then || then->key != now.key) {
        return false;
    }
    size_t limit_bytes = ebb_planned_limit_bytes(sched);
    size_t more_bytes =
        ebb_excess(now.growth_bytes, then->growth_bytes + ebb_min(limit_bytes / 256, EBB_MIB));
    if (rest->is_tight) {
        return more_bytes == 0 && ebb_replay_fits(sched, then);
    }
    double scale =
        more_bytes ? CACHE_FACTOR * (1 + (double)more_bytes / (double)(then->growth_bytes + 1)) : 1;
    return (double)ebb_max(now.start_bytes, then->start_bytes) +
               scale * (double)ebb_excess(rest->peak_bytes, then->start_bytes) <=
           (double)limit_bytes;
}

static bool record(ebb_sched *sched, ebb_reading now) {
    ebb_rest *rest = &sched->rest;
    if (rest->count % 64 == 0) {
        void *grown = rest->count < MOST_READINGS
                          ? realloc(rest->readings, (rest->count + 64) * sizeof now)
                          : NULL;
        if (!grown) {
            return false;
        }
        rest->readings = grown;
    }
    now.point = ebb_excess(sched->tracer.points.count, 1);
    now.demand_bytes = ebb_demand_on_record_bytes(sched);
    rest->readings[rest->count++] = now;
    return true;
}

static void begin_step(ebb_sched *sched, ebb_reading now) {
    ebb_rest *rest = &sched->rest;
    rest->has_begun = true;
    rest->has_flushed = false;
    rest->next = rest->coming_bytes = 0;
    rest->is_on =
        rest->is_allowed && (rest->is_tight || is_all_in_place(sched)) && will_fit(sched, now);
    if (rest->is_on) {
        sched->memory->time_point(sched, false);
        sched->progress.on_plan = false;
        EBB_TELL_MEMORY(foresee, sched);
        return;
    }
    if (rest->is_allowed) {
        ebb_give_notice_of_activity(sched, true);
    }
    rest->count = 0;
    rest->is_recording =
        sched->steps > 0 && (plan_moves_nothing(sched) || rest->may_pay) && record(sched, now);
}

static void wake(ebb_sched *sched) {
    ebb_rest *rest = &sched->rest;
    rest->is_allowed = false;
    if (rest->is_on) {
        rest->is_on = false;
        sched->has_run = true;
        EBB_TELL_MEMORY(foresee, sched);
    }
}

void ebb_sched_wake(ebb_sched *sched) {
    ebb_sched_lock(sched);
    wake(sched);
    (void)ebb_sched_unlock(sched, EBB_OK);
}

static void check_in_forward(ebb_sched *sched, uint64_t key, bool begins_pass) {
    ebb_rest *rest = &sched->rest;
    if (begins_pass) {
        rest->start_bytes = ebb_occupied_bytes(sched);
        rest->start_pass_bytes = pass_bytes(sched);
    }
    ebb_reading now = {.key = key,
                       .is_in_forward = true,
                       .start_bytes = rest->start_bytes,
                       .growth_bytes = ebb_excess(pass_bytes(sched), rest->start_pass_bytes)};
    if (!rest->has_begun) {
        begin_step(sched, now);
    } else if (rest->is_recording) {
        rest->is_recording = record(sched, now);
    } else if (rest->is_on) {
        sched->memory->observe(sched);
        if (!rest->is_allowed || !will_fit(sched, now)) {
            wake(sched);
        }
    }
    if (rest->is_on && rest->is_tight) {
        ebb_replay(sched, &rest->readings[rest->next - 1]);
    }
}

/* It is too late to wake. A backward pass that is not on record gets the room of the peak. */
static void check_in_later(ebb_sched *sched, uint64_t key) {
    ebb_rest *rest = &sched->rest;
    rest->is_recording = rest->is_recording && record(sched, (ebb_reading){.key = key});
    if (!rest->is_on || !rest->is_tight) {
        return;
    }
    for (size_t i = rest->next; i < rest->count && !rest->readings[i].is_in_forward; i++) {
        if (rest->readings[i].key == key) {
            rest->next = i + 1;
            ebb_replay(sched, &rest->readings[i]);
            return;
        }
    }
    if (sched->activity == EBB_BACKWARD) {
        size_t peak_bytes = rest->readings[0].later_need_bytes;
        ebb_replay(sched,
                   &(ebb_reading){.demand_bytes = rest->readings[rest->next - 1].demand_bytes,
                                  .need_bytes = peak_bytes,
                                  .later_need_bytes = peak_bytes});
    }
}

void ebb_check_in_activity(ebb_sched *sched) {
    if (sched->activity != EBB_FORWARD && sched->activity != EBB_EVALUATING) {
        check_in_later(sched, ebb_hash(EBB_POINT_ACTIVITY, sched->activity));
    }
}

ebb_status ebb_sched_check_in(ebb_sched *sched, void *stream, uint64_t key, bool begins_pass,
                              ebb_vigil *vigil) {
    const ebb_rest *rest = &sched->rest;
    bool is_open = ebb_sched_enter(sched, stream) && sched->is_open;
    if (is_open && sched->activity == EBB_FORWARD) {
        check_in_forward(sched, key, begins_pass);
    } else if (is_open && sched->activity == EBB_BACKWARD) {
        check_in_later(sched, key);
    }
    *vigil = rest->is_recording ? EBB_RECORDING : EBB_AWAKE;
    *vigil = rest->is_on ? EBB_RESTING : *vigil;
    return ebb_sched_leave(sched, EBB_OK);
}

/* Else a larger step would show only when most of it has been saved. */
static bool shows_growth_early(const ebb_rest *rest) {
    for (size_t i = 0; i < rest->count; i++) {
        const ebb_reading *reading = &rest->readings[i];
        if (reading->growth_bytes > 0) {
            return reading->growth_bytes <= ebb_excess(rest->peak_bytes, reading->start_bytes) / 4;
        }
    }
    return false;
}

static bool has_moved(const ebb_tracer *step) {
    const ebb_sample *first = step->samples.items;
    const ebb_sample *last = first + step->samples.count - 1;
    return last->read_bytes != first->read_bytes || last->written_bytes != first->written_bytes;
}

void ebb_renew_rest(ebb_sched *sched, size_t peak_bytes) {
    ebb_rest *rest = &sched->rest;
    if (!rest->is_on) {
        rest->peak_bytes = peak_bytes;
        rest->is_tight =
            !plan_moves_nothing(sched) || rest->has_flushed || has_moved(&sched->previous);
        rest->may_pay = rest->is_tight && sched->memory->needs_notice && ebb_replay_pays(sched);
        rest->is_allowed = rest->is_recording && shows_growth_early(rest) &&
                           (!rest->is_tight || (rest->may_pay && ebb_prepare_replay(sched)));
    }
    rest->is_on = rest->is_recording = rest->has_begun = false;
    rest->seen_peak_bytes = 0;
}
