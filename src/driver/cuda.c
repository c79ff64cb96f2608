/* The device interface on NVIDIA's driver API. */
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "driver/back_end.h"
#include "driver/cuda_driver.h"

typedef struct cuda_device {
    ebb_driver device;
    ebb_cuda_driver driver;
    int handle;
    ebb_cu_context context;
    /* Leaving the context comes after a call's own work, which cannot be taken back. So a failure
     * to leave is reported by the next call, before that does anything. */
    _Atomic ebb_cu_result failure_to_leave;
} cuda_device;

static ebb_status status_of(ebb_cu_result result) {
    switch (result) {
    case EBB_CUDA_ERROR_OUT_OF_MEMORY:
        return EBB_NO_MEMORY;
    case EBB_CUDA_ERROR_NOT_PERMITTED:
    case EBB_CUDA_ERROR_NOT_SUPPORTED:
        return EBB_UNSUPPORTED;
    default:
        return EBB_IO;
    }
}

/* Turns the result of the driver's function `call` into a status, with a message if it failed. */
static ebb_status check(const ebb_cuda_driver *driver, const char *call, ebb_cu_result result) {
    if (result == EBB_CUDA_SUCCESS) {
        return EBB_OK;
    }
    const char *name = NULL;
    const char *words = NULL;
    if (driver->cuGetErrorName(result, &name) != EBB_CUDA_SUCCESS ||
        driver->cuGetErrorString(result, &words) != EBB_CUDA_SUCCESS) {
        return ebb_fail(status_of(result), "the CUDA driver's %s failed with error %u", call,
                        result);
    }
    return ebb_fail(status_of(result), "the CUDA driver's %s failed: %s (%s)", call, words, name);
}

#define CALL(driver, name, ...) check((driver), #name, (driver)->name(__VA_ARGS__))

static const ebb_cuda_driver *driver_of(ebb_driver *device) {
    return &((cuda_device *)device)->driver;
}

/* The context is pushed at every call: a thread that has not computed yet has none, and one that
 * has may be on another device. */
static ebb_status enter(ebb_driver *device) {
    cuda_device *cuda = (cuda_device *)device;
    ebb_cu_result earlier = atomic_exchange(&cuda->failure_to_leave, EBB_CUDA_SUCCESS);
    EBB_TRY(check(&cuda->driver, "cuCtxPopCurrent", earlier));
    return CALL(&cuda->driver, cuCtxPushCurrent, cuda->context);
}

static ebb_status leave(ebb_driver *device, const char *call, ebb_cu_result result) {
    cuda_device *cuda = (cuda_device *)device;
    ebb_cu_context left = NULL;
    ebb_cu_result leaving = cuda->driver.cuCtxPopCurrent(&left);
    if (leaving != EBB_CUDA_SUCCESS) {
        atomic_store(&cuda->failure_to_leave, leaving);
    }
    return check(&cuda->driver, call, result);
}

#define RETURN_IN_CONTEXT(device, name, ...) \
    EBB_TRY(enter(device));                  \
    return leave((device), #name, driver_of(device)->name(__VA_ARGS__))

static ebb_status stream_create(ebb_driver *device, ebb_device_stream *stream) {
    ebb_cu_stream made = NULL;
    EBB_TRY(enter(device));
    ebb_cu_result result = driver_of(device)->cuStreamCreate(&made, EBB_CU_STREAM_NON_BLOCKING);
    *stream = result == EBB_CUDA_SUCCESS ? (ebb_device_stream)made : NULL;
    return leave(device, "cuStreamCreate", result);
}

static ebb_status stream_destroy(ebb_driver *device, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, cuStreamDestroy, (ebb_cu_stream)stream);
}

static ebb_status stream_wait_event(ebb_driver *device, ebb_device_stream stream,
                                    ebb_device_event event) {
    RETURN_IN_CONTEXT(device, cuStreamWaitEvent, (ebb_cu_stream)stream, (ebb_cu_event)event, 0);
}

static ebb_status stream_synchronize(ebb_driver *device, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, cuStreamSynchronize, (ebb_cu_stream)stream);
}

static ebb_status event_create(ebb_driver *device, bool timed, ebb_device_event *event) {
    ebb_cu_event made = NULL;
    EBB_TRY(enter(device));
    unsigned int flags = timed ? EBB_CU_EVENT_DEFAULT : EBB_CU_EVENT_DISABLE_TIMING;
    ebb_cu_result result = driver_of(device)->cuEventCreate(&made, flags);
    *event = result == EBB_CUDA_SUCCESS ? (ebb_device_event)made : NULL;
    return leave(device, "cuEventCreate", result);
}

static ebb_status event_destroy(ebb_driver *device, ebb_device_event event) {
    RETURN_IN_CONTEXT(device, cuEventDestroy, (ebb_cu_event)event);
}

static ebb_status event_record(ebb_driver *device, ebb_device_event event,
                               ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, cuEventRecord, (ebb_cu_event)event, (ebb_cu_stream)stream);
}

static ebb_status event_query(ebb_driver *device, ebb_device_event event, bool *done) {
    *done = false;
    EBB_TRY(enter(device));
    ebb_cu_result result = driver_of(device)->cuEventQuery((ebb_cu_event)event);
    *done = result == EBB_CUDA_SUCCESS;
    return leave(device, "cuEventQuery",
                 result == EBB_CUDA_ERROR_NOT_READY ? EBB_CUDA_SUCCESS : result);
}

static ebb_status event_synchronize(ebb_driver *device, ebb_device_event event) {
    RETURN_IN_CONTEXT(device, cuEventSynchronize, (ebb_cu_event)event);
}

