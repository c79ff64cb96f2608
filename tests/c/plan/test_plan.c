/* Plans for traces small enough to work out by hand, and for transformers. */
#include "base/numbers.h"
#include "forecast.h"
#include "transformer.h"

#define SECOND_NS 1000000000ULL
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A second for each entry of `unmovable`, then an update of three state pieces of 200 bytes. */
static sketch three_state_blocks(const uint64_t *unmovable, size_t count) {
    sketch step = {0};
    for (size_t i = 0; i < count; i++) {
        sketch_point(&step, i < count / 2 ? EBB_PHASE_FORWARD : EBB_PHASE_BACKWARD, SECOND_NS,
                     unmovable[i]);
    }
    uint32_t update = sketch_point(&step, EBB_PHASE_UPDATE, SECOND_NS, 100);
    for (int i = 0; i < 3; i++) {
        sketch_use(&step, sketch_piece(&step, EBB_ROLE_OPTIMIZER, 200), update, EBB_ACCESS_WRITE);
    }
    return step;
}

static sketch idle_points(uint32_t count) {
    sketch step = {0};
    while (count-- > 0) {
        sketch_point(&step, EBB_PHASE_FORWARD, SECOND_NS, 0);
    }
    return step;
}

/* The points at which the plan has an action of this kind, as digits. */
static void assert_points(const sketch *step, const ebb_plan_options *options, ebb_action_kind kind,
                          const char *wanted) {
    ebb_plan plan;
    char digits[16] = {0};
    assert_ok(ebb_plan_make(&step->trace, options, &plan));
    for (size_t i = 0, count = 0; i < plan.action_count && count < sizeof digits - 1; i++) {
        if (plan.actions[i].kind == kind) {
            digits[count++] = (char)('0' + plan.actions[i].point);
        }
    }
    ebb_plan_free(&plan);
    assert_string_equal(digits, wanted);
}

static void nothing_moves_while_it_fits_and_a_margin_counts(void **state) {
    (void)state;
    sketch step = three_state_blocks((uint64_t[]){300, 400, 400, 100}, 4);
    ebb_plan_options options = memory_and_disk(1000, 1000);
    assert_points(&step, &options, EBB_RELEASE, "");
    options.margin_bytes = 1;
    assert_points(&step, &options, EBB_RELEASE, "0");
    options.margin_bytes = UINT64_MAX;
    assert_points(&step, &options, EBB_RELEASE, "000");
    sketch_free(&step);
}

static void two_blocks_leave_and_return_as_room_allows(void **state) {
    (void)state;
    sketch step = three_state_blocks((uint64_t[]){300, 500, 700, 800, 700, 500, 100}, 7);
    ebb_plan_options options = memory_and_disk(1000, 1000);
    assert_points(&step, &options, EBB_START_EVICTION, "00");
    assert_points(&step, &options, EBB_START_FETCH, "56");
    assert_int_equal(forecast_of(&step.trace, &options).stall_ns, 0);

    /* At 1.5 s a block, the 500 waits for the first to be gone, and the 700 for the second. */
    options = memory_and_disk(1000, 200 / 1.5);
    ebb_forecast forecast = forecast_of(&step.trace, &options);
    assert_int_equal(forecast.phase_stall_ns[EBB_PHASE_FORWARD], SECOND_NS / 2 + SECOND_NS / 2);
    assert_int_equal(forecast.peak_bytes[0], 1000);
    sketch_free(&step);
}

static void the_peak_of_backward_counts(void **state) {
    (void)state;
    sketch step = three_state_blocks((uint64_t[]){300, 900, 100}, 3);
    ebb_plan_options options = memory_and_disk(1000, 1000);
    assert_points(&step, &options, EBB_RELEASE, "000");
    assert_points(&step, &options, EBB_START_FETCH, "222");

    options.strategy = EBB_STRATEGY_BLOCKING;
    assert_points(&step, &options, EBB_START_FETCH, "333");
    assert_int_equal(forecast_of(&step.trace, &options).stall_ns, 6 * SECOND_NS / 5);
    sketch_free(&step);
}

static void an_impossible_budget_names_the_need_and_its_point(void **state) {
    (void)state;
    sketch step = three_state_blocks((uint64_t[]){300, 500, 1100, 100}, 4);
    ebb_plan_options options = memory_and_disk(1000, 1000);
    ebb_plan plan;
    ebb_need need;
    assert_ok(ebb_plan_need(&step.trace, &need));
    assert_int_equal(need.bytes, 1100);
    assert_int_equal(need.point, 2);
    assert_fails(ebb_plan_make(&step.trace, &options, &plan), EBB_OVER_BUDGET,
                 "point 2, in backward, needs 1100 bytes");
    sketch_free(&step);
}

