/* Traces with their updates elsewhere, and the choice among remedies. */
#include "base/numbers.h"
#include "forecast.h"
#include "plan/remedy.h"
#include "plan/reorder.h"
#include "transformer.h"

static sketch small_llama(bool overlaps) {
    transformer model = LLAMA_325M;
    model.layer_count = 4;
    model.chunk_bytes = 16 * EBB_MIB;
    model.overlaps = overlaps;
    return sketch_transformer(&model);
}

static ebb_forecast reordered(const sketch *step, ebb_update_place place,
                              const ebb_plan_options *options) {
    ebb_reordered changed;
    assert_ok(ebb_reorder_updates(&step->trace, place, &changed));
    ebb_forecast forecast = forecast_of(&changed.trace, options);
    ebb_pile_free(&changed.pile);
    return forecast;
}

static void a_trace_that_is_made_to_overlap_runs_like_one_that_did(void **state) {
    (void)state;
    sketch plain = small_llama(false);
    sketch overlapping = small_llama(true);
    ebb_plan_options options = memory_and_disk(1200 * EBB_MIB, 1.3e9);
    uint64_t wanted_ns = forecast_of(&overlapping.trace, &options).step_ns;
    assert_true(forecast_of(&plain.trace, &options).step_ns > wanted_ns + wanted_ns / 20);
    assert_in_range(reordered(&plain, EBB_BEFORE_FIRST_USE, &options).step_ns,
                    wanted_ns - wanted_ns / 50, wanted_ns + wanted_ns / 50);
    sketch_free(&plain);
    sketch_free(&overlapping);
}

static void gradients_that_are_applied_at_once_take_no_room(void **state) {
    (void)state;
    ebb_plan_options ample = memory_and_disk(UINT64_MAX, 1e9);
    for (int overlaps = 0; overlaps < 2; overlaps++) {
        sketch step = small_llama(overlaps);
        for (size_t i = 0; i < step.trace.piece_count; i++) {
            step.pieces[i].size_bytes *= step.pieces[i].role == EBB_ROLE_GRADIENT;
        }
        for (size_t i = 0; i < step.trace.point_count; i++) {
            step.points[i].unmovable_bytes = 0;
        }
        ebb_forecast before = forecast_of(&step.trace, &ample);
        ebb_forecast after = reordered(&step, EBB_AFTER_GRADIENT, &ample);
        assert_true(before.peak_bytes[0] > 1200 * EBB_MIB);
        assert_true(after.peak_bytes[0] < 70 * EBB_MIB); /* the largest weight's */
        assert_int_equal(after.step_ns, before.step_ns);
        sketch_free(&step);
    }
}

static ebb_prescription prescribed(const sketch *step, ebb_plan_options options,
                                   ebb_remedy_limits limits) {
    ebb_prescription best;
    assert_ok(ebb_find_remedy(&step->trace, &options, &limits, &best));
    return best;
}

static void only_what_is_allowed_is_prescribed(void **state) {
    (void)state;
    sketch step = small_llama(false);
    ebb_plan_options options = memory_and_disk(3500 * EBB_MIB, 1.5e9);
    ebb_prescription best = prescribed(&step, options, (ebb_remedy_limits){0});
    assert_int_equal(best.remedy, EBB_FASTER_DISK);
    ebb_plan_options faster = memory_and_disk(3500 * EBB_MIB, 3e9);
    assert_int_equal(best.step_ns, forecast_of(&step.trace, &options).step_ns);
    assert_int_equal(best.changed_step_ns, forecast_of(&step.trace, &faster).step_ns);

    best = prescribed(&step, options, (ebb_remedy_limits){.spare_bytes = {3000 * EBB_MIB}});
    assert_int_equal(best.remedy, EBB_MORE_MEMORY);
    assert_int_equal(best.added_bytes, 3000 * EBB_MIB);

    /* Memory would do as well, but an option is free. */
    ebb_remedy_limits limits = {.may_overlap = true, .spare_bytes = {UINT64_MAX}};
    assert_int_equal(prescribed(&step, options, limits).remedy, EBB_OVERLAP);
    limits = (ebb_remedy_limits){.may_update_in_backward = true};
    assert_int_equal(prescribed(&step, options, limits).remedy, EBB_UPDATE_IN_BACKWARD);
    step.points[1].phase = EBB_PHASE_BACKWARD; /* a second micro-batch */
    assert_int_equal(prescribed(&step, options, limits).remedy, EBB_FASTER_DISK);
    sketch_free(&step);
}

static void a_smaller_state_is_prescribed_with_the_time_of_a_step_that_has_it(void **state) {
    (void)state;
    sketch step = small_llama(false);
    ebb_plan_options options = memory_and_disk(3500 * EBB_MIB, 1.5e9);
    ebb_prescription best = prescribed(&step, options, (ebb_remedy_limits){.state_saving = 0.75});
    assert_int_equal(best.remedy, EBB_SMALLER_STATE);
    for (size_t i = 0; i < step.trace.piece_count; i++) {
        step.pieces[i].size_bytes /= step.pieces[i].role == EBB_ROLE_OPTIMIZER ? 4 : 1;
    }
    assert_int_equal(best.changed_step_ns, forecast_of(&step.trace, &options).step_ns);
    sketch_free(&step);
}

static void a_device_may_want_ram_and_gains_nothing_from_a_disk_beyond_its_link(void **state) {
    (void)state;
    sketch step = small_llama(false);
    ebb_plan_options options = memory_and_disk(1200 * EBB_MIB, 1e9);
    options.tier_count = 3;
    options.tiers[2] = options.tiers[1];
    options.tiers[1].capacity_bytes = 0;
    assert_int_equal(prescribed(&step, options, (ebb_remedy_limits){0}).remedy, EBB_NO_REMEDY);
    options.tiers[1] = (ebb_tier){3000 * EBB_MIB, 20e9, 20e9, 0};
    options.tiers[2] = (ebb_tier){UINT64_MAX, 0.1e9, 0.1e9, 0};
    ebb_remedy_limits limits = {.spare_bytes = {0, UINT64_MAX}};
    ebb_prescription best = prescribed(&step, options, limits);
    assert_int_equal(best.remedy, EBB_MORE_RAM);
    assert_int_equal(best.added_bytes, 3000 * EBB_MIB);
    sketch_free(&step);
}

static void a_step_that_fits_or_cannot_run_has_no_remedy(void **state) {
    (void)state;
    sketch step = small_llama(false);
    ebb_remedy_limits all = {true, true, {UINT64_MAX, UINT64_MAX}, 0.5};
    assert_int_equal(prescribed(&step, memory_and_disk(UINT64_MAX, 1e6), all).remedy,
                     EBB_NO_REMEDY);
    assert_int_equal(prescribed(&step, memory_and_disk(EBB_MIB, 1e6), all).remedy, EBB_NO_REMEDY);
    sketch_free(&step);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trace_that_is_made_to_overlap_runs_like_one_that_did),
        cmocka_unit_test(gradients_that_are_applied_at_once_take_no_room),
        cmocka_unit_test(only_what_is_allowed_is_prescribed),
        cmocka_unit_test(a_smaller_state_is_prescribed_with_the_time_of_a_step_that_has_it),
        cmocka_unit_test(a_device_may_want_ram_and_gains_nothing_from_a_disk_beyond_its_link),
        cmocka_unit_test(a_step_that_fits_or_cannot_run_has_no_remedy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
