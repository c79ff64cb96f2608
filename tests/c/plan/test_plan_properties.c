/* Plans for random traces, checked by the simulator and by a plain replay that shares no code with
 * the planner. */
#include "forecast.h"

enum {
    ROUNDS = 4000,
    MOST_POINTS = 24,
    MOST_PIECES = 20
};

static void add_random_uses(sketch *step, uint32_t piece, uint64_t *seed) {
    uint32_t points = (uint32_t)step->trace.point_count;
    uint32_t origin = random_below(seed, points);
    bool is_transient = random_below(seed, 2);
    bool exists = !is_transient;
    for (uint32_t i = 0; i < points; i += 1 + random_below(seed, points)) {
        uint32_t point = (origin + i) % points;
        ebb_access access = random_below(seed, 3) ? EBB_ACCESS_READ : EBB_ACCESS_WRITE;
        if (!exists) {
            access = EBB_ACCESS_CREATE;
        } else if (is_transient && random_below(seed, 3) == 0) {
            access = EBB_ACCESS_DISCARD;
        } else if (random_below(seed, 6) == 0) {
            continue;
        }
        exists = access != EBB_ACCESS_DISCARD;
        ebb_use *use = sketch_use(step, piece, point, access);
        if (exists && random_below(seed, 4) == 0) {
            use->last_point += random_below(seed, points - point) / 2;
        }
        if (random_below(seed, 10) == 0) {
            use->fetch_point = 1 + random_below(seed, points);
        }
    }
}

static sketch random_step(uint64_t *seed, bool with_placements) {
    sketch step = {0};
    for (uint32_t left = 1 + random_below(seed, MOST_POINTS); left > 0; left--) {
        sketch_point(&step, EBB_PHASE_FORWARD, random_below(seed, 4) * random_below(seed, 100000),
                     random_below(seed, 400));
    }
    for (uint32_t left = random_below(seed, MOST_PIECES + 1); left > 0; left--) {
        uint32_t piece = sketch_piece(&step, EBB_ROLE_PARAMETER, random_below(seed, 200));
        if (with_placements && random_below(seed, 4) == 0) {
            step.pieces[piece].placement = (ebb_placement)random_below(seed, 3);
        }
        add_random_uses(&step, piece, seed);
    }
    return step;
}

static ebb_plan_options random_options(const ebb_trace *trace, uint64_t *seed) {
    ebb_need need;
    assert_ok(ebb_plan_need(trace, &need));
    uint64_t spare_bytes = random_below(seed, 3) * random_below(seed, 400);
    return memory_and_disk(need.bytes + spare_bytes, 1e5 * (1 + random_below(seed, 100)));
}

static bool is_used_at(const ebb_trace *trace, uint32_t piece, uint32_t point) {
    for (const ebb_use *use = trace->uses; use != trace->uses + trace->use_count; use++) {
        if (use->piece == piece && use->access != EBB_ACCESS_DISCARD && use->first_point <= point &&
            point <= use->last_point) {
            return true;
        }
    }
    return false;
}

/* Whether an idle piece's next event, around the cycle, still wants its data to exist now. */
static bool exists_at(const ebb_trace *trace, uint32_t piece, uint32_t point) {
    const ebb_use *latest = NULL;
    const ebb_use *next = NULL;
    for (int lap = 0; lap < 2; lap++) {
        for (size_t i = 0; i < trace->use_count; i++) {
            const ebb_use *use = &trace->uses[i];
            if (use->piece == piece && (use->first_point > point) == (lap == 0)) {
                next = next ? next : use;
                latest = use;
            }
        }
    }
    return !next || (latest->access != EBB_ACCESS_DISCARD && next->access != EBB_ACCESS_CREATE);
}

/* Takes every action at its word: a piece holds memory from its fetch to its release. */
static void replay_plainly(const ebb_trace *trace, const ebb_plan_options *options,
                           const ebb_plan *plan) {
    bool is_away[MOST_PIECES] = {0};
    for (size_t piece = 0; piece < trace->piece_count; piece++) {
        uint8_t tier = plan->start_tiers[piece];
        is_away[piece] = tier != 0 && tier != EBB_NOWHERE;
    }
    size_t next = 0;
    for (uint32_t point = 0; point < trace->point_count; point++) {
        for (; next < plan->action_count && plan->actions[next].point == point; next++) {
            const ebb_action *action = &plan->actions[next];
            assert_int_not_equal(trace->pieces[action->piece].placement, EBB_PLACE_KEEP);
            if (action->kind == EBB_RELEASE || action->kind == EBB_START_FETCH) {
                is_away[action->piece] = action->kind == EBB_RELEASE;
            }
        }
        for (size_t i = 0; i < trace->use_count; i++) {
            if (trace->uses[i].first_point == point && trace->uses[i].access == EBB_ACCESS_CREATE) {
                is_away[trace->uses[i].piece] = false;
            }
        }
        uint64_t bytes = trace->points[point].unmovable_bytes;
        for (uint32_t piece = 0; piece < trace->piece_count; piece++) {
            bool is_used = is_used_at(trace, piece, point);
            assert_false(is_used && is_away[piece]);
            if (is_used || (!is_away[piece] && exists_at(trace, piece, point))) {
                bytes += trace->pieces[piece].size_bytes;
            }
        }
        assert_in_range(bytes, 0, options->tiers[0].capacity_bytes);
    }
    assert_int_equal(next, plan->action_count);
}

