/* Training over three tiers, on a real back end and the stand-in. */
#include <stdlib.h>

#include "training.h"

enum {
    STEPS = 5
};

#define PINNED_BYTES (20 * SEGMENT_BYTES)

static const recipe USUAL = {
    .layers = 8, .width = 9000, .tokens = 7001, .micro_batches = 1, .clips = true};

static void train_until(training *run, size_t steps) {
    while (run->step < steps) {
        training_step(run);
    }
    assert_ok(ebb_error_raise(&run->rig->error));
}

static void finish_like(training *run, const outcome *expected) {
    training_finish(run);
    rig_finish(run->rig);
    assert_true(is_same_outcome(&run->outcome, expected));
}

/* The traffic of one more step. */
static ebb_report step_traffic(training *run) {
    ebb_report before = rig_report(run->rig);
    train_until(run, run->step + 1);
    ebb_report after = rig_report(run->rig);
    after.missed_bytes -= before.missed_bytes;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        after.roles[role].to_host_bytes -= before.roles[role].to_host_bytes;
        after.roles[role].to_device_bytes -= before.roles[role].to_device_bytes;
        after.roles[role].mapped_bytes -= before.roles[role].mapped_bytes;
        after.roles[role].written_bytes -= before.roles[role].written_bytes;
    }
    return after;
}

static size_t bytes_of_state(const training *run, bool masters_too) {
    size_t size_bytes = 0;
    for (size_t i = 0; i < 2 * run->recipe.layers; i++) {
        for (size_t array = 0; array < EBB_ARRAY_MASTER + (size_t)masters_too; array++) {
            const parameter *trained = &run->parameters[i];
            size_bytes += trained->state[array] ? 4 * trained->value->view.count : 0;
        }
    }
    return size_bytes;
}

static void train_on_three_tiers(recipe chosen, rig_options options, const outcome *expected) {
    training run;
    training_start(&run, rig_start(options), chosen);
    train_until(&run, STEPS);
    training_finish(&run);
    ebb_report report = rig_report(run.rig);
    standin_counts counts = counts_now();
    assert_in_range(run.rig->peak_bytes, 1, options.device_bytes);
    assert_in_range(host.peak_mapped_bytes, 1, options.pinned_bytes);
    assert_int_equal(report.peak_bytes, run.rig->peak_bytes);
    assert_int_equal(report.pinned_peak_bytes, counts.peak_pinned_bytes);
    assert_int_equal(TOTAL(report, to_host_bytes), counts.to_host_bytes);
    assert_int_equal(TOTAL(report, to_device_bytes), counts.to_device_bytes);
    assert_int_equal(report.overshoots + counts.pageable_copies, 0);
    assert_int_equal(report.steps, STEPS);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        assert_true(report.roles[role].peak_bytes[EBB_IN_RAM] > 0);
    }
    assert_true(TOTAL(report, peak_bytes[EBB_ON_DISK]) > 0 && TOTAL(report, read_bytes) > 0);
    rig_finish(run.rig);
    assert_true(is_same_outcome(&run.outcome, expected));
}

static void every_mode_gives_the_resident_bits_within_both_budgets(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 6; seed += thinning()) {
        recipe chosen = USUAL;
        chosen.micro_batches = seed == 1 || seed == 4 ? 2 : 1;
        chosen.overlaps = seed % 2;
        chosen.clips = seed != 2 && seed != 3;
        chosen.offloads = seed == 5;
        chosen.threaded = true;
        size_t peak_bytes = 0;
        outcome expected = train_resident(chosen, STEPS, &peak_bytes);
        for (ebb_state_mode mode = 0; mode < EBB_STATE_MODE_COUNT; mode++) {
            standin_schedule schedule = seed < 4 ? STANDIN_RANDOM : (standin_schedule)(seed - 3);
            rig_options options = {.standin = {.schedule = schedule, .seed = 3 * seed + mode},
                                   .device_bytes = peak_bytes * (24 + seed) / 100,
                                   .margin_bytes = seed % 3 ? SIZE_MAX : 0,
                                   .pinned_bytes = PINNED_BYTES,
                                   .mode = mode,
                                   .real_disk = seed == 0};
            train_on_three_tiers(chosen, options, &expected);
        }
    }
}

static rig *start_lazily(size_t device_bytes, size_t pinned_bytes, ebb_state_mode mode) {
    return rig_start((rig_options){.standin = {.schedule = STANDIN_LAZY},
                                   .device_bytes = device_bytes,
                                   .pinned_bytes = pinned_bytes,
                                   .mode = mode});
}

