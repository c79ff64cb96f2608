/* The simulator, on plans written by hand. */
#include "sketch.h"
#include "testing.h"

#define MILLISECOND_NS 1000000ULL

enum {
    CHANGED, /* written at point 0 */
    FROZEN,  /* read at point 3 */
    ACTION_COUNT = 5
};

typedef struct scene {
    sketch step;
    ebb_plan_options options;
    ebb_action actions[ACTION_COUNT];
    uint8_t start_tiers[2];
    size_t action_count;
    ebb_forecast forecast;
} scene;

/* Five points of 10 ms, and two pieces that each take 100 ms to move. */
static int set_up(void **state) {
    static scene self;
    self = (scene){.options = memory_and_disk(200, 1000),
                   .actions = {{0, FROZEN, EBB_RELEASE, 1},

                               {2, CHANGED, EBB_START_EVICTION, 1},
                               {2, CHANGED, EBB_RELEASE, 1},
                               {2, FROZEN, EBB_START_FETCH, 1},
                               {4, CHANGED, EBB_START_FETCH, 1}},
                   .action_count = ACTION_COUNT};
    for (int i = 0; i < 5; i++) {
        sketch_point(&self.step, EBB_PHASE_FORWARD, 10 * MILLISECOND_NS, 0);
    }
    sketch_use(&self.step, sketch_piece(&self.step, EBB_ROLE_PARAMETER, 100), 0, EBB_ACCESS_WRITE);
    sketch_use(&self.step, sketch_piece(&self.step, EBB_ROLE_PARAMETER, 100), 3, EBB_ACCESS_READ);
    self.step.points[1].unmovable_bytes = 100;
    *state = &self;
    return 0;
}

static int tear_down(void **state) {
    sketch_free(&((scene *)*state)->step);
    return 0;
}

static ebb_status simulate(scene *self) {
    ebb_plan plan = {self->actions, self->action_count, self->start_tiers};
    return ebb_simulate(&self->step.trace, &self->options, &plan, &self->forecast);
}

static void a_read_and_a_write_share_the_link(void **state) {
    scene *self = *state;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.stall_ns, (200 - 10) * MILLISECOND_NS);
    assert_int_equal(self->forecast.step_ns, (200 - 10 + 50) * MILLISECOND_NS);

    /* The write now ends after 20 ms, by which the read has done 10 ms of its 100. */
    self->options.tiers[1].write_bytes_per_s *= 10;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.stall_ns, (110 - 10) * MILLISECOND_NS);
}

static void a_piece_whose_memory_nobody_wanted_is_not_read_again(void **state) {
    scene *self = *state;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.read_bytes, 100);
    assert_int_equal(self->forecast.written_bytes, 100);
    self->step.points[3].unmovable_bytes = 100;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.read_bytes, 200);
}

static void a_fetch_with_no_room_waits_for_the_write(void **state) {
    scene *self = *state;
    self->step.points[2].unmovable_bytes = 100;
    self->step.points[3].unmovable_bytes = 100;
    assert_ok(simulate(self));
    /* The write, the read of the one, and the read of the other, each behind one point. */
    assert_int_equal(self->forecast.stall_ns, (90 + 100 + 90) * MILLISECOND_NS);
    assert_int_equal(self->forecast.peak_bytes[0], 200);
}

static void writes_end_before_the_user_runs_unless_they_are_of_activations(void **state) {
    scene *self = *state;
    self->actions[3].point = 3;
    self->step.points[1].unmovable_bytes = 0;
    self->step.points[3].phase = EBB_PHASE_BACKWARD;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.phase_stall_ns[EBB_PHASE_FORWARD], 90 * MILLISECOND_NS);

    /* Now only its next change waits for the write, three points later. */
    self->step.pieces[CHANGED].role = EBB_ROLE_ACTIVATION;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.stall_ns, 70 * MILLISECOND_NS);
}

static void handling_takes_time_but_is_no_stall(void **state) {
    scene *self = *state;
    self->options.tiers[1].handling_ns_per_byte = 1000;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.step_ns - self->forecast.stall_ns,
                     50 * MILLISECOND_NS + 200 * 1000ULL);
}

static void a_plan_over_budget_shows_in_the_peak(void **state) {
    scene *self = *state;
    self->action_count = 0;
    assert_ok(simulate(self));
    assert_int_equal(self->forecast.peak_bytes[0], 300);
}

static void assert_wrong(scene *self, size_t index, ebb_action action, const char *words) {
    ebb_action right = self->actions[index];
    self->actions[index] = action;
    assert_fails(simulate(self), EBB_INVALID, words);
    self->actions[index] = right;
}

static void wrong_plans_are_refused(void **state) {
    scene *self = *state;
    assert_wrong(self, 1, (ebb_action){2, CHANGED, EBB_RELEASE, 1}, "dropped unwritten");
    assert_wrong(self, 2, (ebb_action){2, FROZEN, EBB_RELEASE, 1}, "released while it is absent");
    assert_wrong(self, 3, (ebb_action){4, FROZEN, EBB_START_FETCH, 1}, "needed but absent");
    assert_wrong(self, 1, (ebb_action){0, CHANGED, EBB_START_FETCH, 1}, "from where it is not");
    assert_wrong(self, 1, (ebb_action){0, FROZEN, EBB_START_EVICTION, 1}, "written out while");
    assert_wrong(self, 4, (ebb_action){4, FROZEN, EBB_START_EVICTION, 1}, "does not end the step");
    assert_wrong(self, 4, (ebb_action){1, CHANGED, EBB_START_FETCH, 1}, "out of order");
    assert_wrong(self, 0, (ebb_action){0, 2, EBB_RELEASE, 1}, "names no piece");
    assert_wrong(self, 0, (ebb_action){0, FROZEN, EBB_RELEASE, 2}, "or lower tier");
    self->start_tiers[FROZEN] = 2;
    assert_fails(simulate(self), EBB_INVALID, "tier that does not exist");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_read_and_a_write_share_the_link, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_piece_whose_memory_nobody_wanted_is_not_read_again,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_fetch_with_no_room_waits_for_the_write, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(
            writes_end_before_the_user_runs_unless_they_are_of_activations, set_up, tear_down),
        cmocka_unit_test_setup_teardown(handling_takes_time_but_is_no_stall, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_plan_over_budget_shows_in_the_peak, set_up, tear_down),
        cmocka_unit_test_setup_teardown(wrong_plans_are_refused, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
