/* The device interface on Huawei's ACL runtime, for Ascend. The framework owns the device: it has
 * started the runtime and made the context, and the thread that opens is in that context. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "driver/acl_runtime.h"
#include "driver/back_end.h"
#include "os/kernel.h"

#define MEMBER(result, name, ...) ebb_##name *(name);
typedef struct acl_device {
    ebb_driver device;
    EBB_ACL_CALLS(MEMBER)
    void *context;
    /* Going back to the thread's own context comes after a call's work, which cannot be taken back.
     * So a failure to go back is reported by the next call, before that does anything. */
    _Atomic int failure_to_leave;
} acl_device;

static acl_device *acl_of(ebb_driver *device) {
    return (acl_device *)device;
}

static ebb_status status_of(int result) {
    switch (result) {
    case EBB_ACL_ERROR_BAD_ALLOC:
    case EBB_ACL_ERROR_RT_MEMORY_ALLOCATION:
        return EBB_NO_MEMORY;
    case EBB_ACL_ERROR_API_NOT_SUPPORT:
    case EBB_ACL_ERROR_FEATURE_UNSUPPORTED:
    case EBB_ACL_ERROR_RT_FEATURE_NOT_SUPPORT:
        return EBB_UNSUPPORTED;
    default:
        return EBB_IO;
    }
}

/* ACL keeps a thread's last error and its words, which torch_npu would report with its own next
 * failure. Asking for them clears them. The words may be NULL. */
static const char *take_error(const acl_device *acl) {
    (void)acl->aclrtGetLastError(EBB_ACL_RT_THREAD_LEVEL);
    return acl->aclGetRecentErrMsg();
}

/* Turns the result of the runtime's function `call` into a status, with a message if it failed. */
static ebb_status check(const acl_device *acl, const char *call, int result) {
    if (result == EBB_ACL_SUCCESS) {
        return EBB_OK;
    }
    const char *words = take_error(acl);
    return ebb_fail(status_of(result), "the ACL driver's %s failed with error %d%s%.400s", call,
                    result, words ? ": " : "", words ? words : "");
}

/* The same for a call to which the error `answer` is no failure. */
static ebb_status check_but(const acl_device *acl, const char *call, int result, int answer) {
    if (result == answer) {
        (void)take_error(acl);
        return EBB_OK;
    }
    return check(acl, call, result);
}

#define CALL(acl, name, ...) check((acl), #name, (acl)->name(__VA_ARGS__))
#define CALL_BUT(acl, answer, name, ...) check_but((acl), #name, (acl)->name(__VA_ARGS__), (answer))

static ebb_status enter(acl_device *acl, void **before) {
    int earlier = atomic_exchange(&acl->failure_to_leave, EBB_ACL_SUCCESS);
    EBB_TRY(check(acl, "aclrtSetCurrentContext", earlier));
    EBB_TRY(CALL_BUT(acl, EBB_ACL_ERROR_RT_CONTEXT_NULL, aclrtGetCurrentContext, before));
    return *before == acl->context ? EBB_OK : CALL(acl, aclrtSetCurrentContext, acl->context);
}

/* A thread that had no context keeps this one, since ACL has no call that takes it away. */
static ebb_status leave(acl_device *acl, void *before, ebb_status status) {
    if (before && before != acl->context) {
        int leaving = acl->aclrtSetCurrentContext(before);
        if (leaving != EBB_ACL_SUCCESS) {
            (void)take_error(acl);
            atomic_store(&acl->failure_to_leave, leaving);
        }
    }
    return status;
}

#define RETURN_IN_CONTEXT(device, name, ...) \
    void *before = NULL;                     \
    EBB_TRY(enter(acl_of(device), &before)); \
    return leave(acl_of(device), before, CALL(acl_of(device), name, __VA_ARGS__))

static void *pointer(ebb_device_address address) {
    return (void *)(uintptr_t)address;
}

static ebb_status stream_create(ebb_driver *device, ebb_device_stream *stream) {
    void *made = NULL;
    void *before = NULL;
    EBB_TRY(enter(acl_of(device), &before));
    ebb_status status = CALL(acl_of(device), aclrtCreateStream, &made);
    *stream = status == EBB_OK ? made : NULL;
    return leave(acl_of(device), before, status);
}

static ebb_status stream_destroy(ebb_driver *device, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, aclrtDestroyStream, stream);
}

