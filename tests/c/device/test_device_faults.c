/* Fails the Nth call of the driver, of a callback or for memory, and raises N until none is left.
 */
#include "training.h"

enum {
    STEPS = 2,
    UNKNOWN_ERROR = 999 /* CUDA_ERROR_UNKNOWN */
};

static const recipe TINY = {
    .layers = 2, .width = 4200, .tokens = 2700, .micro_batches = 1, .clips = true};

static const rig_options TIGHT = {.standin = {.schedule = STANDIN_LAZY},
                                  .device_bytes = 90 * EBB_KIB,
                                  .pinned_bytes = 8 * SEGMENT_BYTES,
                                  .arena_bytes = 256 * EBB_KIB};

static const char *const CALLS[] = {
    "cuStreamCreate",     "cuStreamDestroy",    "cuStreamWaitEvent",   "cuStreamSynchronize",
    "cuEventCreate",      "cuEventDestroy",     "cuEventRecord",       "cuEventQuery",
    "cuEventSynchronize", "cuEventElapsedTime", "cuMemcpyDtoHAsync",   "cuMemcpyHtoDAsync",
    "cuMemsetD8Async",    "cuMemHostRegister",  "cuMemHostUnregister", "cuMemHostGetDevicePointer",
    "cuCtxPushCurrent",   "cuCtxPopCurrent"};

#define CALL_COUNT (sizeof CALLS / sizeof *CALLS)

/* HIP's and ACL's events are destroyed only as the back end closes, and ACL has one call for both
 * kinds of copy. */
static bool is_swept(const char *cuda_call) {
    return !(tested_vendor() != CUDA && strcmp(cuda_call, "cuEventDestroy") == 0) &&
           !(tested_vendor() == ACL && strcmp(cuda_call, "cuMemcpyHtoDAsync") == 0);
}

static size_t callocs_to_fail;
static bool disk_is_full;

void *__real_calloc(size_t count, size_t size_bytes);
void *__wrap_calloc(size_t count, size_t size_bytes) {
    return callocs_to_fail > 0 && --callocs_to_fail == 0 ? NULL : __real_calloc(count, size_bytes);
}

ebb_status __real_ebb_queue_reserve(ebb_queue *queue, uint64_t offset, uint64_t size_bytes);
ebb_status __wrap_ebb_queue_reserve(ebb_queue *queue, uint64_t offset, uint64_t size_bytes) {
    if (disk_is_full) {
        return ebb_fail(EBB_DISK_FULL, "the disk is full");
    }
    return __real_ebb_queue_reserve(queue, offset, size_bytes);
}

/* A step on demand and one with a plan. Master weights stream as planned state does. */
static void train_briefly(training *run, rig *device) {
    static const ebb_state_mode MODES[] = {EBB_STATE_VIRTUAL, EBB_STATE_HOST};
    training_start(run, device, TINY);
    while (run->step < STEPS) {
        device->policy.state_mode = MODES[run->step];
        (void)SCHEDULE(device, set_policy, device->policy);
        training_step(run);
    }
    training_finish(run);
}

/* A handle is lost if the call that was to free it fails, or one that the back end makes first. */
static bool may_lose_a_handle(const char *call) {
    return strstr(call, "Destroy") || strstr(call, "Unregister") ||
           is_call(call, "cuCtxPushCurrent") || is_call(call, "cuCtxPopCurrent");
}

static void check_the_error(rig *device, const outcome *found, const outcome *expected) {
    const char *call = standin_failed_call();
    if (!rig_is_well(device)) {
        assert_non_null(call);
        assert_fails(ebb_error_raise(&device->error), EBB_IO, call);
    } else {
        assert_true(is_same_outcome(found, expected));
        assert_true(!call || rig_report(device).pageable_peak_bytes > 0 ||
                    is_call(call, "cuCtxPopCurrent"));
    }
}

/* False if the run made fewer calls. */
static bool fail_the_driver(const char *name, uint64_t nth, const outcome *expected) {
    rig *device = rig_create(TIGHT);
    training run = {0};
    standin_fail(name, nth, UNKNOWN_ERROR);
    if (rig_open(device, TIGHT)) {
        train_briefly(&run, device);
    }
    bool has_failed = !rig_is_well(device);
    check_the_error(device, &run.outcome, expected);
    if (device->memory && ebb_device_close(device->memory, device->stream) != EBB_OK) {
        assert_false(has_failed);
        assert_non_null(strstr(ebb_last_error(), standin_failed_call()));
        assert_ok(ebb_device_close(device->memory, device->stream));
    }
    for (size_t i = 0; i < 2 * run.recipe.layers; i++) {
        assert_true(!run.parameters[i].value->adopted || run.parameters[i].value->view.address);
    }
    assert_int_equal(rig_stop(device), 0);
    const char *call = standin_failed_call();
    standin_fail(NULL, UINT64_MAX / 2, UNKNOWN_ERROR);
    (void)rig_wait_for(device, NULL); /* which may report a late failure */
    rig_destroy(device);
    assert_no_violation();
    standin_counts left = counts_now();
    assert_in_range(left.streams + left.events + (host.mapped_bytes > 0), 0,
                    call && may_lose_a_handle(call));
    return call != NULL;
}

