/* A back end, on the stand-in: that it keeps the table's promises, and how each of the driver's
 * calls fails. */
#include <pthread.h>

#include "base/error.h"
#include "driver/link.h"
#include "fronts/front.h"
#include "opened.h"

enum {
    BYTES = 8192
};

static _Alignas(4096) unsigned char host[BYTES];

typedef struct tour {
    ebb_driver *device;
    ebb_device_stream stream;
    ebb_device_event start, end;
    ebb_device_address memory, mapped;
    uint64_t elapsed_ns;
    bool done, is_idle;
    ebb_status status;
} tour;

static size_t mallocs_to_fail;

void *__real_malloc(size_t size_bytes);
/* The linker takes the stand-in's calls for calls of this too, though they never reach it. */
__attribute__((visibility("default"))) void *__wrap_malloc(size_t size_bytes) {
    return mallocs_to_fail > 0 && --mallocs_to_fail == 0 ? NULL : __real_malloc(size_bytes);
}

static void assert_nothing_is_left(void) {
    standin_counts left = counts_now();
    assert_int_equal(
        left.device_bytes + left.pinned_bytes + left.streams + left.events + left.context_holds, 0);
    assert_no_violation();
}

static ebb_status make_all(tour *trip) {
    ebb_driver *device = trip->device;
    EBB_TRY(CALL(device, stream_create, &trip->stream));
    EBB_TRY(CALL(device, event_create, true, &trip->start));
    EBB_TRY(CALL(device, event_create, true, &trip->end));
    EBB_TRY(CALL(device, memory_allocate, BYTES, &trip->memory));
    EBB_TRY(CALL(device, host_pin, host, BYTES));
    return CALL(device, host_map, host, &trip->mapped);
}

/* Swaps the halves of `host`, and clears its last byte. */
static ebb_status use_all(tour *trip) {
    ebb_driver *device = trip->device;
    ebb_device_address middle = trip->memory + BYTES / 2;
    EBB_TRY(CALL(device, event_record, trip->start, trip->stream));
    EBB_TRY(CALL(device, copy_to_device, trip->memory, host, BYTES, trip->stream));
    EBB_TRY(CALL(device, fill_zeros, middle - 1, 1, trip->stream));
    EBB_TRY(CALL(device, event_record, trip->end, trip->stream));
    EBB_TRY(CALL(device, stream_wait_event, NULL, trip->end));
    EBB_TRY(CALL(device, copy_to_host, host, middle, BYTES / 2, NULL));
    EBB_TRY(CALL(device, copy_to_host, host + BYTES / 2, trip->memory, BYTES / 2, NULL));
    EBB_TRY(CALL(device, event_synchronize, trip->end));
    EBB_TRY(CALL(device, event_query, trip->end, &trip->done));
    EBB_TRY(CALL(device, event_elapsed, trip->start, trip->end, &trip->elapsed_ns));
    return CALL(device, stream_synchronize, NULL);
}

/* Whatever has been made, and however far its use got. */
static ebb_status destroy_all(tour *trip) {
    ebb_driver *device = trip->device;
    ebb_error first = {0};
    ebb_error_keep(&first, trip->start ? CALL(device, event_destroy, trip->start) : EBB_OK);
    ebb_error_keep(&first, trip->end ? CALL(device, event_destroy, trip->end) : EBB_OK);
    ebb_error_keep(&first, trip->stream ? CALL(device, stream_destroy, trip->stream) : EBB_OK);
    if (trip->is_idle) {
        ebb_error_keep(&first, CALL(device, host_unpin, host));
        ebb_error_keep(&first, CALL(device, memory_free, trip->memory));
    }
    return ebb_error_raise(&first);
}

static ebb_status visit_all(tour *trip) {
    ebb_error first = {0};
    ebb_error_keep(&first, make_all(trip));
    ebb_error_keep(&first, first.status == EBB_OK ? use_all(trip) : EBB_OK);
    trip->is_idle = first.status == EBB_OK;
    ebb_error_keep(&first, destroy_all(trip));
    return ebb_error_raise(&first);
}