static void the_host_never_waits_when_all_fits(void **state) {
    (void)state;
    recipe chosen = USUAL;
    chosen.clips = false;
    training run;
    training_start(&run, start_lazily(AMPLE_BYTES, 0, EBB_STATE_PLANNED), chosen);
    train_until(&run, STEPS);
    assert_int_equal(standin_calls(named("cuEventSynchronize")) +
                         standin_calls(named("cuStreamSynchronize")) +
                         standin_calls(named("cuStreamWaitEvent")) + host.map_count,
                     0);
    rig_finish(run.rig);
}

static void a_plan_moves_only_the_excess_and_misses_nothing(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(USUAL, MOST_STEPS, &peak_bytes);
    for (size_t percent = 100; percent >= 50; percent -= 25) {
        training run;
        size_t budget_bytes = peak_bytes * percent / 100;
        training_start(&run, start_lazily(budget_bytes, 0, EBB_STATE_PLANNED), USUAL);
        train_until(&run, MOST_STEPS - 1);
        size_t map_count = host.map_count;
        ebb_report step = step_traffic(&run);
        size_t excess_bytes = peak_bytes - budget_bytes;
        assert_in_range(TOTAL(step, to_device_bytes), excess_bytes, 3 * excess_bytes);
        assert_in_range(TOTAL(step, to_host_bytes), excess_bytes / 2, 3 * excess_bytes);
        assert_int_equal(step.missed_bytes + TOTAL(step, written_bytes), 0);
        assert_in_range(host.map_count, map_count, map_count + map_count / 8);
        assert_in_range(run.rig->peak_bytes, 1, budget_bytes);
        finish_like(&run, &expected);
    }
}

typedef struct timing {
    uint64_t compute_ns;
    uint64_t step_ns;
    ebb_plan_options options;
} timing;

static void take_timing(const ebb_step_trace *step, void *context) {
    timing *taken = context;
    *taken = (timing){.options = step->options};
    for (size_t i = 0; i < step->trace.point_count; i++) {
        taken->compute_ns += step->trace.points[i].compute_ns;
        taken->step_ns += step->samples[i].duration_ns;
    }
}

/* The stand-in's time is simulated, so this measures the schedule and not the machine. */
static timing time_last_step(recipe chosen, size_t device_bytes, ebb_report *step) {
    training run;
    timing taken = {0};
    training_start(&run, start_lazily(device_bytes, 0, EBB_STATE_PLANNED), chosen);
    assert_fails(ebb_sched_last_step(run.rig->sched, take_timing, &taken), EBB_INVALID, "yet");
    train_until(&run, STEPS);
    *step = step_traffic(&run);
    assert_ok(ebb_sched_last_step(run.rig->sched, take_timing, &taken));
    rig_finish(run.rig);
    return taken;
}

static void times_are_the_devices_and_copies_hide_behind_computing(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    ebb_report step;
    (void)train_resident(USUAL, 2, &peak_bytes);
    timing plain = time_last_step(USUAL, AMPLE_BYTES, &step);
    timing planned = time_last_step(USUAL, peak_bytes * 3 / 4, &step);
    assert_in_range(planned.compute_ns, plain.compute_ns * 9 / 10, plain.compute_ns * 11 / 10);
    assert_in_range(planned.step_ns, plain.step_ns * 9 / 10, plain.step_ns * 11 / 10);
    assert_int_equal(planned.options.tier_count, 3);
    assert_in_range(step.to_host_bytes_per_s, 5e9, 11e9);
    assert_in_range(step.to_device_bytes_per_s, 5e9, 11e9);
}

static void clean_weights_are_dropped(void **state) {
    (void)state;
    recipe chosen = USUAL;
    chosen.freezes = true;
    chosen.width = 40000;
    chosen.tokens = 500;
    size_t peak_bytes = 0;
    outcome expected = train_resident(chosen, STEPS, &peak_bytes);
    training run;
    training_start(&run, start_lazily(peak_bytes / 3, 0, EBB_STATE_PLANNED), chosen);
    train_until(&run, STEPS - 1);
    ebb_role_counts weights = step_traffic(&run).roles[EBB_ROLE_PARAMETER];
    /* Only those that were within the user's reach, twice a step, are copied again. */
    assert_true(weights.to_device_bytes > peak_bytes);
    assert_in_range(weights.to_host_bytes, 0, 2 * (peak_bytes / 3));
    finish_like(&run, &expected);
}