static ebb_status event_elapsed(ebb_driver *device, ebb_device_event start, ebb_device_event end,
                                uint64_t *elapsed_ns) {
    float milliseconds = 0;
    EBB_TRY(enter(device));
    ebb_cu_result result = driver_of(device)->cuEventElapsedTime(&milliseconds, (ebb_cu_event)start,
                                                                 (ebb_cu_event)end);
    *elapsed_ns = ebb_ns_of_ms(milliseconds);
    return leave(device, "cuEventElapsedTime", result);
}

static ebb_status copy_to_host(ebb_driver *device, void *to, ebb_device_address from,
                               size_t size_bytes, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, cuMemcpyDtoHAsync, to, from, size_bytes, (ebb_cu_stream)stream);
}

static ebb_status copy_to_device(ebb_driver *device, ebb_device_address to, const void *from,
                                 size_t size_bytes, ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, cuMemcpyHtoDAsync, to, from, size_bytes, (ebb_cu_stream)stream);
}

static ebb_status fill_zeros(ebb_driver *device, ebb_device_address to, size_t size_bytes,
                             ebb_device_stream stream) {
    RETURN_IN_CONTEXT(device, cuMemsetD8Async, to, 0, size_bytes, (ebb_cu_stream)stream);
}

/* A device that cannot map accepts the flag all the same, and fails in host_map(). */
static ebb_status host_pin(ebb_driver *device, void *address, size_t size_bytes) {
    RETURN_IN_CONTEXT(device, cuMemHostRegister, address, size_bytes,
                      EBB_CU_MEMHOSTREGISTER_PORTABLE | EBB_CU_MEMHOSTREGISTER_DEVICEMAP);
}

static ebb_status host_unpin(ebb_driver *device, void *address) {
    RETURN_IN_CONTEXT(device, cuMemHostUnregister, address);
}

static ebb_status host_map(ebb_driver *device, void *address, ebb_device_address *mapped) {
    ebb_cu_address found = 0;
    EBB_TRY(enter(device));
    ebb_cu_result result = driver_of(device)->cuMemHostGetDevicePointer(&found, address, 0);
    *mapped = result == EBB_CUDA_SUCCESS ? found : 0;
    return leave(device, "cuMemHostGetDevicePointer", result);
}

static ebb_status memory_allocate(ebb_driver *device, size_t size_bytes,
                                  ebb_device_address *address) {
    ebb_cu_address made = 0;
    EBB_TRY(enter(device));
    ebb_cu_result result = driver_of(device)->cuMemAlloc(&made, size_bytes);
    *address = result == EBB_CUDA_SUCCESS ? made : 0;
    return leave(device, "cuMemAlloc", result);
}

static ebb_status memory_free(ebb_driver *device, ebb_device_address address) {
    RETURN_IN_CONTEXT(device, cuMemFree, address);
}

static ebb_status close_device(ebb_driver *device) {
    cuda_device *cuda = (cuda_device *)device;
    ebb_status status = CALL(&cuda->driver, cuDevicePrimaryCtxRelease, cuda->handle);
    if (status == EBB_OK) {
        status = check(&cuda->driver, "cuCtxPopCurrent", cuda->failure_to_leave);
    }
    free(cuda);
    return status;
}

static const ebb_driver_table cuda_table = EBB_DRIVER_TABLE;

static ebb_status start(ebb_driver *state, const char *library, int *count) {
    const ebb_cuda_driver *driver = driver_of(state);
    ebb_cu_result result = driver->cuInit(0);
    if (result == EBB_CUDA_ERROR_STUB_LIBRARY) {
        return ebb_fail(EBB_UNSUPPORTED,
                        "no CUDA driver: %s is the toolkit's stub, which only serves for linking",
                        library);
    }
    if (check(driver, "cuInit", result) != EBB_OK) {
        return ebb_fail(EBB_UNSUPPORTED, "no CUDA device can be used: %s", ebb_last_error());
    }
    return CALL(driver, cuDeviceGetCount, count);
}

static ebb_status describe(ebb_driver *state, ebb_device_facts *facts) {
    const ebb_cuda_driver *driver = driver_of(state);
    int *handle = &((cuda_device *)state)->handle;
    size_t memory_bytes = 0;
    int maps = 0;
    EBB_TRY(CALL(driver, cuDriverGetVersion, &facts->driver_version));
    EBB_TRY(CALL(driver, cuDeviceGet, handle, facts->ordinal));
    EBB_TRY(CALL(driver, cuDeviceGetName, facts->name, (int)sizeof facts->name - 1, *handle));
    EBB_TRY(CALL(driver, cuDeviceTotalMem, &memory_bytes, *handle));
    EBB_TRY(CALL(driver, cuDeviceGetAttribute, &maps, EBB_CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
                 *handle));
    facts->memory_bytes = memory_bytes;
    facts->maps_host_memory = maps != 0;
    return EBB_OK;
}

/* The primary context is the one that PyTorch uses. */
static ebb_status join(ebb_driver *state) {
    cuda_device *cuda = (cuda_device *)state;
    return CALL(&cuda->driver, cuDevicePrimaryCtxRetain, &cuda->context, cuda->handle);
}

#define SYMBOL(name, suffix, ...) {#name #suffix, offsetof(cuda_device, driver.name)},
static const ebb_symbol SYMBOLS[] = {EBB_CUDA_CALLS(SYMBOL){0}};

const ebb_back_end ebb_cuda = {.name = "CUDA",
                               .library = "libcuda.so.1",
                               .oldest = "CUDA 11",
                               .symbols = SYMBOLS,
                               .state_bytes = sizeof(cuda_device),
                               .table = &cuda_table,
                               .start = start,
                               .describe = describe,
                               .join = join};