/* Calls every function of the interface, and returns the first failure. */
static ebb_status take_tour(tour *trip) {
    ebb_error first = {0};
    *trip = (tour){0};
    EBB_TRY(open_and_move_on(&trip->device));
    ebb_error_keep(&first, visit_all(trip));
    ebb_error_keep(&first, trip->device->table->close(trip->device));
    return ebb_error_raise(&first);
}

static void bytes_make_the_round_trip_and_nothing_is_left(void **state) {
    (void)state;
    for (standin_schedule schedule = STANDIN_RANDOM; schedule <= STANDIN_EAGER; schedule++) {
        tour trip;
        standin_configure(&(standin_options){
            .schedule = schedule, .memory_bytes = 3 * BYTES, .link_bytes_per_s = 1000000000});
        memset(host, 1, BYTES / 2);
        memset(host + BYTES / 2, 2, BYTES / 2);
        assert_ok(take_tour(&trip));
        for (size_t i = 0; i < BYTES; i++) {
            assert_int_equal(host[i], i < BYTES / 2 ? 2 : i < BYTES - 1);
        }
        assert_true(trip.done && trip.mapped);
        assert_in_range(trip.elapsed_ns, BYTES - 1, BYTES);
        assert_true(thread_is_as_it_was());
        assert_nothing_is_left();
    }
}

static void assert_called(const char *call, vendor owner) {
    bool cannot_fail = strstr(call, "Err") || strstr(call, "SocName");
    if (owner == tested_vendor() && !cannot_fail && standin_calls(call) == 0) {
        fail_msg("%s was not called", call);
    }
}

static void every_driver_call_can_fail_and_is_named(void **state) {
    (void)state;
    static const char *const WORDS[] = {"CUDA_ERROR_UNKNOWN", "hipErrorUnknown", "507000"};
    tour trip;
    standin_configure(&(standin_options){.schedule = STANDIN_LAZY});
    assert_ok(take_tour(&trip));
#define CUDA_CALLED(name, ...) assert_called(#name, CUDA);
#define HIP_CALLED(result, name, ...) assert_called(#name, HIP);
#define ACL_CALLED(result, name, ...) assert_called(#name, ACL);
    EBB_CUDA_CALLS(CUDA_CALLED)
    EBB_HIP_CALLS(HIP_CALLED)
    EBB_ACL_CALLS(ACL_CALLED)

    uint64_t calls = standin_calls(NULL);
    for (uint64_t nth = 1; nth <= calls; nth++) {
        standin_configure(&(standin_options){.schedule = STANDIN_LAZY});
        standin_fail(NULL, nth, EBB_CUDA_ERROR_UNKNOWN);
        ebb_status status = take_tour(&trip);
        const char *call = standin_failed_call();
        assert_non_null(call);
        assert_fails(status, is_call(call, "cuInit") ? EBB_UNSUPPORTED : EBB_IO, call);
        assert_non_null(strstr(ebb_last_error(), WORDS[tested_vendor()]));
        assert_true(thread_is_as_it_was() || is_call(call, "cuCtxPopCurrent"));
        assert_false(standin_thread_has_error());
        assert_int_equal(counts_now().context_holds,
                         strcmp(call, "cuDevicePrimaryCtxRelease") == 0);
        assert_no_violation();
    }
}

static void every_allocation_of_a_back_end_can_fail(void **state) {
    (void)state;
    size_t failures = 0;
    for (bool has_fired = true; has_fired; failures += has_fired) {
        tour trip;
        standin_configure(&(standin_options){.schedule = STANDIN_LAZY});
        mallocs_to_fail = failures + 1;
        ebb_status status = take_tour(&trip);
        has_fired = mallocs_to_fail == 0;
        mallocs_to_fail = 0;
        assert_fails(status, has_fired ? EBB_NO_MEMORY : EBB_OK, NULL);
        assert_int_equal(counts_now().streams + counts_now().events, 0);
        assert_no_violation();
    }
    assert_int_equal(failures > 0, tested_vendor() != CUDA);
}

static void an_error_that_the_driver_cannot_describe_has_its_number(void **state) {
    (void)state;
    const char *calls[] = {"cuGetErrorName", "cuGetErrorString"};
    for (size_t i = 0; i < 2; i++) {
        ebb_driver *device = open_standin((standin_options){.memory_bytes = BYTES});
        ebb_device_address memory = 1;
        standin_fail(calls[i], 1, EBB_CUDA_ERROR_UNKNOWN);
        assert_fails(CALL(device, memory_allocate, BYTES + 1, &memory), EBB_NO_MEMORY,
                     "cuMemAlloc failed with error 2");
        assert_int_equal(memory, 0);
        assert_ok(device->table->close(device));
    }
}

