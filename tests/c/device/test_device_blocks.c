/* Blocks one at a time: access to their bytes, changes, notices and wrong arguments. */
#include <pthread.h>

#include "os/buffer.h"
#include "rig.h"

enum {
    COUNT = 10001,
    BYTES = COUNT * sizeof(float)
};

#define PINNED_BYTES (8 * SEGMENT_BYTES)

static rig *start(void) {
    return rig_start((rig_options){.standin = {.schedule = STANDIN_LAZY},
                                   .device_bytes = EBB_MIB,
                                   .pinned_bytes = PINNED_BYTES});
}

static tensor *adopted(rig *self, ebb_role role, uint64_t seed) {
    tensor *made = rig_tensor(self, COUNT, EBB_F32, seed);
    assert_true(rig_adopt(self, made, role, seed));
    return made;
}

static void evict_all(rig *self) {
    assert_ok(ebb_device_make_room(self->memory, self->stream, SIZE_MAX));
}

static void fetch(rig *self, tensor *subject) {
    ebb_hold *hold = NULL;
    assert_ok(hold_blocks(self->sched, self->stream, 1, &subject->block, 1, false, &hold));
    ebb_sched_notify(self->sched, EBB_END_HOLD, hold);
}

static uint32_t checksum_on_device(rig *self, tensor *subject) {
    assert_true(subject->view.address);
    launch_checksum(self->stream, subject->view, &subject->checksum);
    assert_true(rig_synchronize(self));
    return subject->checksum;
}

static void any_range_can_be_read_and_written_wherever_it_is(void **state) {
    (void)state;
    enum {
        SIZE = 20 * SEGMENT_BYTES + 12
    };
    static unsigned char models[2][SIZE];
    static unsigned char part[SIZE];
    rig *self = start();
    tensor unborn = {.view = {0, SIZE / 4, EBB_F32}, .kept = true};
    ebb_block *blocks[2];
    assert_true(rig_adopt(self, &unborn, EBB_ROLE_PARAMETER, 1));
    assert_ok(ebb_device_make_state(self->memory, SIZE, true, &blocks[1]));
    blocks[0] = unborn.block;
    uint64_t seed = 1;
    for (int round = 0; round < 300; round++) {
        size_t which = random_below(&seed, 2);
        size_t offset = random_below(&seed, SIZE);
        size_t size = random_below(&seed, (uint32_t)ebb_min(SIZE - offset, SIZE / 4) + 1);
        uint32_t move = random_below(&seed, 12);
        if (move < 4) {
            memset(models[which] + offset, round, size);
            assert_ok(ebb_device_transfer(self->memory, NULL, blocks[which], offset, size,
                                          models[which] + offset, true));
        } else if (move < 9) {
            assert_ok(
                ebb_device_transfer(self->memory, NULL, blocks[which], offset, size, part, false));
            assert_memory_equal(part, models[which] + offset, size);
        } else if (move == 9) {
            fetch(self, &unborn);
        } else if (move == 10) {
            evict_all(self);
        } else {
            assert_ok(
                ebb_sched_begin(self->sched, NULL, round % 2 ? EBB_FORWARD : EBB_IDLE, false));
        }
    }
    assert_in_range(host.peak_mapped_bytes, 1, PINNED_BYTES);
    assert_int_equal(self->peak_bytes, SIZE);
    assert_true(TOTAL(rig_report(self), read_bytes) > 0);
    evict_all(self);
    rig_finish(self);
}

static void changing_sizes_are_carved_from_the_same_slabs(void **state) {
    (void)state;
    rig *self = rig_start((rig_options){.standin = {.schedule = STANDIN_LAZY}});
    size_t longest_bytes = 0;
    for (size_t count = COUNT; count > COUNT / 2; count -= 700) {
        tensor *subjects[24];
        for (size_t i = 0; i < 24; i++) {
            subjects[i] = rig_tensor(self, count, EBB_F32, i + 1);
            assert_true(rig_adopt(self, subjects[i], EBB_ROLE_PARAMETER, i + 1));
        }
        evict_all(self);
        longest_bytes = count == COUNT ? host.mapped_bytes : longest_bytes;
        assert_int_equal(counts_now().pinned_bytes, longest_bytes);
        for (size_t i = 0; i < 24; i++) {
            rig_let_go(self, subjects[i]);
        }
    }
    size_t need_bytes = 24 * ebb_round_up(BYTES, ebb_os_memory_page_bytes());
    assert_in_range(longest_bytes, need_bytes, need_bytes + need_bytes * 15 / 100);
    assert_true(host.map_count < 24);
    rig_finish(self);
}

typedef enum change {
    NO_CHANGE,
    BY_THE_USER,
    WITH_NOTICE,
    UNDER_A_HOLD
} change;

