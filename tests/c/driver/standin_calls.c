/* What every call goes through, and the calls about the driver, its one device and its context. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin_internal.h"

#define DEFAULT_SETTINGS \
    { .memory_bytes = (uint64_t)1 << 30, .link_bytes_per_s = 10000000000 }

enum {
    DRIVER_VERSION = 12040,
    MOST_CALLS = 128,
    DEVICE_HANDLE = 7 /* a handle need not be its ordinal */
};

typedef struct tally {
    const char *name;
    uint64_t calls;
} tally;

typedef struct injection {
    char call[64]; /* empty for any */
    uint64_t countdown;
    ebb_cu_result result;
    bool lasts;
    const char *struck;
} injection;

pthread_mutex_t standin_lock = PTHREAD_MUTEX_INITIALIZER;
standin_options settings = DEFAULT_SETTINGS;
standin_counts counted;

static tally tallies[MOST_CALLS]; /* in the order of their first calls */
static injection injected;
static char first_violation[256];
static bool initialised;
static struct CUctx_st { char unused; } primary_context;
static _Thread_local int context_depth;

void *must_allocate(size_t size_bytes) {
    void *bytes = malloc(size_bytes);
    if (!bytes) {
        abort();
    }
    return bytes;
}

void violate(const char *format, ...) {
    if (counted.violations++ == 0) {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(first_violation, sizeof first_violation, format, arguments);
        va_end(arguments);
    }
}

static bool describes_errors(const char *name) {
    return strncmp(name, "cuGetError", strlen("cuGetError")) == 0;
}

/* Whether `name` is meant by `call`, which may be NULL or empty. */
static bool is_meant(const char *name, const char *call) {
    return call && *call ? strcmp(name, call) == 0 : !describes_errors(name);
}

static bool is_struck(const char *name) {
    if (!is_meant(name, injected.call)) {
        return false;
    }
    if (injected.countdown && --injected.countdown == 0) {
        injected.struck = name;
        return true;
    }
    return injected.struck && injected.lasts;
}

bool call_is_struck(const char *name, ebb_cu_result *result) {
    tally *own = tallies;
    while (own->name && own->name != name) { /* each function passes one string */
        own++;
    }
    *own = (tally){name, own->calls + 1};
    bool fails = is_struck(name);
    *result = fails ? injected.result : EBB_CUDA_SUCCESS;
    return fails;
}

static bool needs_init(const char *name) {
    return !describes_errors(name) && strcmp(name, "cuInit") != 0 &&
           strcmp(name, "cuDriverGetVersion") != 0;
}

bool call_begin(const char *name, bool needs_context, ebb_cu_result *result) {
    pthread_mutex_lock(&standin_lock);
    if (is_behind_a_front) {
        return true;
    }
    if (call_is_struck(name, result)) {
        pthread_mutex_unlock(&standin_lock);
        return false;
    }
    if (!initialised && needs_init(name)) {
        *result = EBB_CUDA_ERROR_NOT_INITIALIZED;
    } else if (needs_context && (context_depth == 0 || counted.context_holds == 0)) {
        *result = EBB_CUDA_ERROR_INVALID_CONTEXT;
    } else {
        return true;
    }
    pthread_mutex_unlock(&standin_lock);
    return false;
}

ebb_cu_result call_end(ebb_cu_result result) {
    pthread_mutex_unlock(&standin_lock);
    return result;
}

void standin_configure(const standin_options *options) {
    const standin_options defaults = DEFAULT_SETTINGS;
    pthread_mutex_lock(&standin_lock);
    streams_reset();
    events_reset();
    memory_reset();
    settings = *options;
    settings.memory_bytes = options->memory_bytes ? options->memory_bytes : defaults.memory_bytes;
    settings.link_bytes_per_s =
        options->link_bytes_per_s ? options->link_bytes_per_s : defaults.link_bytes_per_s;
    memset(tallies, 0, sizeof tallies);
    counted = (standin_counts){0};
    injected = (injection){0};
    initialised = false;
    context_depth = 0;
    this_thread = (front_thread){0};
    pthread_mutex_unlock(&standin_lock);
}

static void inject(const char *call, uint64_t nth, unsigned int result, bool lasts) {
    pthread_mutex_lock(&standin_lock);
    injected = (injection){.countdown = nth, .result = result, .lasts = lasts};
    (void)snprintf(injected.call, sizeof injected.call, "%s", call ? call : "");
    pthread_mutex_unlock(&standin_lock);
}

void standin_fail(const char *call, uint64_t nth, unsigned int result) {
    inject(call, nth, result, false);
}

void standin_break(const char *call, uint64_t nth, unsigned int result) {
    inject(call, nth, result, true);
}

const char *standin_failed_call(void) {
    pthread_mutex_lock(&standin_lock);
    const char *struck = injected.struck;
    pthread_mutex_unlock(&standin_lock);
    return struck;
}