static void refusals_have_a_status_of_their_own(void **state) {
    (void)state;
    const char *pinning = named("cuMemHostRegister");
    ebb_driver *device =
        open_standin((standin_options){.pin_limit_bytes = BYTES / 2, .cannot_map = true});
    ebb_device_address mapped = 0;
    assert_false(device->facts.maps_host_memory);
    assert_fails(CALL(device, host_pin, host, BYTES), EBB_NO_MEMORY, pinning);
    standin_fail(pinning, 1, EBB_CUDA_ERROR_NOT_SUPPORTED);
    assert_fails(CALL(device, host_pin, host, BYTES / 2), EBB_UNSUPPORTED, "the stand-in refuses");
    assert_ok(CALL(device, host_pin, host, BYTES / 2));
    assert_fails(CALL(device, host_map, host, &mapped), EBB_IO, named("cuMemHostGetDevicePointer"));
    assert_ok(device->table->close(device));
}

static void what_is_missing_is_said(void **state) {
    (void)state;
    static const char *const OLDEST[] = {"CUDA 11 or later", "ROCm 6 or later", "CANN 9 or later"};
    ebb_driver *device = NULL;
    int count = 1;
    assert_fails(ebb_driver_open((ebb_driver_name){"Metal", NULL}, 0, &device), EBB_INVALID,
                 "Metal");
    assert_fails(ebb_driver_open(driver_in("/nonexistent/driver.so"), 0, &device), EBB_UNSUPPORTED,
                 " driver: /nonexistent/driver.so");
    assert_fails(ebb_driver_open(driver_in("libm.so.6"), 0, &device), EBB_UNSUPPORTED,
                 OLDEST[tested_vendor()]);
    standin_configure(&(standin_options){.no_device = true});
    assert_fails(ebb_driver_list(driver_in(EBB_STANDIN_PATH), NULL, 0, &count), EBB_UNSUPPORTED,
                 "device can be used");
    assert_int_equal(count, 0);
    standin_configure(&(standin_options){0});
    assert_fails(ebb_driver_open(driver_in(EBB_STANDIN_PATH), 2, &device), EBB_UNSUPPORTED,
                 "number 2: the driver sees");
    assert_null(device);
}

static void a_frameworks_library_leads_to_its_driver_and_listing_starts_no_context(void **state) {
    (void)state;
    static const int VERSIONS[] = {12040, 7010, 0};
    ebb_device_facts facts[2];
    int count = 0;
    standin_configure(&(standin_options){.memory_bytes = 12345});
    (void)aclrtSetDevice(0);
    assert_ok(ebb_driver_list(driver_in(FRAMEWORK_PATH), facts, 2, &count));
    assert_int_equal(count, tested_vendor() == CUDA ? 1 : 2);
    assert_string_equal(facts[0].name, "Stand-in");
    assert_int_equal(facts[0].memory_bytes, 12345);
    assert_int_equal(facts[0].driver_version, VERSIONS[tested_vendor()]);
    assert_true(facts[0].maps_host_memory);
    assert_int_equal(facts[count - 1].memory_bytes, tested_vendor() == ACL ? 0 : 12345);
    assert_int_equal(
        standin_calls("cuDevicePrimaryCtxRetain") + standin_calls(named("cuCtxPopCurrent")), 0);
}

static void acl_joins_only_the_current_context(void **state) {
    (void)state;
    ebb_driver *device = NULL;
    standin_configure(&(standin_options){0});
    for (int has_context = 0; has_context < 2; has_context++) {
        assert_fails(ebb_driver_open(driver_in(EBB_STANDIN_PATH), 0, &device), EBB_UNSUPPORTED,
                     "not this thread's current device");
        assert_false(standin_thread_has_error());
        (void)aclrtSetDevice(1);
    }
}

