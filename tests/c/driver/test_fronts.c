/* The tests of the HIP and ACL back ends trust the stand-in to enforce those vendors' rules. These
 * keep each rule, then break it, and show that only the breach is caught. */
#include <dlfcn.h>

#include "fronts/front.h"
#include "opened.h"

enum {
    BYTES = 4096,
    PINNED_AND_MAPPED = EBB_ACL_HOST_REG_PINNED | EBB_ACL_HOST_REG_MAPPED
};

static _Alignas(4096) unsigned char host[2 * BYTES];
static void *stream, *event, *memory;

#define SUCCEEDS(call) assert_int_equal((call), 0)
#define ASSERT_BREACH(call, words) \
    assert_no_violation();         \
    (void)(call);                  \
    assert_violation(words)

/* All has run by the time that a call returns, so only what the host has seen can count. */
static int set_up(void **state) {
    (void)state;
    standin_configure(&(standin_options){.schedule = STANDIN_EAGER, .queues_on_host = true});
    return aclrtSetDevice(0) || aclrtCreateStream(&stream) ||
           aclrtCreateEventExWithFlag(&event, EBB_ACL_EVENT_SYNC) || aclrtMalloc(&memory, BYTES, 0);
}

static void compute(void) {
    standin_launch(stream, NULL, NULL, NULL, 0);
}

static void hip_works_on_the_threads_device(void **state) {
    (void)state;
    SUCCEEDS(hipStreamSynchronize(stream));
    SUCCEEDS(hipSetDevice(1));
    ASSERT_BREACH(hipStreamSynchronize(stream), "wrong device");
}

static void hip_keeps_the_last_error_for_the_next_kernel(void **state) {
    (void)state;
    assert_int_equal(hipSetDevice(FRONT_DEVICES), EBB_hipErrorInvalidDevice);
    assert_int_equal(hipGetLastError(), EBB_hipErrorInvalidDevice);
    compute();
    assert_int_equal(hipSetDevice(FRONT_DEVICES), EBB_hipErrorInvalidDevice);
    SUCCEEDS(hipStreamSynchronize(stream));
    ASSERT_BREACH(compute(), "an earlier error");
}

static void hip_has_constants_of_its_own(void **state) {
    (void)state;
    int maps = 0;
    SUCCEEDS(hipDeviceGetAttribute(&maps, EBB_hipDeviceAttributeCanMapHostMemory, 0));
    assert_int_equal(hipDeviceGetAttribute(&maps, EBB_CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 0),
                     EBB_hipErrorInvalidValue);
}

static void hip_records_only_idle_events(void **state) {
    (void)state;
    SUCCEEDS(hipEventRecord(event, stream));
    SUCCEEDS(hipEventSynchronize(event));
    SUCCEEDS(hipEventRecord(event, stream));
    ASSERT_BREACH(hipEventRecord(event, stream), "recorded again");
}

static void hip_destroys_only_idle_streams(void **state) {
    (void)state;
    SUCCEEDS(hipStreamSynchronize(stream));
    SUCCEEDS(hipStreamDestroy(stream));
    SUCCEEDS(aclrtCreateStream(&stream));
    compute();
    ASSERT_BREACH(hipStreamDestroy(stream), "destroyed with work");
}

static void acl_works_in_the_threads_context(void **state) {
    (void)state;
    SUCCEEDS(aclrtSynchronizeStream(stream));
    SUCCEEDS(aclrtSetDevice(1));
    ASSERT_BREACH(aclrtSynchronizeStream(stream), "wrong context");
    standin_configure(&(standin_options){0});
    assert_int_equal(aclrtCreateStream(&stream), EBB_ACL_ERROR_RT_CONTEXT_NULL);
}

static void acl_keeps_the_last_error_and_its_words(void **state) {
    (void)state;
    assert_int_equal(aclrtMemsetAsync(memory, BYTES - 1, 0, BYTES, stream),
                     EBB_ACL_ERROR_RT_PARAM_INVALID);
    assert_int_equal(aclrtGetLastError(EBB_ACL_RT_THREAD_LEVEL), EBB_ACL_ERROR_RT_PARAM_INVALID);
    assert_non_null(aclGetRecentErrMsg());
    compute();
    assert_int_equal(aclrtSetCurrentContext(NULL), EBB_ACL_ERROR_RT_PARAM_INVALID);
    (void)aclrtGetLastError(EBB_ACL_RT_THREAD_LEVEL);
    ASSERT_BREACH(compute(), "an earlier error");
}

static void acl_destroys_only_idle_streams(void **state) {
    (void)state;
    SUCCEEDS(aclrtSynchronizeStream(stream));
    SUCCEEDS(aclrtDestroyStream(stream));
    SUCCEEDS(aclrtCreateStream(&stream));
    compute();
    ASSERT_BREACH(aclrtDestroyStream(stream), "destroyed with work");
}

/* The event itself has happened, and the host knows so. */
static void leave_a_wait_unfinished(void) {
    SUCCEEDS(aclrtRecordEvent(event, NULL));
    SUCCEEDS(aclrtStreamWaitEvent(stream, event));
    SUCCEEDS(aclrtSynchronizeEvent(event));
}