static void a_block_is_copied_again_only_if_it_may_have_changed(void **state) {
    (void)state;
    for (change how = NO_CHANGE; how <= UNDER_A_HOLD; how++) {
        rig *self = start();
        tensor *subject = adopted(self, EBB_ROLE_PARAMETER, 1);
        ebb_hold *hold = NULL;
        assert_ok(ebb_sched_begin(self->sched, NULL, EBB_FORWARD, false));
        evict_all(self);
        assert_ok(
            hold_blocks(self->sched, NULL, 1, &subject->block, 1, how == UNDER_A_HOLD, &hold));
        ebb_sched_notify(self->sched, EBB_END_HOLD, how == UNDER_A_HOLD ? NULL : hold);
        assert_ok(ebb_sched_begin(self->sched, NULL,
                                  how == BY_THE_USER ? EBB_AWAITING_BACKWARD : EBB_FORWARD, false));
        if (how != NO_CHANGE) {
            launch_random(NULL, subject->view, 9);
        }
        ebb_sched_notify(self->sched, EBB_CHANGED, how == WITH_NOTICE ? subject->block : NULL);
        ebb_sched_notify(self->sched, EBB_END_HOLD, how == UNDER_A_HOLD ? hold : NULL);
        uint32_t expected = checksum_on_device(self, subject);
        assert_ok(ebb_sched_begin(self->sched, NULL, EBB_BACKWARD, false));
        evict_all(self);
        assert_int_equal(counts_now().to_host_bytes, how == NO_CHANGE ? BYTES : 2 * BYTES);
        fetch(self, subject);
        assert_int_equal(checksum_on_device(self, subject), expected);
        rig_finish(self);
    }
}

static void what_is_owned_small_fixed_or_held_stays(void **state) {
    (void)state;
    rig *self = start();
    tensor *owned = adopted(self, EBB_ROLE_ACTIVATION, 1);
    tensor *held = adopted(self, EBB_ROLE_PARAMETER, 2);
    tensor *small = rig_tensor(self, 100, EBB_F32, 3);
    tensor *fixed = rig_tensor(self, COUNT, EBB_F32, 4);
    ebb_saved *saved = NULL;
    ebb_hold *hold = NULL;
    fixed->adopted =
        DO(self, adopt, NULL, (ebb_device_storage){fixed, fixed->view.address, BYTES, true},
           (ebb_identity){EBB_ROLE_GRADIENT, 4}, &fixed->block);
    assert_true(rig_adopt(self, small, EBB_ROLE_PARAMETER, 3));
    assert_ok(ebb_sched_save(self->sched, NULL, whole(owned->block), true, 0, &saved));
    assert_ok(hold_blocks(self->sched, NULL, 1, &held->block, 1, false, &hold));
    evict_all(self);
    assert_int_equal(counts_now().to_host_bytes, 0);
    ebb_sched_notify(self->sched, EBB_LET_GO, owned->block);
    ebb_sched_notify(self->sched, EBB_END_HOLD, hold);
    evict_all(self);
    assert_true(!owned->view.address && !held->view.address);
    assert_true(small->view.address && fixed->view.address);
    rig_finish(self);
}

static void a_gradient_is_summed_as_it_leaves(void **state) {
    (void)state;
    rig *self = start();
    tensor *gradient = adopted(self, EBB_ROLE_GRADIENT, 1);
    static const float first = 100;
    evict_all(self);
    assert_ok(ebb_device_sum_squares(self->memory, NULL, gradient->block));
    assert_true(rig_synchronize(self) && gradient->squares > 0 && gradient->squares < COUNT / 2.0);
    assert_int_equal(counts_now().to_device_bytes, 0);
    assert_ok(ebb_device_transfer(self->memory, NULL, gradient->block, 0, sizeof first,
                                  (void *)&first, true));
    assert_ok(ebb_device_sum_squares(self->memory, NULL, gradient->block));
    assert_true(rig_synchronize(self) && gradient->squares > first * first);
    rig_finish(self);
}

