/* The choice between keeping, moving and recomputing. */
#include "plan/rewrite.h"
#include "sketch.h"
#include "testing.h"

enum {
    LAYERS = 8,
    PIECES = 2 * LAYERS,
    POINTS = 4 * LAYERS + 2
};

#define SIZE_BYTES 1000
#define POINT_NS 1000000

/* Each layer saves an input, and then a result that an operator can make from it. */
typedef struct scene {
    sketch step;
    ebb_region items[2 * LAYERS];
    uint32_t saved_at[PIECES];
    ebb_regions regions;
    bool chosen[2 * LAYERS];
} scene;

static int set_up(void **state) {
    static scene self;
    self = (scene){.regions = {self.items, 0, self.saved_at}};
    for (uint32_t point = 0; point < POINTS; point++) {
        sketch_point(&self.step, point < PIECES ? EBB_PHASE_FORWARD : EBB_PHASE_BACKWARD, POINT_NS,
                     0);
    }
    for (uint32_t piece = 0; piece < PIECES; piece++) {
        sketch_piece(&self.step, EBB_ROLE_ACTIVATION, SIZE_BYTES);
        sketch_use(&self.step, piece, piece, EBB_ACCESS_CREATE);
        sketch_use(&self.step, piece, 2 * PIECES - 1 - piece, EBB_ACCESS_READ);
        sketch_use(&self.step, piece, 2 * PIECES - piece, EBB_ACCESS_DISCARD);
        self.saved_at[piece] = piece + 1;
    }
    *state = &self;
    return 0;
}

static int tear_down(void **state) {
    sketch_free(&((scene *)*state)->step);
    return 0;
}

static void offer_operators(scene *self, uint64_t cost_ns) {
    for (uint32_t point = 1; point < PIECES; point += 2) {
        self->items[self->regions.count++] = (ebb_region){.key = point,
                                                          .first_point = point,
                                                          .last_point = point,
                                                          .cost_ns = cost_ns,
                                                          .sources = {point}};
    }
}

static void offer_reruns(scene *self) {
    for (uint32_t point = 0; point < PIECES; point += 2) {
        self->items[self->regions.count++] = (ebb_region){.key = 100 + point,
                                                          .first_point = point,
                                                          .last_point = point + 1,
                                                          .is_rerun = true,
                                                          .kept_bytes = SIZE_BYTES / 10};
    }
}

/* The disk takes so many points to move one piece. */
static size_t count_chosen(scene *self, size_t room_pieces, double disk_points) {
    ebb_plan_options options =
        memory_and_disk(room_pieces * SIZE_BYTES, 1e9 * SIZE_BYTES / POINT_NS / disk_points);
    assert_ok(ebb_choose_regions(&self->step.trace, &options, &self->regions, self->chosen));
    size_t count = 0;
    for (size_t i = 0; i < self->regions.count; i++) {
        count += self->chosen[i];
    }
    return count;
}

static void nothing_is_recomputed_where_all_fits(void **state) {
    offer_operators(*state, 1);
    assert_int_equal(count_chosen(*state, PIECES, 10), 0);
}

static void on_a_slow_disk_as_much_is_recomputed_as_must_go_and_the_earliest(void **state) {
    scene *self = *state;
    offer_operators(self, POINT_NS);
    assert_int_equal(count_chosen(self, PIECES - 3, 10), 3);
    assert_true(self->chosen[0] && self->chosen[1] && self->chosen[2]);
}

static void a_fast_disk_beats_dear_recomputing(void **state) {
    offer_operators(*state, POINT_NS);
    assert_int_equal(count_chosen(*state, PIECES - 3, 0.1), 0);
}

static void where_times_are_equal_fewer_writes_win(void **state) {
    offer_operators(*state, POINT_NS / 100);
    assert_int_equal(count_chosen(*state, PIECES - 3, 0.1), 3);
}

static void layers_are_rerun_only_once_the_operators_do_not_suffice(void **state) {
    scene *self = *state;
    offer_operators(self, POINT_NS / 10);
    offer_reruns(self);
    assert_int_equal(count_chosen(self, PIECES - 4, 10), 4);
    assert_false(self->chosen[LAYERS]);
    assert_in_range(count_chosen(self, 5, 10), LAYERS + 4, 2 * LAYERS - 1);
    assert_true(self->chosen[LAYERS]);
}

