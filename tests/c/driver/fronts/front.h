/* A front is another vendor's interface, written on top of CUDA's. It enforces that vendor's
 * stricter rules, as far as what is behind it can tell: the stand-in, or the rig's mock.
 *
 * It shows two devices. The first is the one behind it, and any work on the second is a mistake. */
#ifndef EBB_TESTS_FRONT_H
#define EBB_TESTS_FRONT_H

#include <stdbool.h>

#include "driver/acl_runtime.h"
#include "driver/cuda_driver.h"
#include "driver/hip_runtime.h"

#pragma GCC visibility push(default)
#define DECLARE_CUDA_CALL(name, suffix, ...) ebb_##name name##suffix;
#define DECLARE_CALL(result, name, ...) ebb_##name name;
EBB_CUDA_CALLS(DECLARE_CUDA_CALL)
EBB_HIP_CALLS(DECLARE_CALL)
EBB_ACL_CALLS(DECLARE_CALL)
/* For whoever plays the framework. */
int aclrtSetDevice(int32_t device);
#pragma GCC visibility pop

enum {
    FRONT_DEVICES = 2
};

/* What these drivers keep for each thread. */
typedef struct front_thread {
    int device;
    bool has_context;
    int last_error;
    bool has_words; /* about an error, which nobody has fetched */
} front_thread;

extern _Thread_local front_thread this_thread;

/* ---- What is behind a front provides these ---- */

/* They bracket a call. False if it is to give `*result`, in CUDA's terms, and do nothing. */
bool behind_begin(const char *call, ebb_cu_result *result);
void behind_end(void);

/* The rule is broken if `is_broken`. The call goes ahead all the same. */
void behind_forbid(bool is_broken, const char *breach);

/* Work is unfinished until the host has seen it end, however early it happened to run. */
bool behind_is_unrecorded(ebb_cu_event event);
bool behind_is_pending(ebb_cu_event event);
bool behind_is_awaited(ebb_cu_event event);
bool behind_is_busy(ebb_cu_stream stream);
bool behind_has_queued_work(ebb_cu_stream stream);
bool behind_is_mapped(const void *address);

static inline ebb_cu_address address_of(const void *pointer) {
    return (uintptr_t)pointer;
}

static inline void *pointer_to(ebb_cu_address address) {
    return (void *)(uintptr_t)address;
}

/* Of the one device that is really there. */
static inline int device_handle(void) {
    int handle = 0;
    (void)cuDeviceGet(&handle, 0);
    return handle;
}

#endif
