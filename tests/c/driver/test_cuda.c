/* The CUDA back end, on the stand-in: that it works, and how each of the driver's calls fails. */
#include <pthread.h>

#include "base/error.h"
#include "driver/cuda_driver.h"
#include "driver/link.h"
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
    bool done;
    ebb_status status;
} tour;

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

static ebb_status destroy_all(tour *trip) {
    ebb_driver *device = trip->device;
    EBB_TRY(CALL(device, host_unpin, host));
    EBB_TRY(CALL(device, memory_free, trip->memory));
    EBB_TRY(CALL(device, event_destroy, trip->start));
    EBB_TRY(CALL(device, event_destroy, trip->end));
    return CALL(device, stream_destroy, trip->stream);
}

static ebb_status visit_all(tour *trip) {
    EBB_TRY(make_all(trip));
    EBB_TRY(use_all(trip));
    return destroy_all(trip);
}

/* Calls every function of the interface, and stops at the first failure. */
static ebb_status take_tour(tour *trip) {
    ebb_error first = {0};
    *trip = (tour){0};
    EBB_TRY(ebb_cuda_open(EBB_STANDIN_PATH, 0, &trip->device));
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
        standin_counts left = counts_now();
        assert_int_equal(left.device_bytes + left.pinned_bytes + left.streams + left.events +
                             left.context_holds,
                         0);
        assert_int_equal(standin_context_depth(), 0);
        assert_no_violation();
    }
}

static void every_driver_call_can_fail_and_is_named(void **state) {
    (void)state;
    tour trip;
    standin_configure(&(standin_options){.schedule = STANDIN_LAZY});
    assert_ok(take_tour(&trip));
#define WAS_CALLED(name, ...) assert_true(standin_calls(#name) > 0 || strstr(#name, "cuGetError"));
    EBB_CUDA_CALLS(WAS_CALLED)

    uint64_t calls = standin_calls(NULL);
    for (uint64_t nth = 1; nth <= calls; nth++) {
        standin_configure(&(standin_options){.schedule = STANDIN_LAZY});
        standin_fail(NULL, nth, EBB_CUDA_ERROR_ILLEGAL_ADDRESS);
        ebb_status status = take_tour(&trip);
        const char *call = standin_failed_call();
        assert_non_null(call);
        assert_fails(status, strcmp(call, "cuInit") == 0 ? EBB_UNSUPPORTED : EBB_IO, call);
        assert_non_null(strstr(ebb_last_error(), "CUDA_ERROR_ILLEGAL_ADDRESS"));
        assert_int_equal(standin_context_depth(), strcmp(call, "cuCtxPopCurrent") == 0);
        assert_int_equal(counts_now().context_holds,
                         strcmp(call, "cuDevicePrimaryCtxRelease") == 0);
    }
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
    ebb_driver *device =
        open_standin((standin_options){.pin_limit_bytes = BYTES / 2, .cannot_map = true});
    ebb_device_address mapped = 0;
    assert_false(device->facts.maps_host_memory);
    assert_fails(CALL(device, host_pin, host, BYTES), EBB_NO_MEMORY, "cuMemHostRegister");
    standin_fail("cuMemHostRegister", 1, EBB_CUDA_ERROR_NOT_SUPPORTED);
    assert_fails(CALL(device, host_pin, host, BYTES / 2), EBB_UNSUPPORTED, "NOT_SUPPORTED");
    assert_ok(CALL(device, host_pin, host, BYTES / 2));
    assert_fails(CALL(device, host_map, host, &mapped), EBB_IO, "cuMemHostGetDevicePointer");
    assert_ok(device->table->close(device));
}

static void what_is_missing_is_said(void **state) {
    (void)state;
    ebb_driver *device = NULL;
    int count = 1;
    assert_fails(ebb_cuda_open("/nonexistent/libcuda.so.1", 0, &device), EBB_UNSUPPORTED,
                 "no CUDA driver: /nonexistent/libcuda.so.1");
    assert_fails(ebb_cuda_open("libm.so.6", 0, &device), EBB_UNSUPPORTED, "CUDA 11 or later");
    standin_configure(&(standin_options){.no_device = true});
    assert_fails(ebb_cuda_list(EBB_STANDIN_PATH, NULL, 0, &count), EBB_UNSUPPORTED,
                 "no CUDA device");
    assert_int_equal(count, 0);
    standin_configure(&(standin_options){0});
    assert_fails(ebb_cuda_open(EBB_STANDIN_PATH, 1, &device), EBB_UNSUPPORTED,
                 "number 1: the driver sees 1");
    assert_null(device);
}

static void listing_starts_no_context(void **state) {
    (void)state;
    ebb_device_facts facts;
    int count = 0;
    standin_configure(&(standin_options){.memory_bytes = 12345});
    assert_ok(ebb_cuda_list(EBB_STANDIN_PATH, &facts, 1, &count));
    assert_int_equal(count, 1);
    assert_string_equal(facts.name, "Stand-in");
    assert_int_equal(facts.memory_bytes, 12345);
    assert_int_equal(facts.driver_version, 12040);
    assert_true(facts.maps_host_memory);
    assert_int_equal(standin_calls("cuDevicePrimaryCtxRetain"), 0);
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
    standin_counts left = counts_now();
    assert_int_equal(left.device_bytes + left.pinned_bytes + left.streams + left.events, 0);
    assert_no_violation();
}

static void *visit_on_this_thread(void *argument) {
    tour *trip = argument;
    trip->status = visit_all(trip);
    return NULL;
}

static void a_thread_with_no_context_may_call(void **state) {
    (void)state;
    tour trip = {.device = open_standin((standin_options){0}), .status = EBB_INVALID};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, visit_on_this_thread, &trip), 0);
    pthread_join(thread, NULL);
    assert_ok(trip.status);
    assert_ok(trip.device->table->close(trip.device));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_make_the_round_trip_and_nothing_is_left),
        cmocka_unit_test(every_driver_call_can_fail_and_is_named),
        cmocka_unit_test(an_error_that_the_driver_cannot_describe_has_its_number),
        cmocka_unit_test(refusals_have_a_status_of_their_own),
        cmocka_unit_test(what_is_missing_is_said),
        cmocka_unit_test(listing_starts_no_context),
        cmocka_unit_test(the_link_is_measured_or_the_failure_is_named),
        cmocka_unit_test(a_thread_with_no_context_may_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