static ebb_status stream_wait_event(ebb_driver *device, ebb_device_stream stream,
                                    ebb_device_event event) {
    RETURN_IN_CONTEXT(device, aclrtStreamWaitEvent, stream, event);
}

static ebb_status stream_synchronize(ebb_driver *device, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, aclrtSynchronizeStream, stream);
}

/* Only an event from this call can be recorded again without a reset. */
static ebb_status event_create(ebb_driver *device, bool timed, ebb_device_event *event) {
    void *made = NULL;
    void *before = NULL;
    EBB_TRY(enter(acl_of(device), &before));
    uint32_t flags = EBB_ACL_EVENT_SYNC | (timed ? EBB_ACL_EVENT_TIME_LINE : 0);
    ebb_status status = CALL(acl_of(device), aclrtCreateEventExWithFlag, &made, flags);
    *event = status == EBB_OK ? made : NULL;
    return leave(acl_of(device), before, status);
}

static ebb_status event_destroy(ebb_driver *device, ebb_device_event event) {
    RETURN_IN_CONTEXT(device, aclrtDestroyEvent, event);
}

static ebb_status event_record(ebb_driver *device, ebb_device_event event,
                               ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, aclrtRecordEvent, event, stream);
}

static ebb_status event_query(ebb_driver *device, ebb_device_event event, bool *done) {
    unsigned int found = 0;
    void *before = NULL;
    *done = false;
    EBB_TRY(enter(acl_of(device), &before));
    ebb_status status = CALL(acl_of(device), aclrtQueryEventStatus, event, &found);
    *done = status == EBB_OK && found == EBB_ACL_EVENT_RECORDED_STATUS_COMPLETE;
    return leave(acl_of(device), before, status);
}

static ebb_status event_synchronize(ebb_driver *device, ebb_device_event event) {
    RETURN_IN_CONTEXT(device, aclrtSynchronizeEvent, event);
}

static ebb_status event_elapsed(ebb_driver *device, ebb_device_event start, ebb_device_event end,
                                uint64_t *elapsed_ns) {
    float milliseconds = 0;
    void *before = NULL;
    EBB_TRY(enter(acl_of(device), &before));
    ebb_status status = CALL_BUT(acl_of(device), EBB_ACL_ERROR_RT_EVENT_TIMESTAMP_REVERSAL,
                                 aclrtEventElapsedTime, &milliseconds, start, end);
    *elapsed_ns = ebb_ns_of_ms(milliseconds);
    return leave(acl_of(device), before, status);
}

static ebb_status copy_to_host(ebb_driver *device, void *to, ebb_device_address from,
                               size_t size_bytes, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, aclrtMemcpyAsync, to, size_bytes, pointer(from), size_bytes,
                      EBB_ACL_MEMCPY_DEVICE_TO_HOST, stream);
}

static ebb_status copy_to_device(ebb_driver *device, ebb_device_address to, const void *from,
                                 size_t size_bytes, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, aclrtMemcpyAsync, pointer(to), size_bytes, from, size_bytes,
                      EBB_ACL_MEMCPY_HOST_TO_DEVICE, stream);
}

static ebb_status fill_zeros(ebb_driver *device, ebb_device_address to, size_t size_bytes,
                             ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, aclrtMemsetAsync, pointer(to), size_bytes, 0, size_bytes, stream);
}

/* By ACL's manual, registering ordinary memory on an older kernel makes the device fault. */
static bool may_pin(void) {
    return ebb_os_kernel_is_after(5, 10);
}

static ebb_status host_pin(ebb_driver *device, void *address, size_t size_bytes) {
    if (!may_pin()) {
        return ebb_fail(EBB_UNSUPPORTED, "the ACL driver's aclrtHostRegisterV2 can pin ordinary "
                                         "memory only on Linux 5.11 or later");
    }
    uint32_t mapped = device->facts.maps_host_memory ? EBB_ACL_HOST_REG_MAPPED : 0;
    RETURN_IN_CONTEXT(device, aclrtHostRegisterV2, address, size_bytes,
                      EBB_ACL_HOST_REG_PINNED | mapped);
}

static ebb_status host_unpin(ebb_driver *device, void *address) {
    RETURN_IN_CONTEXT(device, aclrtHostUnregister, address);
}