static void acl_pins_and_maps_only_where_it_may(void **state) {
    (void)state;
    const char *releases[] = {"4.19.90-2102", "5.10.0-136.oe2203", "5.11.0", "6.1.0"};
    for (size_t i = 0; i < 4; i++) {
        kernel_release = releases[i];
        ebb_driver *device = open_standin((standin_options){0});
        assert_int_equal(device->facts.maps_host_memory, i >= 2);
        assert_fails(CALL(device, host_pin, host, BYTES), i >= 2 ? EBB_OK : EBB_UNSUPPORTED,
                     i >= 2 ? NULL : "Linux 5.11");
        assert_ok(device->table->close(device));
    }
    ebb_driver *device = NULL;
    standin_fail("aclrtHostMemMapCapabilities", 1, EBB_CUDA_ERROR_NOT_SUPPORTED);
    assert_ok(open_and_move_on(&device));
    assert_false(device->facts.maps_host_memory);
    assert_ok(device->table->close(device));
}

static tour make_lazily(void) {
    tour trip = {.device = open_standin((standin_options){.schedule = STANDIN_LAZY}),
                 .is_idle = true};
    assert_ok(make_all(&trip));
    return trip;
}

static void finish_cleanly(tour *trip) {
    assert_ok(destroy_all(trip));
    assert_ok(trip->device->table->close(trip->device));
    assert_false(standin_thread_has_error());
    assert_nothing_is_left();
}

static void a_wait_outlives_its_events_next_recording_and_the_event_and_its_stream(void **state) {
    (void)state;
    tour trip = make_lazily();
    ebb_driver *device = trip.device;
    host[0] = 1;
    assert_ok(CALL(device, fill_zeros, trip.memory, BYTES, trip.stream));
    assert_ok(CALL(device, event_record, trip.end, trip.stream));
    assert_ok(CALL(device, stream_wait_event, NULL, trip.end));
    assert_ok(CALL(device, event_record, trip.end, NULL));
    assert_ok(CALL(device, stream_wait_event, trip.stream, trip.end));
    assert_ok(CALL(device, event_destroy, trip.end));
    assert_ok(CALL(device, stream_destroy, trip.stream));
    trip.end = NULL;
    trip.stream = NULL;
    assert_ok(CALL(device, copy_to_host, host, trip.memory, BYTES, NULL));
    assert_ok(CALL(device, stream_synchronize, NULL));
    assert_int_equal(host[0], 0);
    finish_cleanly(&trip);
}

static void an_event_that_has_happened_may_still_be_waited_for(void **state) {
    (void)state;
    tour trip = make_lazily();
    for (int i = 0; i < 3; i++) {
        assert_ok(CALL(trip.device, event_record, trip.end, trip.stream));
        assert_ok(CALL(trip.device, stream_wait_event, NULL, trip.end));
        assert_ok(CALL(trip.device, event_synchronize, trip.end));
    }
    finish_cleanly(&trip);
}

static void an_event_is_done_until_it_is_recorded_and_time_never_runs_backward(void **state) {
    (void)state;
    tour trip = make_lazily();
    ebb_driver *device = trip.device;
    assert_ok(CALL(device, stream_wait_event, NULL, trip.start));
    assert_ok(CALL(device, event_synchronize, trip.start));
    assert_ok(CALL(device, event_query, trip.start, &trip.done));
    assert_true(trip.done);
    assert_ok(CALL(device, event_record, trip.end, trip.stream));
    standin_busy(trip.stream, 1000);
    assert_ok(CALL(device, event_record, trip.start, trip.stream));
    assert_ok(CALL(device, event_query, trip.start, &trip.done));
    assert_false(trip.done || standin_thread_has_error());
    assert_ok(CALL(device, event_synchronize, trip.start));
    trip.elapsed_ns = 1;
    assert_ok(CALL(device, event_elapsed, trip.start, trip.end, &trip.elapsed_ns));
    assert_int_equal(trip.elapsed_ns, 0);
    finish_cleanly(&trip);
}

static void the_drivers_events_are_as_many_as_the_host_is_ahead(void **state) {
    (void)state;
    const uint64_t lead = 5;
    tour trip = make_lazily();
    for (uint64_t i = 1; i <= 40 * lead; i++) {
        assert_ok(CALL(trip.device, event_record, trip.end, trip.stream));
        assert_ok(CALL(trip.device, stream_wait_event, NULL, trip.end));
        assert_ok(i % lead ? EBB_OK : CALL(trip.device, stream_synchronize, NULL));
    }
    assert_in_range(standin_calls(named("cuEventCreate")), 2, 2 * lead + 2);
    finish_cleanly(&trip);
}