static void regions_with_one_key_go_together(void **state) {
    scene *self = *state;
    offer_operators(self, POINT_NS);
    self->items[LAYERS - 1].key = self->items[0].key;
    assert_int_equal(count_chosen(self, PIECES - 1, 10), 2);
    assert_true(self->chosen[0] && self->chosen[LAYERS - 1]);
}

static void recomputing_never_raises_the_least_budget_above_the_budget(void **state) {
    scene *self = *state;
    offer_operators(self, 1);
    assert_int_equal(count_chosen(self, 1, 10), 0);
}

static void a_source_that_is_dropped_itself_is_made_in_time(void **state) {
    scene *self = *state;
    self->items[0] =
        (ebb_region){.key = 1, .first_point = 1, .last_point = 1, .cost_ns = 5, .sources = {1}};
    self->items[1] =
        (ebb_region){.key = 2, .first_point = 2, .last_point = 2, .cost_ns = 7, .sources = {2}};
    self->regions.count = 2;
    ebb_rewriter rewriter;
    assert_ok(ebb_rewriter_open(&rewriter, &self->step.trace, &self->regions));
    ebb_trace trace = ebb_rewrite(&rewriter, (bool[]){true, true});
    ebb_need need;
    assert_ok(ebb_plan_need(&trace, &need));
    assert_int_equal(need.bytes, 3 * SIZE_BYTES);
    assert_int_equal(trace.points[need.point].compute_ns, POINT_NS + 5 + 7);
    ebb_pile_free(&rewriter.pile);
}

static uint64_t step_ns(const ebb_trace *trace, ebb_plan_options options) {
    ebb_plan plan;
    ebb_forecast forecast;
    assert_ok(ebb_plan_make(trace, &options, &plan));
    assert_ok(ebb_simulate(trace, &options, &plan, &forecast));
    ebb_plan_free(&plan);
    return forecast.step_ns;
}

static void copies_out_in_forward_and_back_in_backward_do_not_overlap(void **state) {
    scene *self = *state;
    ebb_plan_options options =
        memory_and_disk(4 * (uint64_t)SIZE_BYTES, 1e9 * SIZE_BYTES / POINT_NS / 10);
    options.has_duplex_link = true;
    assert_true(step_ns(&self->step.trace, options) >= 2 * (uint64_t)(PIECES - 4) * 10 * POINT_NS);
}

static void a_duplex_link_carries_both_ways_at_once(void **state) {
    (void)state;
    sketch update = {0};
    for (uint32_t i = 0; i < 64; i++) {
        sketch_point(&update, EBB_PHASE_UPDATE, 1, 0);
        sketch_use(&update, sketch_piece(&update, EBB_ROLE_OPTIMIZER, SIZE_BYTES), i,
                   EBB_ACCESS_WRITE);
    }
    ebb_plan_options options = memory_and_disk(8 * (uint64_t)SIZE_BYTES, 1e6);
    uint64_t shared_ns = step_ns(&update.trace, options);
    options.has_duplex_link = true;
    assert_true((double)step_ns(&update.trace, options) < 0.65 * (double)shared_ns);
    sketch_free(&update);
}

#define SCENE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        SCENE(nothing_is_recomputed_where_all_fits),
        SCENE(on_a_slow_disk_as_much_is_recomputed_as_must_go_and_the_earliest),
        SCENE(a_fast_disk_beats_dear_recomputing),
        SCENE(where_times_are_equal_fewer_writes_win),
        SCENE(layers_are_rerun_only_once_the_operators_do_not_suffice),
        SCENE(regions_with_one_key_go_together),
        SCENE(recomputing_never_raises_the_least_budget_above_the_budget),
        SCENE(a_source_that_is_dropped_itself_is_made_in_time),
        SCENE(copies_out_in_forward_and_back_in_backward_do_not_overlap),
        cmocka_unit_test(a_duplex_link_carries_both_ways_at_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