/* Two parameters in one flat buffer, at offsets that cut across its segments. */
static uint32_t update_views(ebb_state_mode mode, bool evicted) {
    rig *self = rig_start((rig_options){.mode = mode, .pinned_bytes = PINNED_BYTES});
    tensor *flat = adopted(self, EBB_ROLE_PARAMETER, 1);
    tensor *gradients = adopted(self, EBB_ROLE_GRADIENT, 2);
    for (size_t i = 0; i < 2; i++) {
        ebb_adamw_task task = {.options = {sizeof task.options, 0.1, 0.9, 0.99, 1e-8, 0, 1, 1, 0},
                               .count = 4500,
                               .arrays = {{flat->block, 4 * (7 + 4600 * i)},
                                          {gradients->block, 4 * (5000 - 4999 * i)}}};
        ebb_job *update = NULL;
        for (ebb_adamw_array array = EBB_ARRAY_EXP_AVG; array <= EBB_ARRAY_EXP_AVG_SQ; array++) {
            ebb_block *moment = NULL;
            assert_ok(ebb_device_make_state(self->memory, 4 * task.count, true, &moment));
            task.arrays[array].storage = moment;
        }
        assert_ok(ebb_device_make_room(self->memory, NULL, evicted ? SIZE_MAX : 0));
        assert_ok(announce(self, task, &update));
        assert_ok(ebb_sched_run(self->sched, NULL, update));
    }
    fetch(self, flat);
    uint32_t checksum = checksum_on_device(self, flat);
    rig_finish(self);
    return checksum;
}

static void views_of_a_flat_buffer_are_updated_alike_in_every_mode(void **state) {
    (void)state;
    uint32_t expected = update_views(EBB_STATE_PLANNED, false);
    for (unsigned n = 1; n < 2 * EBB_STATE_MODE_COUNT; n++) {
        assert_int_equal(update_views(n / 2, n % 2), expected);
    }
}

static void a_refusing_allocator_gets_everything_back_first(void **state) {
    (void)state;
    rig *self = start();
    tensor *wanted = adopted(self, EBB_ROLE_PARAMETER, 1);
    ebb_hold *hold = NULL;
    evict_all(self);
    tensor *idle = adopted(self, EBB_ROLE_PARAMETER, 2);
    self->limit_bytes = BYTES;
    fetch(self, wanted);
    assert_true(wanted->view.address && !idle->view.address);
    self->limit_bytes = 0;
    assert_fails(hold_blocks(self->sched, NULL, 1, &idle->block, 1, false, &hold), EBB_NO_MEMORY,
                 "device tensor");
    rig_finish(self);
}

static void what_does_not_all_fit_is_still_paged_after_close(void **state) {
    (void)state;
    rig *self = start();
    tensor *gradient = adopted(self, EBB_ROLE_GRADIENT, 1);
    tensor *weight = adopted(self, EBB_ROLE_PARAMETER, 2);
    uint32_t expected[] = {checksum_on_device(self, gradient), checksum_on_device(self, weight)};
    evict_all(self);
    self->limit_bytes = BYTES;
    assert_ok(ebb_device_close(self->memory, NULL));
    assert_true(ebb_device_is_paging(self->memory));
    assert_int_equal(self->used_bytes, 0);
    assert_int_equal(rig_read_checksum(self, gradient->block, BYTES), expected[0]);
    fetch(self, weight);
    assert_int_equal(checksum_on_device(self, weight), expected[1]);
    fetch(self, gradient);
    assert_int_equal(checksum_on_device(self, gradient), expected[0]);
    rig_finish(self);
}

static void the_allocators_cache_and_waste_count_against_the_budget(void **state) {
    (void)state;
    size_t budget_bytes = 10 * (size_t)BYTES;
    rig *self = rig_start((rig_options){.device_bytes = budget_bytes, .page_bytes = EBB_KIB});
    tensor *weights[8];
    for (size_t i = 0; i < 8; i++) {
        weights[i] = adopted(self, EBB_ROLE_PARAMETER, i + 1);
    }
    self->cached_bytes = BYTES;
    fetch(self, weights[0]);
    assert_int_equal(self->cached_bytes, BYTES);
    self->cached_bytes = 3 * (size_t)BYTES;
    fetch(self, weights[0]);
    assert_int_equal(self->cached_bytes, 0);
    assert_int_equal(self->used_bytes, 8 * BYTES);
    self->wasted_bytes = 4 * (size_t)BYTES;
    for (size_t i = 0; i < 8; i++) {
        fetch(self, weights[i]);
        assert_in_range(self->used_bytes, 4 * BYTES, budget_bytes - self->wasted_bytes);
    }
    assert_int_equal(rig_report(self).margin_bytes, self->wasted_bytes + EBB_KIB);
    rig_finish(self);
}

static void drop_from_callback(rig *self) {
    tensor *doomed = self->context;
    self->in_callback = NULL;
    ebb_sched_notify(self->sched, EBB_DROP_BLOCK, doomed->block);
    assert_true(doomed->adopted);
}

static void a_notice_from_a_callback_takes_effect_after_the_call(void **state) {
    (void)state;
    rig *self = start();
    tensor *doomed = adopted(self, EBB_ROLE_GRADIENT, 1);
    self->context = doomed;
    self->in_callback = drop_from_callback;
    evict_all(self);
    assert_false(doomed->adopted);
    assert_int_equal(TOTAL(rig_report(self), bytes[EBB_IN_RAM]), 0);
    rig_finish(self);
}