static void state_makes_one_round_trip_over_several_micro_batches(void **state) {
    (void)state;
    sketch step = three_state_blocks((uint64_t[]){100, 900, 100, 900, 100, 900, 100}, 7);
    ebb_plan_options options = memory_and_disk(1000, 1000);
    ebb_forecast forecast = forecast_of(&step.trace, &options);
    assert_int_equal(forecast.written_bytes, 600);
    assert_int_equal(forecast.read_bytes, 600);
    sketch_free(&step);
}

static void faster_tiers_fill_first_and_a_shortage_is_named(void **state) {
    (void)state;
    sketch step = three_state_blocks((uint64_t[]){300, 900, 100}, 3);
    ebb_plan_options options = {
        .tiers = {{.capacity_bytes = 1000}, {450, 1e6, 1e6, 0}, {200, 1e3, 1e3, 0}},
        .tier_count = 3};
    ebb_forecast forecast = forecast_of(&step.trace, &options);
    assert_int_equal(forecast.peak_bytes[1], 400);
    assert_int_equal(forecast.peak_bytes[2], 200);

    ebb_plan plan;
    for (options.tier_count = 2; options.tier_count > 0; options.tier_count--) {
        assert_fails(ebb_plan_make(&step.trace, &options, &plan), EBB_DISK_FULL, "(600 bytes)");
        assert_null(plan.actions);
    }
    sketch_free(&step);
}

static void a_clean_piece_leaves_before_a_dirty_one_and_is_not_written(void **state) {
    (void)state;
    sketch step = idle_points(5);
    step.points[2].unmovable_bytes = 100;
    sketch_use(&step, sketch_piece(&step, EBB_ROLE_PARAMETER, 100), 0, EBB_ACCESS_READ);
    sketch_use(&step, sketch_piece(&step, EBB_ROLE_PARAMETER, 100), 0, EBB_ACCESS_WRITE);
    ebb_plan_options options = memory_and_disk(200, 1000);
    ebb_forecast forecast = forecast_of(&step.trace, &options);
    assert_int_equal(forecast.read_bytes, 100);
    assert_int_equal(forecast.written_bytes, 0);
    sketch_free(&step);
}

static void a_write_starts_when_the_data_is_final_and_serves_every_gap(void **state) {
    (void)state;
    sketch step = idle_points(9);
    uint32_t piece = sketch_piece(&step, EBB_ROLE_PARAMETER, 100);
    sketch_use(&step, piece, 0, EBB_ACCESS_WRITE);
    sketch_use(&step, piece, 2, EBB_ACCESS_READ);
    sketch_use(&step, piece, 5, EBB_ACCESS_READ);
    step.points[3].unmovable_bytes = step.points[7].unmovable_bytes = 50;
    ebb_plan_options options = memory_and_disk(100, 1000);
    assert_points(&step, &options, EBB_START_EVICTION, "1");
    assert_points(&step, &options, EBB_RELEASE, "36");
    assert_points(&step, &options, EBB_START_FETCH, "48");
    sketch_free(&step);
}

static void placements_and_fetch_points_are_obeyed(void **state) {
    (void)state;
    sketch step = idle_points(8);
    uint32_t piece = sketch_piece(&step, EBB_ROLE_ACTIVATION, 100);
    sketch_use(&step, piece, 0, EBB_ACCESS_CREATE);
    sketch_use(&step, piece, 7, EBB_ACCESS_READ);
    step.pieces[piece].placement = EBB_PLACE_OFFLOAD;
    ebb_plan_options options = memory_and_disk(1000, 1000);
    assert_points(&step, &options, EBB_START_FETCH, "6");
    assert_int_equal(forecast_of(&step.trace, &options).read_bytes, 100);
    step.uses[1].fetch_point = 1 + 4;
    assert_points(&step, &options, EBB_START_FETCH, "4");

    ebb_need need;
    step.pieces[piece].placement = EBB_PLACE_KEEP;
    step.points[3].unmovable_bytes = 500;
    assert_ok(ebb_plan_need(&step.trace, &need));
    assert_int_equal(need.bytes, 600);
    sketch_free(&step);
}

static void a_use_after_a_discard_creates_the_piece(void **state) {
    (void)state;
    sketch step = idle_points(4);
    uint32_t piece = sketch_piece(&step, EBB_ROLE_GRADIENT, 100);
    sketch_use(&step, piece, 1, EBB_ACCESS_READ);
    sketch_use(&step, piece, 2, EBB_ACCESS_DISCARD);
    step.points[0].unmovable_bytes = step.points[2].unmovable_bytes = 100;
    ebb_plan_options options = memory_and_disk(100, 1000);
    assert_points(&step, &options, EBB_RELEASE, "");
    sketch_free(&step);
}

