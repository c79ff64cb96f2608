/* The device interface on AMD's HIP runtime. */
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "driver/back_end.h"
#include "driver/hip_runtime.h"

#define MEMBER(result, name, ...) ebb_##name *(name);
typedef struct hip_device {
    ebb_driver device;
    EBB_HIP_CALLS(MEMBER)
    /* Going back to the thread's own device comes after a call's work, which cannot be taken back.
     * So a failure to go back is reported by the next call, before that does anything. */
    _Atomic ebb_hip_result failure_to_leave;
} hip_device;

static hip_device *hip_of(ebb_driver *device) {
    return (hip_device *)device;
}

/* HIP keeps a thread's last error, which PyTorch would take for that of its next kernel. */
static ebb_hip_result cleared(const hip_device *hip, ebb_hip_result result) {
    if (result != EBB_hipSuccess) {
        (void)hip->hipGetLastError();
    }
    return result;
}

/* Turns the result of the runtime's function `call` into a status, with a message if it failed. */
static ebb_status check(const hip_device *hip, const char *call, ebb_hip_result result) {
    if (result == EBB_hipSuccess) {
        return EBB_OK;
    }
    ebb_status status = result == EBB_hipErrorOutOfMemory    ? EBB_NO_MEMORY
                        : result == EBB_hipErrorNotSupported ? EBB_UNSUPPORTED
                                                             : EBB_IO;
    return ebb_fail(status, "the HIP driver's %s failed: %s (%s)", call,
                    hip->hipGetErrorString(result), hip->hipGetErrorName(result));
}

#define CALL(hip, name, ...) check((hip), #name, cleared((hip), (hip)->name(__VA_ARGS__)))

/* HIP deprecates contexts: a thread has a current device instead. */
static ebb_status enter(hip_device *hip, int *before) {
    int ours = hip->device.facts.ordinal;
    EBB_TRY(check(hip, "hipSetDevice", atomic_exchange(&hip->failure_to_leave, EBB_hipSuccess)));
    EBB_TRY(CALL(hip, hipGetDevice, before));
    return *before == ours ? EBB_OK : CALL(hip, hipSetDevice, ours);
}

static ebb_status leave(hip_device *hip, int before, const char *call, ebb_hip_result result) {
    (void)cleared(hip, result);
    if (before != hip->device.facts.ordinal) {
        ebb_hip_result leaving = cleared(hip, hip->hipSetDevice(before));
        if (leaving != EBB_hipSuccess) {
            atomic_store(&hip->failure_to_leave, leaving);
        }
    }
    return check(hip, call, result);
}