static void state_stays_off_the_device_in_the_other_two_modes(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(USUAL, STEPS, &peak_bytes);
    for (ebb_state_mode mode = EBB_STATE_VIRTUAL; mode <= EBB_STATE_HOST; mode++) {
        training run;
        training_start(&run, start_lazily(AMPLE_BYTES, 0, mode), USUAL);
        train_until(&run, STEPS - 1);
        ebb_report step = step_traffic(&run);
        const ebb_role_counts *moved = &step.roles[EBB_ROLE_OPTIMIZER];
        size_t away_bytes = bytes_of_state(&run, mode == EBB_STATE_HOST);
        assert_int_equal(moved->to_host_bytes + moved->to_device_bytes, 0);
        assert_int_equal(moved->bytes[EBB_IN_RAM], away_bytes);
        assert_int_equal(moved->peak_bytes[EBB_ON_DEVICE], bytes_of_state(&run, true) - away_bytes);
        assert_int_equal(moved->mapped_bytes, mode == EBB_STATE_VIRTUAL ? away_bytes : 0);
        size_t weight_bytes =
            mode == EBB_STATE_HOST ? step.roles[EBB_ROLE_PARAMETER].bytes[EBB_ON_DEVICE] : 0;
        assert_int_equal(step.roles[EBB_ROLE_GRADIENT].to_host_bytes, weight_bytes);
        assert_int_equal(step.roles[EBB_ROLE_PARAMETER].to_device_bytes, weight_bytes);
        /* With room for all of it, either way is slower than leaving it on the device. */
        assert_int_equal(step.state_mode, mode);
        assert_int_equal(step.favoured_mode, EBB_STATE_PLANNED);
        finish_like(&run, &expected);
    }
}

static void state_leaves_by_hand_once_a_step(void **state) {
    (void)state;
    recipe chosen = USUAL;
    chosen.micro_batches = 2;
    size_t peak_bytes = 0;
    outcome expected = train_resident(chosen, STEPS, &peak_bytes);
    for (ebb_state_mode mode = EBB_STATE_PLANNED; mode <= EBB_STATE_VIRTUAL; mode++) {
        rig *device =
            rig_start((rig_options){.standin = {.schedule = STANDIN_EAGER}, .mode = mode});
        size_t offload_bytes = device->policy.optimizer_offload_bytes = 200000;
        (void)SCHEDULE(device, set_policy, device->policy);
        training run;
        training_start(&run, device, chosen);
        train_until(&run, STEPS - 1);
        ebb_role_counts moved = step_traffic(&run).roles[EBB_ROLE_OPTIMIZER];
        uint64_t away_bytes =
            mode == EBB_STATE_VIRTUAL ? moved.mapped_bytes : moved.to_device_bytes;
        assert_in_range(away_bytes, offload_bytes, offload_bytes + SEGMENT_BYTES);
        assert_int_equal(moved.bytes[EBB_ON_DEVICE], bytes_of_state(&run, true) - away_bytes);
        finish_like(&run, &expected);
    }
}

static void the_mode_may_change_between_steps(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(USUAL, 7, &peak_bytes);
    training run;
    training_start(&run, start_lazily(peak_bytes / 2, PINNED_BYTES, EBB_STATE_PLANNED), USUAL);
    for (const char *modes = "0120210"; *modes; modes++) {
        run.rig->policy.state_mode = (ebb_state_mode)(*modes - '0');
        (void)SCHEDULE(run.rig, set_policy, run.rig->policy);
        train_until(&run, run.step + 1);
    }
    assert_in_range(run.rig->peak_bytes, 1, peak_bytes / 2);
    finish_like(&run, &expected);
}

static void activations_follow_the_prefetch_distance(void **state) {
    (void)state;
    recipe chosen = USUAL;
    chosen.offloads = true;
    size_t peak_bytes = 0;
    outcome expected = train_resident(chosen, STEPS, &peak_bytes);
    size_t layer_bytes = 4 * (chosen.tokens + chosen.tokens * 3 / 2);
    for (size_t distance = 0; distance <= 4; distance += 2) {
        rig *device = rig_start((rig_options){.standin = {.schedule = STANDIN_EAGER}});
        device->policy.prefetch_layers = distance;
        (void)SCHEDULE(device, set_policy, device->policy);
        training run;
        training_start(&run, device, chosen);
        train_until(&run, STEPS - 1);
        ebb_role_counts moved = step_traffic(&run).roles[EBB_ROLE_ACTIVATION];
        assert_in_range(moved.to_device_bytes, (chosen.layers - 1) * layer_bytes,
                        chosen.layers * layer_bytes);
        assert_in_range(moved.peak_bytes[EBB_ON_DEVICE], (distance + 1) * layer_bytes,
                        (distance + 2) * layer_bytes);
        finish_like(&run, &expected);
    }
}

static outcome train_unevenly(rig *device) {
    static const size_t TOKENS[] = {7001, 7001, 7001, 9000, 3000, 8000, 8000};
    training run;
    training_start(&run, device, USUAL);
    for (size_t step = 0; step < sizeof TOKENS / sizeof *TOKENS; step++) {
        run.recipe.tokens = TOKENS[step];
        run.recipe.micro_batches = step == 5 ? 2 : 1;
        run.recipe.layers = step == 2 ? 5 : USUAL.layers;
        if (step % 3 == 0) {
            training_evaluate(&run);
        }
        train_until(&run, step + 1);
    }
    training_finish(&run);
    return run.outcome;
}