enum {
    NOTICES = 200
};

typedef struct finalizer {
    ebb_sched *sched;
    ebb_hold *holds[NOTICES];
} finalizer;

static void *release_all(void *argument) {
    finalizer *self = argument;
    for (size_t i = 0; i < NOTICES; i++) {
        ebb_sched_notify(self->sched, EBB_END_HOLD, self->holds[i]);
    }
    return NULL;
}

static void notices_may_come_from_any_thread_during_calls(void **state) {
    (void)state;
    rig *self = start();
    tensor *subject = adopted(self, EBB_ROLE_PARAMETER, 1);
    tensor *other = adopted(self, EBB_ROLE_PARAMETER, 2);
    finalizer finalizers[2] = {{.sched = self->sched}, {.sched = self->sched}};
    pthread_t threads[2];
    for (size_t i = 0; i < 2 * NOTICES; i++) {
        assert_ok(hold_blocks(self->sched, NULL, 1, &subject->block, 1, false,
                              &finalizers[i % 2].holds[i / 2]));
    }
    for (size_t i = 0; i < 2; i++) {
        assert_int_equal(pthread_create(&threads[i], NULL, release_all, &finalizers[i]), 0);
    }
    for (int round = 0; round < 10; round++) {
        fetch(self, other);
        evict_all(self);
    }
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    evict_all(self);
    assert_int_equal(self->used_bytes, 0);
    rig_finish(self);
}

static void wrong_arguments_are_refused(void **state) {
    (void)state;
    rig *self = rig_start((rig_options){.standin = {.cannot_map = true}});
    ebb_device *memory = self->memory;
    tensor *weight = adopted(self, EBB_ROLE_PARAMETER, 1);
    ebb_block *block = NULL;
    ebb_job *update = NULL;
    char byte = 0;
    assert_fails(ebb_device_adopt(memory, NULL, (ebb_device_storage){.owner = self},
                                  (ebb_identity){EBB_ROLE_PARAMETER, 1}, &block),
                 EBB_INVALID, "size");
    assert_fails(ebb_device_make_state(memory, 0, false, &block), EBB_INVALID, "0 bytes");
    assert_ok(ebb_device_make_state(memory, BYTES, true, &block));
    assert_fails(ebb_device_sum_squares(memory, NULL, block), EBB_INVALID, "adopted");
    assert_fails(ebb_device_transfer(memory, NULL, block, BYTES, 1, &byte, false), EBB_INVALID,
                 "outside");
    assert_fails(ebb_device_transfer(memory, NULL, block, 1, SIZE_MAX, &byte, true), EBB_INVALID,
                 "outside");
    ebb_adamw_task task = {.options = {sizeof task.options, 0.1, 0.9, 0.99, 1e-8, 0, 1, 1, 0},
                           .count = COUNT,
                           .arrays = {{weight->block}, {weight->block, 4}, {block}, {block}}};
    assert_fails(announce(self, task, &update), EBB_INVALID, "operand 1");
    task.arrays[EBB_ARRAY_GRADIENT].offset_bytes = task.options.step = 0;
    assert_fails(announce(self, task, &update), EBB_INVALID, NULL);
    self->policy.state_mode = EBB_STATE_VIRTUAL;
    assert_fails(ebb_sched_set_policy(self->sched, self->policy), EBB_UNSUPPORTED, "host memory");
    rig_finish(self);

    rig_options cramped = {.pinned_bytes = SEGMENT_BYTES};
    self = rig_create(cramped);
    assert_false(rig_open(self, cramped));
    assert_fails(ebb_error_raise(&self->error), EBB_OVER_BUDGET, "at least");
    rig_finish(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_range_can_be_read_and_written_wherever_it_is),
        cmocka_unit_test(changing_sizes_are_carved_from_the_same_slabs),
        cmocka_unit_test(a_block_is_copied_again_only_if_it_may_have_changed),
        cmocka_unit_test(what_is_owned_small_fixed_or_held_stays),
        cmocka_unit_test(a_gradient_is_summed_as_it_leaves),
        cmocka_unit_test(views_of_a_flat_buffer_are_updated_alike_in_every_mode),
        cmocka_unit_test(a_refusing_allocator_gets_everything_back_first),
        cmocka_unit_test(what_does_not_all_fit_is_still_paged_after_close),
        cmocka_unit_test(the_allocators_cache_and_waste_count_against_the_budget),
        cmocka_unit_test(a_notice_from_a_callback_takes_effect_after_the_call),
        cmocka_unit_test(notices_may_come_from_any_thread_during_calls),
        cmocka_unit_test(wrong_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
