#include "driver/cuda_driver.h"

#include <dlfcn.h>

#include "base/error.h"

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

ebb_status ebb_cuda_check(const ebb_cuda_driver *driver, const char *call, ebb_cu_result result) {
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
    if (ebb_cuda_check(driver, "cuInit", result) != EBB_OK) {
        return ebb_fail(EBB_UNSUPPORTED, "no CUDA device can be used: %s", ebb_last_error());
    }
    return EBB_OK;
}

ebb_status ebb_cuda_driver_load(const char *library, ebb_cuda_driver *driver) {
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