static void acl_destroys_only_events_that_nothing_waits_for(void **state) {
    (void)state;
    leave_a_wait_unfinished();
    SUCCEEDS(aclrtSynchronizeStream(stream));
    SUCCEEDS(aclrtDestroyEvent(event));
    SUCCEEDS(aclrtCreateEventExWithFlag(&event, EBB_ACL_EVENT_SYNC));
    leave_a_wait_unfinished();
    ASSERT_BREACH(aclrtDestroyEvent(event), "destroyed while a stream waits");
}

static void acl_records_only_idle_events(void **state) {
    (void)state;
    leave_a_wait_unfinished();
    SUCCEEDS(aclrtSynchronizeStream(stream));
    leave_a_wait_unfinished();
    ASSERT_BREACH(aclrtRecordEvent(event, NULL), "recorded again");
    SUCCEEDS(set_up(state));
    SUCCEEDS(aclrtRecordEvent(event, NULL));
    ASSERT_BREACH(aclrtRecordEvent(event, NULL), "recorded again");
}

static void acl_uses_only_recorded_events(void **state) {
    (void)state;
    unsigned int status = 0;
    ASSERT_BREACH(aclrtQueryEventStatus(event, &status), "before it is recorded");
}

static void acl_has_streams_wait_only_for_events_that_are_made_for_it(void **state) {
    (void)state;
    SUCCEEDS(aclrtCreateEventExWithFlag(&event, EBB_ACL_EVENT_TIME_LINE));
    SUCCEEDS(aclrtRecordEvent(event, NULL));
    ASSERT_BREACH(aclrtStreamWaitEvent(stream, event), "without ACL_EVENT_SYNC");
}

static void acl_calls_must_not_pass_the_hosts_queue(void **state) {
    (void)state;
    compute();
    standin_submit();
    SUCCEEDS(aclrtRecordEvent(event, stream));
    SUCCEEDS(aclrtSynchronizeStream(stream));
    compute();
    ASSERT_BREACH(aclrtRecordEvent(event, stream), "the host has queued");
    SUCCEEDS(aclrtMemsetAsync(memory, BYTES, 0, BYTES, stream));
    SUCCEEDS(aclrtSynchronizeStream(stream));
    assert_int_equal(counts_now().violations, 3);
}

static void acl_does_not_copy_through_a_mapped_address(void **state) {
    (void)state;
    void *mapped = NULL;
    SUCCEEDS(aclrtHostRegisterV2(host, BYTES, PINNED_AND_MAPPED));
    SUCCEEDS(aclrtHostGetDevicePointer(host, &mapped, 0));
    SUCCEEDS(aclrtMemcpyAsync(memory, BYTES, host, BYTES, EBB_ACL_MEMCPY_HOST_TO_DEVICE, stream));
    ASSERT_BREACH(aclrtMemsetAsync(mapped, BYTES, 0, BYTES, stream), "a mapped address");
}

static void acl_registers_whole_pinned_pages(void **state) {
    (void)state;
    ASSERT_BREACH(aclrtHostRegisterV2(host + 1, 1, PINNED_AND_MAPPED), "middle of a page");
    SUCCEEDS(set_up(state));
    ASSERT_BREACH(aclrtHostRegisterV2(host, BYTES, EBB_ACL_HOST_REG_MAPPED), "unpinned");
}

static void acl_has_no_reset_and_no_event_that_needs_one(void **state) {
    (void)state;
    const char *absent[] = {"aclrtResetDevice", "aclrtResetEvent", "aclrtCreateEvent",
                            "aclrtCreateEventWithFlag"};
    assert_non_null(dlsym(RTLD_DEFAULT, "aclrtCreateEventExWithFlag"));
    for (size_t i = 0; i < sizeof absent / sizeof *absent; i++) {
        assert_null(dlsym(RTLD_DEFAULT, absent[i]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(hip_works_on_the_threads_device, set_up),
        cmocka_unit_test_setup(hip_keeps_the_last_error_for_the_next_kernel, set_up),
        cmocka_unit_test_setup(hip_has_constants_of_its_own, set_up),
        cmocka_unit_test_setup(hip_records_only_idle_events, set_up),
        cmocka_unit_test_setup(hip_destroys_only_idle_streams, set_up),
        cmocka_unit_test_setup(acl_works_in_the_threads_context, set_up),
        cmocka_unit_test_setup(acl_keeps_the_last_error_and_its_words, set_up),
        cmocka_unit_test_setup(acl_destroys_only_idle_streams, set_up),
        cmocka_unit_test_setup(acl_destroys_only_events_that_nothing_waits_for, set_up),
        cmocka_unit_test_setup(acl_records_only_idle_events, set_up),
        cmocka_unit_test_setup(acl_uses_only_recorded_events, set_up),
        cmocka_unit_test_setup(acl_has_streams_wait_only_for_events_that_are_made_for_it, set_up),
        cmocka_unit_test_setup(acl_calls_must_not_pass_the_hosts_queue, set_up),
        cmocka_unit_test_setup(acl_does_not_copy_through_a_mapped_address, set_up),
        cmocka_unit_test_setup(acl_registers_whole_pinned_pages, set_up),
        cmocka_unit_test_setup(acl_has_no_reset_and_no_event_that_needs_one, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
