/* The planner drafts a few plans, each with more memory set aside for transfers than the last, and
 * keeps the one that the simulator finds best. */
#include "plan/plan.h"

#include "base/error.h"
#include "plan/draft.h"

/* The drafts, in order: an ebb_tactic, with its bytes as a share of the room for idle pieces. */
static const struct {
    double in_flight_share;
    bool postpones_writes;
} TACTICS[] = {{0, false},       {1.0 / 32, true}, {1.0 / 16, false},
               {1.0 / 8, false}, {1.0 / 4, false}, {1.0 / 2, false}};

/* A plan may write for 50 ms more to save 1 ms. */
#define WEAR_SHARE 0.02
/* A plan that stalls for less than this share of its step ends the search. */
#define NEGLIGIBLE_STALL_SHARE 0.001

static ebb_need find_need(const ebb_timeline *timeline) {
    ebb_need need = {0};
    for (int32_t point = 0; point < timeline->point_count; point++) {
        if ((uint64_t)timeline->pinned_bytes[point] > need.bytes) {
            need = (ebb_need){(uint64_t)timeline->pinned_bytes[point], (uint32_t)point};
        }
    }
    return need;
}

ebb_status ebb_plan_need(const ebb_trace *trace, ebb_need *need) {
    ebb_timeline timeline;
    EBB_TRY(ebb_timeline_build(trace, &timeline));
    *need = find_need(&timeline);
    ebb_pile_free(&timeline.pile);
    return EBB_OK;
}

static ebb_status check_budget(const ebb_timeline *timeline, const ebb_plan_options *options) {
    static const char *const PHASES[EBB_PHASE_COUNT] = {"forward", "backward", "the update"};
    ebb_need need = find_need(timeline);
    if (need.bytes <= options->tiers[0].capacity_bytes) {
        return EBB_OK;
    }
    return ebb_fail(EBB_OVER_BUDGET, "point %u, in %s, needs %llu bytes at once, of %llu",
                    need.point, PHASES[timeline->trace->points[need.point].phase],
                    (unsigned long long)need.bytes,
                    (unsigned long long)options->tiers[0].capacity_bytes);
}

static int64_t peak_excess_bytes(const ebb_draft *draft) {
    int64_t excess_bytes = 0;
    for (int32_t point = 0; point < draft->timeline->point_count; point++) {
        excess_bytes = ebb_greater(excess_bytes, draft->timeline->idle_bytes[point] -
                                                     ebb_draft_room_bytes(draft, point));
    }
    return excess_bytes;
}

static bool must_move(const ebb_draft *draft) {
    for (uint32_t i = 0; i < draft->timeline->stay_count; i++) {
        const ebb_stay *stay = &draft->timeline->stays[i];
        if (stay->placement == EBB_PLACE_OFFLOAD && ebb_gap_length(stay) > 0) {
            return true;
        }
    }
    return peak_excess_bytes(draft) > 0;
}

static const ebb_tier *slowest_needed_tier(const ebb_draft *draft) {
    static const ebb_tier MISSING = {.read_bytes_per_s = 1e9, .write_bytes_per_s = 1e9};
    const ebb_plan_options *options = draft->options;
    int64_t unplaced_bytes = peak_excess_bytes(draft);
    for (size_t tier = 1; tier < options->tier_count; tier++) {
        unplaced_bytes -= ebb_tier_bytes(&options->tiers[tier]);
        if (unplaced_bytes <= 0) {
            return &options->tiers[tier];
        }
    }
    return &MISSING;
}

static double mean_room_bytes(const ebb_draft *draft) {
    double sum_bytes = 0;
    for (int32_t point = 0; point < draft->timeline->point_count; point++) {
        sum_bytes += (double)ebb_draft_room_bytes(draft, point);
    }
    return sum_bytes / draft->timeline->point_count;
}

/* Each draft starts from the flows of the one before. */
static ebb_status redraft(ebb_draft *draft, ebb_plan *plan) {
    ebb_size_buffers(draft, draft->tactic.in_flight_bytes);
    ebb_choose_gaps(draft);
    ebb_trace_flows(draft);
    ebb_size_buffers(draft, INT64_MAX);
    EBB_TRY(ebb_assign_tiers(draft));
    ebb_time_transfers(draft);
    return ebb_write_actions(draft, plan);
}

