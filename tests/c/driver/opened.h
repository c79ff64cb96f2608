/* For tests: a real back end, opened on a fresh stand-in. STANDIN_BACK_END says which. */
#ifndef EBB_TESTS_OPENED_H
#define EBB_TESTS_OPENED_H

#include "driver/driver.h"
#include "standin.h"
#include "testing.h"

#define CALL(device, function, ...) (device)->table->function((device), __VA_ARGS__)

typedef enum vendor {
    CUDA,
    HIP,
    ACL
} vendor;

/* What the library takes Linux to be. */
extern const char *kernel_release;

vendor tested_vendor(void);
ebb_driver_name driver_in(const char *library);

/* The tested vendor's counterpart of a call of CUDA's, and whether `call` is that. */
const char *named(const char *cuda_call);
bool is_call(const char *call, const char *cuda_call);

/* The thread then turns to another device, so that each call has to switch and switch back. */
ebb_status open_and_move_on(ebb_driver **device);
bool thread_is_as_it_was(void);

static inline ebb_driver *open_standin(standin_options options) {
    ebb_driver *device = NULL;
    standin_configure(&options);
    assert_ok(open_and_move_on(&device));
    return device;
}

static inline standin_counts counts_now(void) {
    standin_counts counts;
    standin_count(&counts);
    return counts;
}

static inline void assert_no_violation(void) {
    if (standin_violation()) {
        fail_msg("%s", standin_violation());
    }
}

static inline void assert_violation(const char *words) {
    const char *found = standin_violation();
    if (!found || !strstr(found, words)) {
        fail_msg("wanted a violation with '%s', got: %s", words, found ? found : "none");
    }
}

#endif
