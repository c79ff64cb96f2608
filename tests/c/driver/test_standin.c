/* Other tests trust the stand-in to catch their mistakes. These show that it does. */
#include "opened.h"
#include "standin_internal.h"

enum {
    BYTES = 4096,
    MARK = 42
};

static _Alignas(4096) unsigned char host[2 * BYTES]; /* the first half is pinned */
static ebb_driver *device;
static ebb_device_stream side;
static ebb_device_event event;
static ebb_device_address memory;

static void set_up(standin_schedule schedule) {
    device = open_standin((standin_options){.schedule = schedule});
    memset(host, 0, sizeof host);
    assert_ok(CALL(device, stream_create, &side));
    assert_ok(CALL(device, event_create, false, &event));
    assert_ok(CALL(device, memory_allocate, BYTES, &memory));
    assert_ok(CALL(device, host_pin, host, BYTES));
}

static int tear_down(void **state) {
    (void)state;
    return device->table->close(device) != EBB_OK;
}

static void write_mark(void *argument) {
    (void)argument;
    memset(standin_resolve(memory, BYTES), MARK, BYTES);
}

static void compute_on(void *stream) {
    standin_launch(stream, write_mark, NULL, &(standin_access){memory, BYTES, true}, 1);
}

static unsigned char read_on(ebb_device_stream stream) {
    assert_ok(CALL(device, copy_to_host, host, memory, BYTES, stream));
    assert_ok(CALL(device, stream_synchronize, stream));
    return host[BYTES - 1];
}

static unsigned char compute_wait_and_read(void) {
    compute_on(NULL);
    assert_ok(CALL(device, event_record, event, NULL));
    assert_ok(CALL(device, stream_wait_event, side, event));
    return read_on(side);
}

static void a_missing_wait_is_found_on_every_schedule(void **state) {
    for (standin_schedule schedule = STANDIN_RANDOM; schedule <= STANDIN_EAGER; schedule++) {
        set_up(schedule);
        assert_int_equal(compute_wait_and_read(), MARK);
        assert_no_violation();
        standin_fail("cuStreamWaitEvent", 1, 0);
        compute_wait_and_read();
        assert_violation(
            "a copy to the host on stream 1 reads bytes that a computation on stream 0");
        assert_int_equal(tear_down(state), 0);
    }
}

static void lazy_work_is_as_late_as_its_waits_allow(void **state) {
    (void)state;
    set_up(STANDIN_LAZY);
    standin_fail("cuStreamWaitEvent", 1, 0);
    assert_int_equal(compute_wait_and_read(), STANDIN_POISON);
}

static void an_eager_stream_overtakes_lazy_ones(void **state) {
    (void)state;
    set_up(STANDIN_LAZY);
    standin_schedule_stream(NULL, STANDIN_EAGER);
    assert_ok(CALL(device, copy_to_host, host, memory, BYTES, side));
    compute_on(NULL);
    assert_ok(CALL(device, stream_synchronize, side));
    assert_int_equal(host[0], MARK);
    assert_violation("may still be reading");
}

static void a_wait_is_for_what_the_event_held_at_the_call(void **state) {
    (void)state;
    set_up(STANDIN_LAZY);
    assert_ok(CALL(device, event_record, event, NULL));
    assert_ok(CALL(device, stream_wait_event, side, event));
    compute_on(NULL);
    assert_ok(CALL(device, event_record, event, NULL));
    assert_int_equal(read_on(side), STANDIN_POISON);
}

static void asking_for_long_makes_lazy_work_run(void **state) {
    (void)state;
    bool done = false;
    set_up(STANDIN_LAZY);
    assert_ok(CALL(device, event_query, event, &done));
    assert_true(done);
    compute_on(NULL);
    assert_ok(CALL(device, event_record, event, NULL));
    assert_ok(CALL(device, event_query, event, &done));
    assert_false(done);
    while (!done) {
        assert_ok(CALL(device, event_query, event, &done));
    }
    assert_int_equal(read_on(side), MARK);
    assert_no_violation();
}

static void only_blocking_streams_wait_for_the_legacy_one(void **state) {
    (void)state;
    ebb_cu_context context = NULL;
    ebb_cu_stream blocking = NULL;
    int handle = 0;
    set_up(STANDIN_LAZY);
    assert_int_equal(cuStreamCreate(&blocking, 0), EBB_CUDA_ERROR_INVALID_CONTEXT);
    assert_int_equal(cuDeviceGet(&handle, 0), 0);
    assert_int_equal(cuDevicePrimaryCtxRetain(&context, handle), 0);
    assert_int_equal(cuCtxPushCurrent_v2(context), 0);
    assert_int_equal(cuStreamCreate(&blocking, 0), 0);
    compute_on(blocking);
    assert_int_equal(read_on(NULL), MARK);
    compute_on(NULL);
    read_on((ebb_device_stream)blocking);
    assert_no_violation();
}

static void freed_memory_is_poison(void **state) {
    (void)state;
    set_up(STANDIN_LAZY);
    assert_ok(CALL(device, fill_zeros, memory, BYTES, side));
    assert_int_equal(read_on(side), 0);
    assert_ok(CALL(device, copy_to_host, host, memory, BYTES, side));
    assert_ok(CALL(device, memory_free, memory));
    assert_violation("freeing on the host");
    assert_ok(CALL(device, stream_synchronize, side));
    assert_int_equal(host[0], STANDIN_POISON);
    assert_fails(CALL(device, copy_to_host, host, memory, BYTES, side), EBB_IO, "INVALID_VALUE");
}

static void the_host_must_see_a_copy_end(void **state) {
    (void)state;
    set_up(STANDIN_EAGER);
    assert_ok(CALL(device, copy_to_device, memory, host, BYTES / 2, side));
    standin_host_access(host, BYTES, false);
    standin_host_access(host + BYTES / 2, BYTES, true);
    assert_no_violation();
    standin_host_access(host, 1, true);
    assert_violation("an access on the host writes");
    assert_ok(CALL(device, host_unpin, host));
    assert_int_equal(counts_now().violations, 2);
}

static void a_pageable_source_is_read_during_the_call(void **state) {
    (void)state;
    set_up(STANDIN_LAZY);
    assert_ok(CALL(device, copy_to_device, memory, host + BYTES, BYTES, side));
    memset(host + BYTES, MARK, BYTES);
    assert_int_equal(read_on(side), 0);
    assert_int_equal(counts_now().pageable_copies, 1);
    assert_fails(CALL(device, copy_to_host, host + 1, memory, BYTES, side), EBB_IO,
                 "INVALID_VALUE");
    assert_violation("edge of a pinned range");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_missing_wait_is_found_on_every_schedule),
        cmocka_unit_test_teardown(lazy_work_is_as_late_as_its_waits_allow, tear_down),
        cmocka_unit_test_teardown(an_eager_stream_overtakes_lazy_ones, tear_down),
        cmocka_unit_test_teardown(a_wait_is_for_what_the_event_held_at_the_call, tear_down),
        cmocka_unit_test_teardown(asking_for_long_makes_lazy_work_run, tear_down),
        cmocka_unit_test_teardown(only_blocking_streams_wait_for_the_legacy_one, tear_down),
        cmocka_unit_test_teardown(freed_memory_is_poison, tear_down),
        cmocka_unit_test_teardown(the_host_must_see_a_copy_end, tear_down),
        cmocka_unit_test_teardown(a_pageable_source_is_read_during_the_call, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