static double cost_ns(const ebb_draft *draft, const ebb_forecast *forecast) {
    return (double)forecast->step_ns +
           WEAR_SHARE * 1e9 * (double)forecast->written_bytes / draft->link->write_bytes_per_s;
}

typedef struct contest {
    ebb_plan *winner;
    double winning_cost_ns;
    uint64_t first_step_ns; /* which beats the baseline; no saving of writes may undo that */
    bool is_settled;
} contest;

static ebb_status enter_draft(ebb_draft *draft, contest *state) {
    ebb_plan plan = {0};
    ebb_forecast forecast = {0};
    EBB_TRY(redraft(draft, &plan));
    ebb_status status = ebb_simulate_timeline(draft->timeline, draft->options, &plan, &forecast);
    bool is_first = !state->winner->actions;
    state->first_step_ns = is_first ? forecast.step_ns : state->first_step_ns;
    if (is_first || (cost_ns(draft, &forecast) < state->winning_cost_ns &&
                     forecast.step_ns <= state->first_step_ns)) {
        ebb_plan_free(state->winner);
        *state->winner = plan;
        state->winning_cost_ns = cost_ns(draft, &forecast);
    } else {
        ebb_plan_free(&plan);
    }
    state->is_settled =
        (double)forecast.stall_ns <= NEGLIGIBLE_STALL_SHARE * (double)forecast.step_ns;
    return status;
}

static ebb_status search(ebb_draft *draft, ebb_plan *plan) {
    double room_bytes = mean_room_bytes(draft);
    contest state = {.winner = plan};
    for (size_t i = 0; i < sizeof TACTICS / sizeof *TACTICS && !state.is_settled; i++) {
        draft->tactic = (ebb_tactic){(int64_t)(TACTICS[i].in_flight_share * room_bytes),
                                     TACTICS[i].postpones_writes};
        ebb_status status = enter_draft(draft, &state);
        /* Later drafts move more than they must, and may outgrow the lower tiers. */
        if (status != EBB_OK && (status != EBB_DISK_FULL || i == 0)) {
            return status;
        }
    }
    return EBB_OK;
}

static ebb_status plan_draft(ebb_draft *draft, ebb_plan *plan) {
    if (!must_move(draft)) {
        return ebb_write_actions(draft, plan);
    }
    draft->link = slowest_needed_tier(draft);
    ebb_trace_flows(draft);
    return draft->options->strategy == EBB_STRATEGY_BLOCKING ? redraft(draft, plan)
                                                             : search(draft, plan);
}

static ebb_status plan_timeline(const ebb_timeline *timeline, const ebb_plan_options *options,
                                ebb_plan *plan) {
    EBB_TRY(check_budget(timeline, options));
    size_t stays = (size_t)timeline->stay_count + 1;
    size_t points = (size_t)timeline->point_count + 1;
    ebb_pile pile = {0};
    ebb_draft draft = {.timeline = timeline,
                       .options = options,
                       .moves = EBB_PILE_ZEROS(&pile, stays, ebb_move),
                       .flows = EBB_PILE_ZEROS(&pile, points, ebb_flow),
                       .free_bytes = EBB_PILE_ZEROS(&pile, points, int64_t),
                       .ranking = EBB_PILE_ZEROS(&pile, stays, uint32_t),
                       .next_stays = EBB_PILE_ZEROS(&pile, stays, uint32_t),
                       .room = ebb_room_create(&pile, timeline->point_count),
                       .scratch_bytes = EBB_PILE_ZEROS(&pile, 2 * points, int64_t),
                       .scarce_ns = EBB_PILE_ZEROS(&pile, 2 * points, double),
                       .gaps = EBB_PILE_ZEROS(&pile, 2 * stays, ebb_ranked_gap)};
    ebb_status status =
        pile.lacks_memory ? (ebb_status)ebb_out_of_memory("the plan") : plan_draft(&draft, plan);
    ebb_pile_free(&pile);
    return status;
}

ebb_status ebb_plan_make(const ebb_trace *trace, const ebb_plan_options *options, ebb_plan *plan) {
    *plan = (ebb_plan){0};
    EBB_TRY(ebb_check_plan_options(options));
    ebb_timeline timeline;
    EBB_TRY(ebb_timeline_build(trace, &timeline));
    ebb_status status = plan_timeline(&timeline, options, plan);
    if (status != EBB_OK) {
        ebb_plan_free(plan);
    }
    ebb_pile_free(&timeline.pile);
    return status;
}
