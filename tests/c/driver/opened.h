/* For tests: the real back end, opened on a fresh stand-in. */
#ifndef EBB_TESTS_OPENED_H
#define EBB_TESTS_OPENED_H

#include "driver/driver.h"
#include "standin.h"
#include "testing.h"

#define CALL(device, function, ...) (device)->table->function((device), __VA_ARGS__)

static inline ebb_driver *open_standin(standin_options options) {
    ebb_driver *device = NULL;
    standin_configure(&options);
    assert_ok(ebb_cuda_open(EBB_STANDIN_PATH, 0, &device));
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