static void *order_often(void *argument) {
    tour *trip = argument;
    ebb_error first = {0};
    for (int i = 0; i < 100; i++) {
        ebb_error_keep(&first, CALL(trip->device, event_record, trip->end, trip->stream));
        ebb_error_keep(&first, CALL(trip->device, stream_wait_event, NULL, trip->end));
        ebb_error_keep(&first, CALL(trip->device, event_synchronize, trip->end));
    }
    trip->status = first.status;
    return NULL;
}

static void threads_may_share_an_event(void **state) {
    (void)state;
    tour trip = make_lazily();
    tour other = trip;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, order_often, &other), 0);
    order_often(&trip);
    pthread_join(thread, NULL);
    assert_ok(trip.status);
    assert_ok(other.status);
    finish_cleanly(&trip);
}

static void the_link_is_measured_or_the_failure_is_named(void **state) {
    (void)state;
    ebb_link_rates rates;
    for (uint64_t nth = 1;; nth++) {
        ebb_driver *device =
            open_standin((standin_options){.schedule = STANDIN_LAZY, .link_bytes_per_s = 1000000});
        ebb_error first = {0};
        standin_fail(NULL, nth, EBB_CUDA_ERROR_UNKNOWN);
        ebb_error_keep(&first, ebb_device_measure_link(device, 8 * BYTES, &rates));
        ebb_error_keep(&first, device->table->close(device));
        if (!standin_failed_call()) {
            assert_ok(first.status);
            break;
        }
        assert_fails(ebb_error_raise(&first), EBB_IO, standin_failed_call());
    }
    assert_in_range((uint64_t)rates.to_host_bytes_per_s, 999990, 1000010);
    assert_in_range((uint64_t)rates.to_device_bytes_per_s, 999990, 1000010);
    assert_nothing_is_left();
}

static void *visit_on_this_thread(void *argument) {
    tour *trip = argument;
    trip->status = visit_all(trip);
    trip->done &= !standin_thread_has_error();
    return NULL;
}

static void a_thread_with_no_context_may_call(void **state) {
    (void)state;
    tour trip = {.device = open_standin((standin_options){0}), .status = EBB_INVALID};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, visit_on_this_thread, &trip), 0);
    pthread_join(thread, NULL);
    assert_ok(trip.status);
    assert_true(trip.done);
    assert_ok(trip.device->table->close(trip.device));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_make_the_round_trip_and_nothing_is_left),
        cmocka_unit_test(every_driver_call_can_fail_and_is_named),
        cmocka_unit_test(every_allocation_of_a_back_end_can_fail),
        cmocka_unit_test(refusals_have_a_status_of_their_own),
        cmocka_unit_test(what_is_missing_is_said),
        cmocka_unit_test(a_frameworks_library_leads_to_its_driver_and_listing_starts_no_context),
        cmocka_unit_test(a_wait_outlives_its_events_next_recording_and_the_event_and_its_stream),
        cmocka_unit_test(an_event_that_has_happened_may_still_be_waited_for),
        cmocka_unit_test(an_event_is_done_until_it_is_recorded_and_time_never_runs_backward),
        cmocka_unit_test(the_drivers_events_are_as_many_as_the_host_is_ahead),
        cmocka_unit_test(threads_may_share_an_event),
        cmocka_unit_test(the_link_is_measured_or_the_failure_is_named),
        cmocka_unit_test(a_thread_with_no_context_may_call),
    };
    const struct CMUnitTest of_cuda[] = {
        cmocka_unit_test(an_error_that_the_driver_cannot_describe_has_its_number),
    };
    const struct CMUnitTest of_acl[] = {
        cmocka_unit_test(acl_joins_only_the_current_context),
        cmocka_unit_test(acl_pins_and_maps_only_where_it_may),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    failures += tested_vendor() == CUDA ? cmocka_run_group_tests(of_cuda, NULL, NULL) : 0;
    failures += tested_vendor() == ACL ? cmocka_run_group_tests(of_acl, NULL, NULL) : 0;
    return failures;
}