static void every_driver_call_may_fail(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(TINY, STEPS, &peak_bytes);
    for (size_t i = 0; i < CALL_COUNT; i++) {
        /* These two surround each of the others, and fail as it or the next one does. */
        uint64_t stride = strstr(CALLS[i], "cuCtx") ? 23 : 1;
        uint64_t nth = 1;
        while (is_swept(CALLS[i]) && fail_the_driver(named(CALLS[i]), nth, &expected)) {
            nth += nth > 10 ? thinning() * stride : stride;
        }
        assert_int_equal(nth > 1, is_swept(CALLS[i]));
    }
}

static void the_sweep_covers_every_call_and_tier(void **state) {
    (void)state;
    rig *device = rig_create(TIGHT);
    training run;
    uint64_t unlisted = 0;
    for (int after = 0; after < 2; after++) {
        unlisted = standin_calls(NULL) - unlisted;
        for (size_t i = 0; i < CALL_COUNT; i++) {
            unlisted -= is_swept(CALLS[i]) ? standin_calls(named(CALLS[i])) : 0;
        }
        if (!after && rig_open(device, TIGHT)) {
            train_briefly(&run, device);
            assert_true(TOTAL(rig_report(device), read_bytes) > 0);
            assert_int_equal(rig_stop(device), 0);
        }
    }
    assert_int_equal(unlisted, 0);
    rig_finish(device);
}

static void a_dead_device_is_an_error_and_no_hang(void **state) {
    (void)state;
    bool died = true;
    for (uint64_t nth = 1; died; nth += 97) {
        rig *device = rig_create(TIGHT);
        training run = {0};
        standin_break(NULL, nth, UNKNOWN_ERROR);
        if (rig_open(device, TIGHT)) {
            train_briefly(&run, device);
        }
        died = !rig_is_well(device);
        if (died && device->memory && !device->own_wait_failed) {
            assert_fails(ebb_device_make_room(device->memory, NULL, 0), EBB_IO, "driver's");
        }
        /* Only on CUDA is closing sure to call the driver, to destroy its events. */
        if (died && device->memory && (!device->own_wait_failed || tested_vendor() == CUDA)) {
            assert_fails(ebb_device_close(device->memory, NULL), EBB_IO, "driver's");
        }
        assert_int_equal(rig_stop(device), 0);
        standin_fail(NULL, UINT64_MAX / 2, UNKNOWN_ERROR);
        (void)rig_wait_for(device, NULL);
        rig_destroy(device);
    }
}

static void a_failure_of_the_hosts_queue_lasts_until_closing(void **state) {
    (void)state;
    size_t nth = 1;
    for (bool has_fired = true; has_fired; nth += thinning()) {
        rig *device = rig_start(TIGHT);
        training run;
        device->submits_to_fail = nth;
        train_briefly(&run, device);
        has_fired = device->submits_to_fail == 0;
        device->submits_to_fail = 0;
        if (has_fired) {
            assert_fails(ebb_error_raise(&device->error), EBB_IO, "the queue has failed");
            assert_fails(ebb_device_make_room(device->memory, NULL, 0), EBB_IO, "the queue");
        }
        assert_ok(ebb_device_close(device->memory, device->stream));
        rig_finish(device);
    }
    assert_true(nth > 20);
}

/* Nothing is lost: the call is made again, and the run ends with the same bits. */
static void sweep_with_patience(bool callbacks) {
    size_t peak_bytes = 0;
    outcome expected = train_resident(TINY, STEPS, &peak_bytes);
    size_t nth = 0;
    size_t errors = 0;
    for (bool has_fired = true; has_fired;) {
        rig *device = rig_start(TIGHT);
        size_t *countdown = callbacks ? &device->callbacks_to_fail : &callocs_to_fail;
        training run;
        device->patience = 1;
        *countdown = 1 + nth++ * thinning();
        train_briefly(&run, device);
        has_fired = *countdown == 0;
        *countdown = 0;
        errors += device->patience == 0;
        rig_finish(device);
        assert_true(is_same_outcome(&run.outcome, &expected));
    }
    /* The tracer and the planner do without the memory that they are refused. */
    assert_in_range(errors, callbacks ? nth - 1 : nth / 4, nth);
}