#define assert_refused(change, words)                                                  \
    do {                                                                               \
        sketch step = three_state_blocks((uint64_t[]){300, 900}, 2);                   \
        ebb_plan_options options = memory_and_disk(1000, 1000);                        \
        ebb_plan plan;                                                                 \
        change;                                                                        \
        assert_fails(ebb_plan_make(&step.trace, &options, &plan), EBB_INVALID, words); \
        assert_null(plan.start_tiers);                                                 \
        sketch_free(&step);                                                            \
    } while (0)

static void malformed_input_is_refused(void **state) {
    (void)state;
    assert_refused(step.trace.point_count = 0, "no points");
    assert_refused(step.trace.use_count = SIZE_MAX, "has over");
    assert_refused(step.trace.pieces = NULL, "lacks");
    assert_refused(step.points[1].phase = EBB_PHASE_COUNT, "point 1 has an unknown phase");
    assert_refused(step.points[1].compute_ns = UINT64_MAX, "point 1 has an absurd");
    assert_refused(step.points[1].unmovable_bytes = UINT64_MAX, "point 1 has an absurd");
    assert_refused(step.pieces[2].size_bytes = UINT64_MAX - 100, "piece 2 has an absurd");
    assert_refused(step.pieces[0].role = EBB_ROLE_COUNT, "piece 0 has an unknown");
    assert_refused(step.uses[1].piece = 3, "use 1 names piece 3");
    assert_refused(step.uses[1].access = (ebb_access)9, "use 1 has an unknown");
    assert_refused(step.uses[1].last_point = 3, "use 1 spans");
    assert_refused(step.uses[1].last_point = 1, "use 1 spans");
    assert_refused(step.uses[1].first_point = 0, "use 1 is not sorted");
    assert_refused(step.uses[1].fetch_point = 4, "use 1 is fetched outside");
    assert_refused(options.tier_count = 5, "1 to 4 tiers");
    assert_refused(options.strategy = (ebb_strategy)2, "unknown strategy");
    assert_refused(options.tiers[1].read_bytes_per_s = 0, "finite rates");
    assert_refused(options.tiers[1].handling_ns_per_byte = -1, "handling");
}

/* The floors follow from the bytes that the phase with the update has to move, less what memory can
 * hold at its two ends. */
static void transformers_come_close_to_the_floor_that_the_disk_sets(void **state) {
    (void)state;
    static const struct {
        const transformer *model;
        bool overlaps;
        uint64_t memory_mib;
        double gb_per_s;
        uint64_t floor_permille; /* of the computing alone */
    } CASES[] = {{&LLAMA_325M, false, 768, 1.3, 1358}, {&LLAMA_325M, false, 768, 2.5, 1173},
                 {&LLAMA_325M, true, 768, 1.3, 1182},  {&LLAMA_325M, true, 768, 2.5, 1000},
                 {&GPT2_124M, false, 1500, 1.3, 1041}, {&GPT2_124M, false, 1500, 2.5, 1014},
                 {&GPT2_124M, true, 1500, 1.3, 1000}};
    for (size_t i = 0; i < COUNT(CASES); i++) {
        transformer model = *CASES[i].model;
        model.overlaps = CASES[i].overlaps;
        sketch step = sketch_transformer(&model);
        ebb_plan_options options =
            memory_and_disk(CASES[i].memory_mib * EBB_MIB, CASES[i].gb_per_s * 1e9);
        ebb_forecast forecast = forecast_of(&step.trace, &options);
        assert_in_range(1000 * forecast.step_ns / (forecast.step_ns - forecast.stall_ns),
                        CASES[i].floor_permille - 5, CASES[i].floor_permille + 22);
        sketch_free(&step);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_moves_while_it_fits_and_a_margin_counts),
        cmocka_unit_test(two_blocks_leave_and_return_as_room_allows),
        cmocka_unit_test(the_peak_of_backward_counts),
        cmocka_unit_test(an_impossible_budget_names_the_need_and_its_point),
        cmocka_unit_test(state_makes_one_round_trip_over_several_micro_batches),
        cmocka_unit_test(faster_tiers_fill_first_and_a_shortage_is_named),
        cmocka_unit_test(a_clean_piece_leaves_before_a_dirty_one_and_is_not_written),
        cmocka_unit_test(a_write_starts_when_the_data_is_final_and_serves_every_gap),
        cmocka_unit_test(placements_and_fetch_points_are_obeyed),
        cmocka_unit_test(a_use_after_a_discard_creates_the_piece),
        cmocka_unit_test(malformed_input_is_refused),
        cmocka_unit_test(transformers_come_close_to_the_floor_that_the_disk_sets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