#define RETURN_ON_DEVICE(device, name, ...)  \
    int before = 0;                          \
    EBB_TRY(enter(hip_of(device), &before)); \
    return leave(hip_of(device), before, #name, hip_of(device)->name(__VA_ARGS__))

static void *pointer(ebb_device_address address) {
    return (void *)(uintptr_t)address;
}

static ebb_status stream_create(ebb_driver *device, ebb_device_stream *stream) {
    ebb_hip_stream made = NULL;
    int before = 0;
    EBB_TRY(enter(hip_of(device), &before));
    ebb_hip_result result =
        hip_of(device)->hipStreamCreateWithFlags(&made, EBB_hipStreamNonBlocking);
    *stream = result == EBB_hipSuccess ? (ebb_device_stream)made : NULL;
    return leave(hip_of(device), before, "hipStreamCreateWithFlags", result);
}

static ebb_status stream_destroy(ebb_driver *device, ebb_device_stream stream) {
    RETURN_ON_DEVICE(device, hipStreamDestroy, (ebb_hip_stream)stream);
}

static ebb_status stream_wait_event(ebb_driver *device, ebb_device_stream stream,
                                    ebb_device_event event) {
    RETURN_ON_DEVICE(device, hipStreamWaitEvent, (ebb_hip_stream)stream, (ebb_hip_event)event, 0);
}

static ebb_status stream_synchronize(ebb_driver *device, ebb_device_stream stream) {
    RETURN_ON_DEVICE(device, hipStreamSynchronize, (ebb_hip_stream)stream);
}

static ebb_status event_create(ebb_driver *device, bool timed, ebb_device_event *event) {
    ebb_hip_event made = NULL;
    int before = 0;
    EBB_TRY(enter(hip_of(device), &before));
    unsigned int flags = timed ? EBB_hipEventDefault : EBB_hipEventDisableTiming;
    ebb_hip_result result = hip_of(device)->hipEventCreateWithFlags(&made, flags);
    *event = result == EBB_hipSuccess ? (ebb_device_event)made : NULL;
    return leave(hip_of(device), before, "hipEventCreateWithFlags", result);
}

static ebb_status event_destroy(ebb_driver *device, ebb_device_event event) {
    RETURN_ON_DEVICE(device, hipEventDestroy, (ebb_hip_event)event);
}

static ebb_status event_record(ebb_driver *device, ebb_device_event event,
                               ebb_device_stream stream) {
    RETURN_ON_DEVICE(device, hipEventRecord, (ebb_hip_event)event, (ebb_hip_stream)stream);
}

static ebb_status event_query(ebb_driver *device, ebb_device_event event, bool *done) {
    hip_device *hip = hip_of(device);
    int before = 0;
    *done = false;
    EBB_TRY(enter(hip, &before));
    ebb_hip_result result = cleared(hip, hip->hipEventQuery((ebb_hip_event)event));
    *done = result == EBB_hipSuccess;
    return leave(hip, before, "hipEventQuery",
                 result == EBB_hipErrorNotReady ? EBB_hipSuccess : result);
}

static ebb_status event_synchronize(ebb_driver *device, ebb_device_event event) {
    RETURN_ON_DEVICE(device, hipEventSynchronize, (ebb_hip_event)event);
}

static ebb_status event_elapsed(ebb_driver *device, ebb_device_event start, ebb_device_event end,
                                uint64_t *elapsed_ns) {
    float milliseconds = 0;
    int before = 0;
    EBB_TRY(enter(hip_of(device), &before));
    ebb_hip_result result = hip_of(device)->hipEventElapsedTime(&milliseconds, (ebb_hip_event)start,
                                                                (ebb_hip_event)end);
    *elapsed_ns = ebb_ns_of_ms(milliseconds);
    return leave(hip_of(device), before, "hipEventElapsedTime", result);
}

static ebb_status copy_to_host(ebb_driver *device, void *to, ebb_device_address from,
                               size_t size_bytes, ebb_device_stream stream) {
    RETURN_ON_DEVICE(device, hipMemcpyDtoHAsync, to, pointer(from), size_bytes,
                     (ebb_hip_stream)stream);
}

static ebb_status copy_to_device(ebb_driver *device, ebb_device_address to, const void *from,
                                 size_t size_bytes, ebb_device_stream stream) {
    RETURN_ON_DEVICE(device, hipMemcpyHtoDAsync, pointer(to), from, size_bytes,
                     (ebb_hip_stream)stream);
}

static ebb_status fill_zeros(ebb_driver *device, ebb_device_address to, size_t size_bytes,
                             ebb_device_stream stream) {
    RETURN_ON_DEVICE(device, hipMemsetD8Async, pointer(to), 0, size_bytes, (ebb_hip_stream)stream);
}

static ebb_status host_pin(ebb_driver *device, void *address, size_t size_bytes) {
    RETURN_ON_DEVICE(device, hipHostRegister, address, size_bytes,
                     EBB_hipHostRegisterPortable | EBB_hipHostRegisterMapped);
}

static ebb_status host_unpin(ebb_driver *device, void *address) {
    RETURN_ON_DEVICE(device, hipHostUnregister, address);
}

static ebb_status host_map(ebb_driver *device, void *address, ebb_device_address *mapped) {
    void *found = NULL;
    int before = 0;
    EBB_TRY(enter(hip_of(device), &before));
    ebb_hip_result result = hip_of(device)->hipHostGetDevicePointer(&found, address, 0);
    *mapped = result == EBB_hipSuccess ? (uintptr_t)found : 0;
    return leave(hip_of(device), before, "hipHostGetDevicePointer", result);
}

static ebb_status memory_allocate(ebb_driver *device, size_t size_bytes,
                                  ebb_device_address *address) {
    void *made = NULL;
    int before = 0;
    EBB_TRY(enter(hip_of(device), &before));
    ebb_hip_result result = hip_of(device)->hipMalloc(&made, size_bytes);
    *address = result == EBB_hipSuccess ? (uintptr_t)made : 0;
    return leave(hip_of(device), before, "hipMalloc", result);
}

static ebb_status memory_free(ebb_driver *device, ebb_device_address address) {
    RETURN_ON_DEVICE(device, hipFree, pointer(address));
}

static ebb_status close_device(ebb_driver *device) {
    ebb_status status = check(hip_of(device), "hipSetDevice", hip_of(device)->failure_to_leave);
    free(device);
    return status;
}

static const ebb_driver_table hip_table = EBB_DRIVER_TABLE;

static ebb_status start(ebb_driver *state, const char *library, int *count) {
    (void)library;
    if (CALL(hip_of(state), hipGetDeviceCount, count) != EBB_OK) {
        *count = 0;
        return ebb_fail(EBB_UNSUPPORTED, "no HIP device can be used: %s", ebb_last_error());
    }
    return EBB_OK;
}

static ebb_status describe(ebb_driver *state, ebb_device_facts *facts) {
    const hip_device *hip = hip_of(state);
    size_t memory_bytes = 0;
    int version = 0;
    int maps = 0;
    EBB_TRY(CALL(hip, hipDriverGetVersion, &version));
    EBB_TRY(CALL(hip, hipDeviceGetName, facts->name, (int)sizeof facts->name - 1, facts->ordinal));
    EBB_TRY(CALL(hip, hipDeviceTotalMem, &memory_bytes, facts->ordinal));
    EBB_TRY(CALL(hip, hipDeviceGetAttribute, &maps, EBB_hipDeviceAttributeCanMapHostMemory,
                 facts->ordinal));
    facts->driver_version = version / 10000000 * 1000 + version / 100000 % 100 * 10;
    facts->memory_bytes = memory_bytes;
    facts->maps_host_memory = maps != 0;
    return EBB_OK;
}

#define SYMBOL(result, name, ...) {#name, offsetof(hip_device, name)},
static const ebb_symbol SYMBOLS[] = {EBB_HIP_CALLS(SYMBOL){0}};

const ebb_back_end ebb_hip = {.name = "HIP",
                              .library = "libamdhip64.so",
                              .oldest = "ROCm 6",
                              .symbols = SYMBOLS,
                              .state_bytes = sizeof(hip_device),
                              .table = &hip_table,
                              .needs_retiring = true,
                              .start = start,
                              .describe = describe};