uint64_t standin_calls(const char *call) {
    uint64_t calls = 0;
    pthread_mutex_lock(&standin_lock);
    for (size_t i = 0; tallies[i].name; i++) {
        calls += is_meant(tallies[i].name, call) ? tallies[i].calls : 0;
    }
    pthread_mutex_unlock(&standin_lock);
    return calls;
}

void standin_count(standin_counts *counts) {
    pthread_mutex_lock(&standin_lock);
    *counts = counted;
    pthread_mutex_unlock(&standin_lock);
}

const char *standin_violation(void) {
    standin_counts counts;
    standin_count(&counts);
    return counts.violations ? first_violation : NULL;
}

int standin_context_depth(void) {
    return context_depth;
}

static const char *name_of(ebb_cu_result error) {
#define NAME(name, value) {#name, (value)},
    static const struct {
        const char *name;
        ebb_cu_result value;
    } constants[] = {EBB_CUDA_CONSTANTS(NAME)};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++) {
        if (constants[i].value == error && strncmp(constants[i].name, "CUDA_", 5) == 0) {
            return constants[i].name;
        }
    }
    return NULL;
}

ebb_cu_result cuGetErrorName(ebb_cu_result error, const char **name) {
    BEGIN_CALL(cuGetErrorName, false)
    *name = name_of(error);
    return call_end(*name ? EBB_CUDA_SUCCESS : EBB_CUDA_ERROR_INVALID_VALUE);
}

ebb_cu_result cuGetErrorString(ebb_cu_result error, const char **words) {
    BEGIN_CALL(cuGetErrorString, false)
    *words = name_of(error) ? "the stand-in refuses" : NULL;
    return call_end(*words ? EBB_CUDA_SUCCESS : EBB_CUDA_ERROR_INVALID_VALUE);
}

ebb_cu_result cuInit(unsigned int flags) {
    BEGIN_CALL(cuInit, false)
    if (flags != 0 || settings.no_device) {
        return call_end(flags ? EBB_CUDA_ERROR_INVALID_VALUE : EBB_CUDA_ERROR_NO_DEVICE);
    }
    initialised = true;
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuDriverGetVersion(int *version) {
    BEGIN_CALL(cuDriverGetVersion, false)
    *version = DRIVER_VERSION;
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuDeviceGetCount(int *count) {
    BEGIN_CALL(cuDeviceGetCount, false)
    *count = 1;
    return call_end(EBB_CUDA_SUCCESS);
}

static ebb_cu_result end_if_device(bool is_ours) {
    return call_end(is_ours ? EBB_CUDA_SUCCESS : EBB_CUDA_ERROR_INVALID_DEVICE);
}

ebb_cu_result cuDeviceGet(int *device, int ordinal) {
    BEGIN_CALL(cuDeviceGet, false)
    *device = DEVICE_HANDLE;
    return end_if_device(ordinal == 0);
}

ebb_cu_result cuDeviceGetName(char *name, int capacity, int device) {
    BEGIN_CALL(cuDeviceGetName, false)
    (void)snprintf(name, (size_t)capacity, "Stand-in");
    return end_if_device(device == DEVICE_HANDLE);
}

ebb_cu_result cuDeviceGetAttribute(int *value, unsigned int attribute, int device) {
    BEGIN_CALL(cuDeviceGetAttribute, false)
    if (attribute != EBB_CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    *value = !settings.cannot_map;
    return end_if_device(device == DEVICE_HANDLE);
}

ebb_cu_result cuDeviceTotalMem_v2(size_t *size_bytes, int device) {
    BEGIN_CALL(cuDeviceTotalMem, false)
    *size_bytes = settings.memory_bytes;
    return end_if_device(device == DEVICE_HANDLE);
}

ebb_cu_result cuDevicePrimaryCtxRetain(ebb_cu_context *context, int device) {
    BEGIN_CALL(cuDevicePrimaryCtxRetain, false)
    *context = &primary_context;
    counted.context_holds += device == DEVICE_HANDLE;
    return end_if_device(device == DEVICE_HANDLE);
}

ebb_cu_result cuDevicePrimaryCtxRelease_v2(int device) {
    BEGIN_CALL(cuDevicePrimaryCtxRelease, false)
    if (counted.context_holds == 0) {
        violate("the context is released more often than it was retained");
        return call_end(EBB_CUDA_ERROR_INVALID_CONTEXT);
    }
    counted.context_holds -= device == DEVICE_HANDLE;
    return end_if_device(device == DEVICE_HANDLE);
}

ebb_cu_result cuCtxPushCurrent_v2(ebb_cu_context context) {
    BEGIN_CALL(cuCtxPushCurrent, false)
    if (context != &primary_context) {
        return call_end(EBB_CUDA_ERROR_INVALID_CONTEXT);
    }
    context_depth++;
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuCtxPopCurrent_v2(ebb_cu_context *context) {
    BEGIN_CALL(cuCtxPopCurrent, true)
    context_depth--;
    if (context) {
        *context = &primary_context;
    }
    return call_end(EBB_CUDA_SUCCESS);
}
