/* What a step would take with no hooks. */
#include "plan/resting.h"
#include "sketch.h"
#include "testing.h"

enum {
    LAYERS = 8,
    POINTS = 3 * LAYERS + 1,
    SIZE_BYTES = 1000,
    POINT_NS = 1000000,
    HOOK_NS = POINT_NS / 2
};

/* Each layer has one activation, and one piece of state. */
static int set_up(void **state) {
    static sketch step;
    step = (sketch){0};
    for (uint32_t point = 0; point < POINTS; point++) {
        ebb_phase later = point <= 2 * LAYERS ? EBB_PHASE_BACKWARD : EBB_PHASE_UPDATE;
        sketch_point(&step, point < LAYERS ? EBB_PHASE_FORWARD : later, POINT_NS, 0);
    }
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        uint32_t activation = sketch_piece(&step, EBB_ROLE_ACTIVATION, SIZE_BYTES);
        sketch_use(&step, activation, layer, EBB_ACCESS_CREATE);
        sketch_use(&step, activation, 2 * LAYERS - 1 - layer, EBB_ACCESS_READ);
        sketch_use(&step, activation, 2 * LAYERS - layer, EBB_ACCESS_DISCARD);
        sketch_use(&step, sketch_piece(&step, EBB_ROLE_OPTIMIZER, SIZE_BYTES),
                   2 * LAYERS + 1 + layer, EBB_ACCESS_WRITE);
    }
    *state = &step;
    return 0;
}

static int tear_down(void **state) {
    sketch_free(*state);
    return 0;
}

/* The link takes so many points, without their hooks, to move one piece. */
static bool predict(const sketch *step, uint64_t room_pieces, double link_points,
                    ebb_forecast *forecast) {
    ebb_plan_options options = memory_and_disk(
        room_pieces * SIZE_BYTES, 1e9 * SIZE_BYTES / (POINT_NS - HOOK_NS) / link_points);
    return ebb_predict_rest(&step->trace, &options, HOOK_NS, forecast);
}

static void demand_leaves_out_the_state_unless_that_must_stay(void **state) {
    sketch *step = *state;
    step->pieces[1].placement = EBB_PLACE_KEEP;
    uint64_t demand_bytes[POINTS];
    uint64_t state_bytes = 0;
    assert_ok(ebb_find_demand(&step->trace, demand_bytes, &state_bytes));
    assert_int_equal(state_bytes, (LAYERS - 1) * SIZE_BYTES);
    assert_int_equal(demand_bytes[LAYERS], (LAYERS + 1) * SIZE_BYTES);
    assert_int_equal(demand_bytes[POINTS - 1], SIZE_BYTES);
}

static void only_what_is_over_moves_and_a_fast_link_hides_it(void **state) {
    ebb_forecast forecast;
    assert_true(predict(*state, 2 * LAYERS - 3, 1, &forecast));
    assert_int_equal(forecast.written_bytes, 3 * SIZE_BYTES);
    assert_int_equal(forecast.step_ns, POINTS * (POINT_NS - HOOK_NS));
}

static void a_slow_link_stalls_the_peak_and_then_the_update(void **state) {
    ebb_forecast forecast;
    assert_true(predict(*state, 2 * LAYERS - 3, 10, &forecast));
    uint64_t late_points = (3 * 10 - (LAYERS - 1)) + (3 * 10 - LAYERS);
    assert_in_range(forecast.stall_ns, late_points * HOOK_NS - 1, late_points * HOOK_NS + 1);
}

static void no_step_rests_whose_passes_or_whose_update_would_not_fit(void **state) {
    sketch *step = *state;
    ebb_forecast forecast;
    assert_true(predict(step, LAYERS, 1, &forecast));
    step->pieces[0].size_bytes++;
    assert_false(predict(step, LAYERS, 1, &forecast));
    step->pieces[0].size_bytes--;
    step->pieces[1].size_bytes++;
    assert_false(predict(step, LAYERS, 1, &forecast));
}

#define STEP(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        STEP(demand_leaves_out_the_state_unless_that_must_stay),
        STEP(only_what_is_over_moves_and_a_fast_link_hides_it),
        STEP(a_slow_link_stalls_the_peak_and_then_the_update),
        STEP(no_step_rests_whose_passes_or_whose_update_would_not_fit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
