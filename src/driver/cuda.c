/* The device interface on NVIDIA's driver API. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "driver/cuda_driver.h"
#include "driver/driver.h"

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

/* Keeps the name of a missing symbol in `missing`. */
static void *find(void *library, const char *symbol, const char **missing) {
    void *function = dlsym(library, symbol);
    if (!function) {
        *missing = symbol;
    }
    return function;
}

static ebb_status start(const ebb_cuda_driver *driver, const char *file) {
    ebb_cu_result result = driver->cuInit(0);
    if (result == EBB_CUDA_ERROR_STUB_LIBRARY) {
        return ebb_fail(EBB_UNSUPPORTED,
                        "no CUDA driver: %s is the toolkit's stub, which only serves for linking",
                        file);
    }
    if (check(driver, "cuInit", result) != EBB_OK) {
        return ebb_fail(EBB_UNSUPPORTED, "no CUDA device can be used: %s", ebb_last_error());
    }
    return EBB_OK;
}

static ebb_status load_driver(const char *library, ebb_cuda_driver *driver) {
    const char *file = library ? library : "libcuda.so.1";
    /* It is never closed, since it may have started threads. Loading it again is cheap. */
    void *loaded = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!loaded) {
        return ebb_fail(EBB_UNSUPPORTED, "no CUDA driver: %s", dlerror());
    }
    const char *missing = NULL;
#define FIND(name, suffix, ...) driver->name = (ebb_##name *)find(loaded, #name #suffix, &missing);
    EBB_CUDA_CALLS(FIND)
#undef FIND
    if (missing) {
        return ebb_fail(EBB_UNSUPPORTED,
                        "the CUDA driver %s has no %s: it must be for CUDA 11 or later", file,
                        missing);
    }
    return start(driver, file);
}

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
    *elapsed_ns = milliseconds > 0 ? (uint64_t)((double)milliseconds * 1e6) : 0;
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

static const ebb_driver_table cuda_table = {
    .close = close_device,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_wait_event = stream_wait_event,
    .stream_synchronize = stream_synchronize,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .event_synchronize = event_synchronize,
    .event_elapsed = event_elapsed,
    .copy_to_host = copy_to_host,
    .copy_to_device = copy_to_device,
    .fill_zeros = fill_zeros,
    .host_pin = host_pin,
    .host_unpin = host_unpin,
    .host_map = host_map,
    .memory_allocate = memory_allocate,
    .memory_free = memory_free,
};

static ebb_status describe(const ebb_cuda_driver *driver, int ordinal, int *handle,
                           ebb_device_facts *facts) {
    size_t memory_bytes = 0;
    int maps = 0;
    *facts = (ebb_device_facts){.ordinal = ordinal};
    EBB_TRY(CALL(driver, cuDriverGetVersion, &facts->driver_version));
    EBB_TRY(CALL(driver, cuDeviceGet, handle, ordinal));
    EBB_TRY(CALL(driver, cuDeviceGetName, facts->name, (int)sizeof facts->name - 1, *handle));
    EBB_TRY(CALL(driver, cuDeviceTotalMem, &memory_bytes, *handle));
    EBB_TRY(CALL(driver, cuDeviceGetAttribute, &maps, EBB_CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
                 *handle));
    facts->memory_bytes = memory_bytes;
    facts->maps_host_memory = maps != 0;
    return EBB_OK;
}

ebb_status ebb_cuda_list(const char *library, ebb_device_facts *facts, int capacity, int *count) {
    ebb_cuda_driver driver;
    *count = 0;
    EBB_TRY(load_driver(library, &driver));
    EBB_TRY(CALL(&driver, cuDeviceGetCount, count));
    for (int ordinal = 0; ordinal < *count && ordinal < capacity; ordinal++) {
        int handle = 0;
        EBB_TRY(describe(&driver, ordinal, &handle, &facts[ordinal]));
    }
    return EBB_OK;
}

static ebb_status join(cuda_device *cuda, const char *library, int ordinal) {
    int count = 0;
    EBB_TRY(load_driver(library, &cuda->driver));
    EBB_TRY(CALL(&cuda->driver, cuDeviceGetCount, &count));
    if (ordinal < 0 || ordinal >= count) {
        return ebb_fail(EBB_UNSUPPORTED, "no CUDA device has the number %d: the driver sees %d",
                        ordinal, count);
    }
    EBB_TRY(describe(&cuda->driver, ordinal, &cuda->handle, &cuda->device.facts));
    return CALL(&cuda->driver, cuDevicePrimaryCtxRetain, &cuda->context, cuda->handle);
}

ebb_status ebb_cuda_open(const char *library, int ordinal, ebb_driver **device) {
    *device = NULL;
    cuda_device *cuda = calloc(1, sizeof *cuda);
    if (!cuda) {
        return ebb_out_of_memory("a device");
    }
    ebb_status status = join(cuda, library, ordinal);
    if (status != EBB_OK) {
        free(cuda);
        return status;
    }
    cuda->device.table = &cuda_table;
    *device = &cuda->device;
    return EBB_OK;
}