static ebb_status host_map(ebb_driver *device, void *address, ebb_device_address *mapped) {
    void *found = NULL;
    void *before = NULL;
    EBB_TRY(enter(acl_of(device), &before));
    ebb_status status = CALL(acl_of(device), aclrtHostGetDevicePointer, address, &found, 0);
    *mapped = status == EBB_OK ? (uintptr_t)found : 0;
    return leave(acl_of(device), before, status);
}

static ebb_status memory_allocate(ebb_driver *device, size_t size_bytes,
                                  ebb_device_address *address) {
    void *made = NULL;
    void *before = NULL;
    EBB_TRY(enter(acl_of(device), &before));
    ebb_status status =
        CALL(acl_of(device), aclrtMalloc, &made, size_bytes, EBB_ACL_MEM_MALLOC_HUGE_FIRST);
    *address = status == EBB_OK ? (uintptr_t)made : 0;
    return leave(acl_of(device), before, status);
}

static ebb_status memory_free(ebb_driver *device, ebb_device_address address) {
    RETURN_IN_CONTEXT(device, aclrtFree, pointer(address));
}

static ebb_status close_device(ebb_driver *device) {
    acl_device *acl = acl_of(device);
    ebb_status status = check(acl, "aclrtSetCurrentContext", acl->failure_to_leave);
    free(acl);
    return status;
}

static const ebb_driver_table acl_table = EBB_DRIVER_TABLE;

static ebb_status start(ebb_driver *state, const char *library, int *count) {
    (void)library;
    uint32_t found = 0;
    if (CALL(acl_of(state), aclrtGetDeviceCount, &found) != EBB_OK) {
        return ebb_fail(EBB_UNSUPPORTED, "no ACL device can be used: %s", ebb_last_error());
    }
    *count = (int)found;
    return EBB_OK;
}

static ebb_status is_current(const acl_device *acl, int ordinal, bool *found) {
    int32_t current = -1;
    EBB_TRY(CALL_BUT(acl, EBB_ACL_ERROR_RT_CONTEXT_NULL, aclrtGetDevice, &current));
    *found = current == ordinal;
    return EBB_OK;
}

/* Only a context tells of its device's memory. The vector cores are what would use mapped RAM. */
static ebb_status describe(ebb_driver *state, ebb_device_facts *facts) {
    const acl_device *acl = acl_of(state);
    const char *name = acl->aclrtGetSocName();
    (void)snprintf(facts->name, sizeof facts->name, "%s", name ? name : "Ascend");
    bool has_context = false;
    EBB_TRY(is_current(acl, facts->ordinal, &has_context));
    if (!has_context) {
        return EBB_OK;
    }
    size_t free_bytes = 0;
    size_t memory_bytes = 0;
    unsigned int maps = 0;
    EBB_TRY(CALL(acl, aclrtGetMemInfo, EBB_ACL_HBM_MEM, &free_bytes, &memory_bytes));
    ebb_status asked = CALL(acl, aclrtHostMemMapCapabilities, (uint32_t)facts->ordinal,
                            EBB_ACL_RT_HAC_TYPE_AIV, &maps);
    facts->memory_bytes = memory_bytes;
    facts->maps_host_memory = maps == EBB_ACL_RT_HOST_MEM_MAP_SUPPORTED && may_pin();
    return asked == EBB_UNSUPPORTED ? EBB_OK : asked;
}

static ebb_status join(ebb_driver *state) {
    acl_device *acl = acl_of(state);
    bool has_context = false;
    EBB_TRY(is_current(acl, state->facts.ordinal, &has_context));
    if (!has_context) {
        return ebb_fail(EBB_UNSUPPORTED, "ACL device %d is not this thread's current device",
                        state->facts.ordinal);
    }
    return CALL(acl, aclrtGetCurrentContext, &acl->context);
}

#define SYMBOL(result, name, ...) {#name, offsetof(acl_device, name)},
static const ebb_symbol SYMBOLS[] = {EBB_ACL_CALLS(SYMBOL){0}};

const ebb_back_end ebb_acl = {.name = "ACL",
                              .library = "libascendcl.so",
                              .oldest = "CANN 9",
                              .symbols = SYMBOLS,
                              .state_bytes = sizeof(acl_device),
                              .table = &acl_table,
                              .needs_retiring = true,
                              .start = start,
                              .describe = describe,
                              .join = join};