static void steps_that_depart_from_the_plan_keep_the_budgets(void **state) {
    (void)state;
    rig *device = start_lazily(AMPLE_BYTES, 0, EBB_STATE_PLANNED);
    outcome expected = train_unevenly(device);
    size_t budget_bytes = device->peak_bytes / 3;
    rig_finish(device);
    device = rig_start((rig_options){
        .device_bytes = budget_bytes, .margin_bytes = SIZE_MAX, .pinned_bytes = PINNED_BYTES});
    outcome found = train_unevenly(device);
    assert_in_range(device->peak_bytes, 1, budget_bytes);
    assert_in_range(host.peak_mapped_bytes, 1, PINNED_BYTES);
    rig_finish(device);
    assert_true(is_same_outcome(&found, &expected));
}

static void an_impossible_budget_names_one_that_works(void **state) {
    (void)state;
    recipe chosen = {.layers = 3, .width = 9000, .tokens = 90000, .micro_batches = 1};
    rig_options options = {
        .standin = {.schedule = STANDIN_LAZY}, .device_bytes = EBB_MIB, .margin_bytes = SIZE_MAX};
    training run;
    training_start(&run, rig_start(options), chosen);
    training_step(&run);
    assert_true(rig_report(run.rig).overshoots > 0);
    size_t needed_bytes = rig_report(run.rig).needed_bytes;
    assert_fails(ebb_error_raise(&run.rig->error), EBB_OVER_BUDGET, "device_memory=\"");
    options.device_bytes = strtoul(strchr(ebb_last_error(), '"') + 1, NULL, 10) * EBB_MIB;
    assert_int_equal(options.device_bytes, needed_bytes);
    rig_finish(run.rig);
    training_start(&run, rig_start(options), chosen);
    train_until(&run, 3);
    assert_in_range(run.rig->peak_bytes, 1, options.device_bytes);
    rig_finish(run.rig);
}

static void refused_pinning_falls_back_and_says_so(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(USUAL, 3, &peak_bytes);
    for (unsigned n = 0; n < 2 * EBB_STATE_MODE_COUNT; n++) {
        standin_options standin = {.seed = n, .pin_limit_bytes = n % 2 ? PINNED_BYTES / 2 : 1};
        training run;
        training_start(&run,
                       rig_start((rig_options){.standin = standin,
                                               .device_bytes = peak_bytes / 3,
                                               .pinned_bytes = PINNED_BYTES,
                                               .mode = n / 2}),
                       USUAL);
        train_until(&run, 3);
        assert_in_range(rig_report(run.rig).pageable_peak_bytes, PINNED_BYTES / 4, PINNED_BYTES);
        assert_in_range(run.rig->peak_bytes, 1, peak_bytes / 3);
        assert_in_range(host.peak_mapped_bytes, 1, PINNED_BYTES);
        finish_like(&run, &expected);
    }
}

static void training_goes_on_after_close(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(USUAL, 4, &peak_bytes);
    for (ebb_state_mode mode = 0; mode < EBB_STATE_MODE_COUNT; mode++) {
        training run;
        training_start(&run, start_lazily(peak_bytes / 4, PINNED_BYTES, mode), USUAL);
        train_until(&run, 2);
        (void)DO(run.rig, close, run.rig->stream);
        for (size_t i = 0; i < 2 * USUAL.layers; i++) {
            assert_true(run.parameters[i].value->view.address);
        }
        train_until(&run, 3);
        assert_int_equal(step_traffic(&run).roles[EBB_ROLE_ACTIVATION].to_host_bytes, 0);
        finish_like(&run, &expected);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_mode_gives_the_resident_bits_within_both_budgets),
        cmocka_unit_test(the_host_never_waits_when_all_fits),
        cmocka_unit_test(a_plan_moves_only_the_excess_and_misses_nothing),
        cmocka_unit_test(times_are_the_devices_and_copies_hide_behind_computing),
        cmocka_unit_test(clean_weights_are_dropped),
        cmocka_unit_test(state_stays_off_the_device_in_the_other_two_modes),
        cmocka_unit_test(state_leaves_by_hand_once_a_step),
        cmocka_unit_test(the_mode_may_change_between_steps),
        cmocka_unit_test(activations_follow_the_prefetch_distance),
        cmocka_unit_test(steps_that_depart_from_the_plan_keep_the_budgets),
        cmocka_unit_test(an_impossible_budget_names_one_that_works),
        cmocka_unit_test(refused_pinning_falls_back_and_says_so),
        cmocka_unit_test(training_goes_on_after_close),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