static void any_budget_from_the_need_up_is_kept(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < ROUNDS; round++) {
        sketch step = random_step(&seed, true);
        ebb_plan_options options = random_options(&step.trace, &seed);
        options.strategy = round % 4 ? EBB_STRATEGY_PLANNED : EBB_STRATEGY_BLOCKING;
        options.margin_bytes = round % 3 ? 0 : random_below(&seed, 300);
        for (; random_below(&seed, 2) && options.tier_count < EBB_MAX_TIERS; options.tier_count++) {
            options.tiers[options.tier_count] = options.tiers[options.tier_count - 1];
            options.tiers[options.tier_count - 1] =
                (ebb_tier){random_below(&seed, 500), 2e7, 1e7, 3};
        }
        ebb_plan plan;
        ebb_forecast forecast;
        assert_ok(ebb_plan_make(&step.trace, &options, &plan));
        assert_ok(ebb_simulate(&step.trace, &options, &plan, &forecast));
        for (size_t tier = 0; tier < options.tier_count; tier++) {
            assert_in_range(forecast.peak_bytes[tier], 0, options.tiers[tier].capacity_bytes);
        }
        replay_plainly(&step.trace, &options, &plan);
        ebb_plan_free(&plan);
        sketch_free(&step);
    }
}

static void one_byte_below_the_need_is_refused(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int round = 0; round < ROUNDS; round++) {
        sketch step = random_step(&seed, false);
        step.points[0].unmovable_bytes++;
        ebb_need need;
        assert_ok(ebb_plan_need(&step.trace, &need));
        uint64_t bytes = step.points[need.point].unmovable_bytes;
        for (uint32_t piece = 0; piece < step.trace.piece_count; piece++) {
            bytes += is_used_at(&step.trace, piece, need.point) ? step.pieces[piece].size_bytes : 0;
        }
        assert_int_equal(need.bytes, bytes);

        ebb_plan_options options = memory_and_disk(need.bytes - 1, 1e6);
        ebb_plan plan;
        assert_fails(ebb_plan_make(&step.trace, &options, &plan), EBB_OVER_BUDGET, "needs");
        assert_null(plan.start_tiers);
        sketch_free(&step);
    }
}

static void nothing_moves_when_everything_just_fits(void **state) {
    (void)state;
    uint64_t seed = 3;
    for (int round = 0; round < ROUNDS; round++) {
        sketch step = random_step(&seed, false);
        ebb_plan_options options = memory_and_disk(UINT64_MAX, 1e6);
        options.tiers[0].capacity_bytes = forecast_of(&step.trace, &options).peak_bytes[0];
        ebb_plan plan;
        assert_ok(ebb_plan_make(&step.trace, &options, &plan));
        assert_int_equal(plan.action_count, 0);
        replay_plainly(&step.trace, &options, &plan);
        ebb_plan_free(&plan);
        sketch_free(&step);
    }
}

static void the_plan_is_never_slower_than_the_baseline(void **state) {
    (void)state;
    uint64_t seed = 4;
    for (int round = 0; round < ROUNDS; round++) {
        sketch step = random_step(&seed, true);
        ebb_plan_options options = random_options(&step.trace, &seed);
        options.tiers[1].handling_ns_per_byte = round % 2 * 50;
        uint64_t planned_ns = forecast_of(&step.trace, &options).step_ns;
        options.strategy = EBB_STRATEGY_BLOCKING;
        assert_in_range(planned_ns, 0, forecast_of(&step.trace, &options).step_ns + 1);
        sketch_free(&step);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_budget_from_the_need_up_is_kept),
        cmocka_unit_test(one_byte_below_the_need_is_refused),
        cmocka_unit_test(nothing_moves_when_everything_just_fits),
        cmocka_unit_test(the_plan_is_never_slower_than_the_baseline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