static void every_callback_may_fail_and_lose_nothing(void **state) {
    (void)state;
    sweep_with_patience(true);
}

static void every_allocation_may_fail_and_lose_nothing(void **state) {
    (void)state;
    sweep_with_patience(false);
}

/* A weight that is larger than all of pinned memory, and its checksum. */
static tensor *large_weight(rig *device) {
    tensor *made = rig_tensor(device, 60000, EBB_F32, 1);
    launch_checksum(device->stream, made->view, &made->checksum);
    assert_true(rig_adopt(device, made, EBB_ROLE_PARAMETER, 1) && rig_synchronize(device));
    return made;
}

static void a_failing_disk_loses_nothing(void **state) {
    (void)state;
    for (int is_full = 0; is_full < 2; is_full++) {
        rig *device = rig_start(TIGHT);
        tensor *subject = large_weight(device);
        bool *fault = is_full ? &disk_is_full : &host.fails_writes;
        *fault = true;
        assert_fails(ebb_device_make_room(device->memory, NULL, SIZE_MAX),
                     is_full ? EBB_DISK_FULL : EBB_IO, "the disk is");
        *fault = false;
        assert_true(subject->view.address);
        assert_ok(ebb_device_make_room(device->memory, NULL, SIZE_MAX));
        assert_false(subject->view.address);
        assert_int_equal(rig_read_checksum(device, subject->block, tensor_bytes(subject)),
                         subject->checksum);
        rig_finish(device);
    }
}

static void damage_on_disk_is_found_before_use(void **state) {
    (void)state;
    rig *device = rig_start(TIGHT);
    tensor *subject = large_weight(device);
    tensor *sound = rig_tensor(device, 2000, EBB_F32, 2);
    ebb_hold *hold = NULL;
    assert_true(rig_adopt(device, sound, EBB_ROLE_PARAMETER, 2));
    assert_ok(ebb_device_make_room(device->memory, NULL, SIZE_MAX));
    host.damages_reads = true;
    assert_fails(hold_blocks(device->sched, NULL, 1, &subject->block, 1, false, &hold), EBB_CORRUPT,
                 "a parameter of the device was damaged");
    assert_null(hold);
    assert_int_equal(device->used_bytes, 0);
    assert_fails(ebb_device_close(device->memory, NULL), EBB_CORRUPT, "checksum");
    assert_true(sound->view.address && !subject->view.address);
    rig_finish(device);
}

static void what_is_discarded_is_not_read_back(void **state) {
    (void)state;
    rig *device = rig_start(TIGHT);
    tensor *subject = large_weight(device);
    ebb_block *block = subject->block;
    ebb_hold *hold = NULL;
    assert_ok(ebb_device_make_room(device->memory, NULL, SIZE_MAX));
    host.damages_reads = true;
    assert_ok(ebb_device_discard(device->memory, block, 1, tensor_bytes(subject) - 1));
    assert_fails(hold_blocks(device->sched, NULL, 1, &block, 1, false, &hold), EBB_CORRUPT,
                 "damaged");
    assert_true(ebb_device_is_damaged(device->memory, block));
    assert_ok(ebb_device_discard(device->memory, block, 0, tensor_bytes(subject)));
    assert_false(ebb_device_is_damaged(device->memory, block));
    assert_ok(hold_blocks(device->sched, NULL, 1, &block, 1, false, &hold));
    rig_finish(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failing_disk_loses_nothing),
        cmocka_unit_test(damage_on_disk_is_found_before_use),
        cmocka_unit_test(what_is_discarded_is_not_read_back),
        cmocka_unit_test(a_dead_device_is_an_error_and_no_hang),
        cmocka_unit_test(every_callback_may_fail_and_lose_nothing),
        cmocka_unit_test(every_allocation_may_fail_and_lose_nothing),
        cmocka_unit_test(the_sweep_covers_every_call_and_tier),
        cmocka_unit_test(every_driver_call_may_fail),
    };
    const struct CMUnitTest of_acl[] = {
        cmocka_unit_test(a_failure_of_the_hosts_queue_lasts_until_closing),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return failures + (tested_vendor() == ACL ? cmocka_run_group_tests(of_acl, NULL, NULL) : 0);
}
