/* A tight rest: the step fits only with some of the optimizer's state away, or only if the
 * allocator's cache is kept in check. Each check-in replays what the step on record needed from
 * there to the next one, and from there to its end. */
#include <stdlib.h>

#include "plan/resting.h"
#include "sched/internal.h"

/* No hook sees the allocations between two check-ins, and they may not fit the cache's gaps. */
#define CACHE_SHARE 0.5

static size_t demand_bytes(const ebb_sched *sched) {
    return ebb_occupied_bytes(sched) - sched->roles[EBB_ROLE_OPTIMIZER].bytes[sched->memory->level];
}

size_t ebb_sched_resting_headroom_bytes(const ebb_sched *sched) {
    return ebb_excess(sched->rest.coming_bytes, demand_bytes(sched));
}

size_t ebb_absent_bytes(const ebb_sched *sched, ebb_role role) {
    size_t size_bytes = 0;
    EBB_EACH_BLOCK (block, &sched->by_role[role]) {
        EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
            size_bytes += sched->memory->state(piece) == EBB_PIECE_ABSENT ? piece->size_bytes : 0;
        }
    }
    return size_bytes;
}

size_t ebb_demand_on_record_bytes(const ebb_sched *sched) {
    return demand_bytes(sched) + ebb_absent_bytes(sched, EBB_ROLE_ACTIVATION) +
           ebb_absent_bytes(sched, EBB_ROLE_PARAMETER) + ebb_absent_bytes(sched, EBB_ROLE_GRADIENT);
}

/* Whether it fits is asked first, since that needs no times, and catching up on them may wait. */
bool ebb_replay_pays(ebb_sched *sched) {
    const ebb_tracer *last = &sched->previous;
    ebb_trace trace = ebb_tracer_trace(last);
    ebb_forecast forecast;
    if (sched->offloads || sched->policy.state_mode != EBB_STATE_PLANNED ||
        !sched->progress.exists || !ebb_predict_rest(&trace, &sched->options, 0, &forecast)) {
        return false;
    }
    EBB_TELL_MEMORY(catch_up, sched);
    uint64_t hooked_ns = 0;
    for (size_t i = 0; i < last->samples.count; i++) {
        hooked_ns += ((const ebb_sample *)last->samples.items)[i].duration_ns;
    }
    return ebb_predict_rest(&trace, &sched->options, ebb_hook_ns(&trace), &forecast) &&
           forecast.step_ns <= hooked_ns;
}

/* A stretch begins in the point at which its check-in came. */
static void note_needs(ebb_rest *rest, const uint64_t *demands, size_t point_count) {
    double share = CACHE_SHARE * (double)(1 + rest->alarms);
    size_t later_bytes = 0;
    size_t end = point_count;
    for (size_t i = rest->count; i-- > 0; end = rest->readings[i].point + 1) {
        ebb_reading *reading = &rest->readings[i];
        size_t peak_bytes = reading->demand_bytes;
        for (size_t point = reading->point; point < end; point++) {
            peak_bytes = ebb_max(peak_bytes, demands[point]);
        }
        reading->need_bytes =
            peak_bytes + (size_t)(share * (double)(peak_bytes - reading->demand_bytes));
        reading->later_need_bytes = later_bytes = ebb_max(later_bytes, reading->need_bytes);
    }
}

bool ebb_prepare_replay(ebb_sched *sched) {
    ebb_trace trace = ebb_tracer_trace(&sched->previous);
    uint64_t *demands = calloc(trace.point_count, sizeof *demands);
    uint64_t state_bytes = 0;
    bool is_ready = demands && ebb_find_demand(&trace, demands, &state_bytes) == EBB_OK;
    if (is_ready) {
        note_needs(&sched->rest, demands, trace.point_count);
    }
    free(demands);
    return is_ready;
}

static size_t drift_bytes(const ebb_sched *sched, const ebb_reading *then) {
    return ebb_excess(demand_bytes(sched), then->demand_bytes);
}

bool ebb_replay_fits(const ebb_sched *sched, const ebb_reading *then) {
    return then->later_need_bytes + drift_bytes(sched, then) <= ebb_planned_limit_bytes(sched);
}

/* What is updated first stays, so the rest has the longest time to come back. */
static void keep_state(ebb_sched *sched, size_t room_bytes) {
    size_t total_bytes = 0;
    EBB_EACH_BLOCK (block, &sched->by_role[EBB_ROLE_OPTIMIZER]) {
        EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
            if (piece->placement != EBB_PLACE_PLANNED) {
                continue;
            }
            total_bytes += piece->size_bytes;
            if (total_bytes > room_bytes) {
                EBB_TELL_MEMORY(aim, sched, piece, (ebb_level)(sched->memory->level + 1));
                ebb_sched_send_away(sched, piece);
            } else if (piece->queue != EBB_QUEUE_IDLE) {
                ebb_call_back(sched, piece);
            }
        }
    }
}

void ebb_replay(ebb_sched *sched, const ebb_reading *then) {
    size_t more_bytes = drift_bytes(sched, then);
    sched->rest.coming_bytes = then->need_bytes + more_bytes;
    EBB_TELL_MEMORY(foresee, sched);
    keep_state(sched,
               ebb_excess(ebb_planned_limit_bytes(sched), then->later_need_bytes + more_bytes));
    (void)ebb_sched_make_room(sched, 0, EBB_REACH_ALL);
    ebb_sched_keep_moving(sched);
}
