/* ACL's interface. It has no call that resets a device, or that makes an event which needs a reset:
 * a back end that asked for one could not be loaded. */
#include "front.h"

enum {
    PAGE_BYTES = 4096,
    NOT_FOR_STREAMS = 1 /* in the handle of an event that was made without ACL_EVENT_SYNC */
};

static char contexts[FRONT_DEVICES];

/* ACL's own numbers, which are far larger, stay as they are. */
static int finish(ebb_cu_result result) {
    int error = (int)result;
    if (result == EBB_CUDA_ERROR_OUT_OF_MEMORY) {
        error = EBB_ACL_ERROR_RT_MEMORY_ALLOCATION;
    } else if (result == EBB_CUDA_ERROR_NOT_SUPPORTED) {
        error = EBB_ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    } else if (result && result <= EBB_CUDA_ERROR_UNKNOWN) {
        error = EBB_ACL_ERROR_RT_INTERNAL_ERROR;
    }
    behind_end();
    this_thread.last_error = error ? error : this_thread.last_error;
    this_thread.has_words |= error != 0;
    return error;
}

#define ANSWER(expression)    \
    ebb_cu_result result = 0; \
    return finish(behind_begin(__func__, &result) ? (ebb_cu_result)(expression) : result)
#define IN_A_CONTEXT(expression) \
    ANSWER(this_thread.has_context ? (ebb_cu_result)(expression) : EBB_ACL_ERROR_RT_CONTEXT_NULL)
#define FORWARD(expression)                                                                     \
    IN_A_CONTEXT((behind_forbid(this_thread.device != 0, "ACL is called in the wrong context"), \
                  (expression)))

static ebb_cu_event plain(void *event) {
    return (ebb_cu_event)((uintptr_t)event & ~(uintptr_t)NOT_FOR_STREAMS);
}

static ebb_cu_event recorded(void *event) {
    behind_forbid(behind_is_unrecorded(plain(event)), "an event is used before it is recorded");
    return plain(event);
}

static ebb_cu_stream in_turn(void *stream) {
    behind_forbid(behind_has_queued_work(stream), "a call passes work that the host has queued");
    return stream;
}

static ebb_cu_address unmapped(const void *address) {
    behind_forbid(behind_is_mapped(address), "a mapped address is used for a copy or a fill");
    return address_of(address);
}

const char *aclGetRecentErrMsg(void) {
    bool has_words = this_thread.has_words;
    this_thread.has_words = false;
    return has_words ? "the stand-in refuses" : NULL;
}

int aclrtGetLastError(unsigned int level) {
    int error = this_thread.last_error;
    this_thread.last_error = level == EBB_ACL_RT_THREAD_LEVEL ? 0 : error;
    return error;
}

const char *aclrtGetSocName(void) {
    return "Stand-in";
}

int aclrtSetDevice(int32_t device) {
    this_thread.device = device;
    this_thread.has_context = true;
    return EBB_ACL_SUCCESS;
}

int aclrtGetDeviceCount(uint32_t *count) {
    ANSWER(cuInit(0) ? EBB_ACL_ERROR_RT_NO_DEVICE : (*count = FRONT_DEVICES, 0));
}

int aclrtGetDevice(int32_t *device) {
    IN_A_CONTEXT((*device = this_thread.device, 0));
}

int aclrtGetCurrentContext(void **context) {
    IN_A_CONTEXT((*context = &contexts[this_thread.device], 0));
}

int aclrtSetCurrentContext(void *context) {
    bool exists = context == &contexts[0] || context == &contexts[1];
    ANSWER(exists ? (ebb_cu_result)aclrtSetDevice(context == &contexts[1])
                  : EBB_ACL_ERROR_RT_PARAM_INVALID);
}

int aclrtGetMemInfo(unsigned int kind, size_t *free_bytes, size_t *size_bytes) {
    *free_bytes = 0;
    IN_A_CONTEXT(kind == EBB_ACL_HBM_MEM ? cuDeviceTotalMem_v2(size_bytes, device_handle())
                                         : EBB_ACL_ERROR_RT_PARAM_INVALID);
}

static bool can_map(void) {
    int maps = 0;
    (void)cuDeviceGetAttribute(&maps, EBB_CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, device_handle());
    return maps;
}

int aclrtHostMemMapCapabilities(uint32_t device, unsigned int unit, unsigned int *found) {
    bool is_known = device < FRONT_DEVICES && unit == EBB_ACL_RT_HAC_TYPE_AIV;
    ANSWER(is_known ? (*found = can_map(), 0) : EBB_ACL_ERROR_RT_PARAM_INVALID);
}

int aclrtCreateStream(void **stream) {
    FORWARD(cuStreamCreate((ebb_cu_stream *)stream, EBB_CU_STREAM_NON_BLOCKING));
}

static ebb_cu_result destroy_stream(ebb_cu_stream stream) {
    behind_forbid(behind_is_busy(stream), "a stream is destroyed with work on it");
    return cuStreamDestroy_v2(stream);
}

int aclrtDestroyStream(void *stream) {
    FORWARD(destroy_stream(stream));
}

static ebb_cu_result wait_for(ebb_cu_stream stream, void *event) {
    behind_forbid(event != plain(event), "a stream waits for an event without ACL_EVENT_SYNC");
    return cuStreamWaitEvent(stream, recorded(event), 0);
}

int aclrtStreamWaitEvent(void *stream, void *event) {
    FORWARD(wait_for(stream, event));
}

int aclrtSynchronizeStream(void *stream) {
    FORWARD(cuStreamSynchronize(in_turn(stream)));
}

static ebb_cu_result create_event(void **event, uint32_t flags) {
    ebb_cu_event made = NULL;
    ebb_cu_result result =
        cuEventCreate(&made, flags & EBB_ACL_EVENT_TIME_LINE ? 0 : EBB_CU_EVENT_DISABLE_TIMING);
    *event = (void *)((uintptr_t)made | (flags & EBB_ACL_EVENT_SYNC ? 0 : NOT_FOR_STREAMS));
    return result;
}

int aclrtCreateEventExWithFlag(void **event, uint32_t flags) {
    FORWARD(create_event(event, flags));
}

static ebb_cu_result destroy_event(ebb_cu_event event) {
    behind_forbid(behind_is_awaited(event), "an event is destroyed while a stream waits for it");
    return cuEventDestroy_v2(event);
}

int aclrtDestroyEvent(void *event) {
    FORWARD(destroy_event(plain(event)));
}

/* The manual does not say which recording an earlier wait is then for. */
static ebb_cu_result record(ebb_cu_event event, void *stream) {
    behind_forbid(behind_is_pending(event) || behind_is_awaited(event),
                  "an event is recorded again too early");
    return cuEventRecord(event, in_turn(stream));
}

int aclrtRecordEvent(void *event, void *stream) {
    FORWARD(record(plain(event), stream));
}

static ebb_cu_result query(void *event, unsigned int *status) {
    ebb_cu_result result = cuEventQuery(recorded(event));
    *status = result == EBB_CUDA_SUCCESS ? EBB_ACL_EVENT_RECORDED_STATUS_COMPLETE : 0;
    return result == EBB_CUDA_ERROR_NOT_READY ? EBB_CUDA_SUCCESS : result;
}

int aclrtQueryEventStatus(void *event, unsigned int *status) {
    FORWARD(query(event, status));
}

int aclrtSynchronizeEvent(void *event) {
    FORWARD(cuEventSynchronize(recorded(event)));
}

static ebb_cu_result subtract(float *milliseconds, void *start, void *end) {
    ebb_cu_result result = cuEventElapsedTime(milliseconds, plain(start), plain(end));
    return result == 0 && *milliseconds < 0 ? EBB_ACL_ERROR_RT_EVENT_TIMESTAMP_REVERSAL : result;
}

int aclrtEventElapsedTime(float *milliseconds, void *start, void *end) {
    FORWARD(subtract(milliseconds, start, end));
}

static ebb_cu_result copy(void *to, const void *from, size_t size_bytes, unsigned int direction,
                          void *stream) {
    if (direction == EBB_ACL_MEMCPY_HOST_TO_DEVICE) {
        return cuMemcpyHtoDAsync_v2(unmapped(to), from, size_bytes, in_turn(stream));
    }
    return direction == EBB_ACL_MEMCPY_DEVICE_TO_HOST
               ? cuMemcpyDtoHAsync_v2(to, unmapped(from), size_bytes, in_turn(stream))
               : EBB_ACL_ERROR_RT_PARAM_INVALID;
}

int aclrtMemcpyAsync(void *to, size_t capacity_bytes, const void *from, size_t size_bytes,
                     unsigned int direction, void *stream) {
    FORWARD(size_bytes <= capacity_bytes ? copy(to, from, size_bytes, direction, stream)
                                         : EBB_ACL_ERROR_RT_PARAM_INVALID);
}

int aclrtMemsetAsync(void *to, size_t capacity_bytes, int32_t value, size_t size_bytes,
                     void *stream) {
    FORWARD(size_bytes <= capacity_bytes
                ? cuMemsetD8Async(unmapped(to), (unsigned char)value, size_bytes, in_turn(stream))
                : EBB_ACL_ERROR_RT_PARAM_INVALID);
}

static ebb_cu_result pin(void *address, size_t size_bytes, uint32_t flags) {
    bool maps = flags & EBB_ACL_HOST_REG_MAPPED;
    behind_forbid((uintptr_t)address % PAGE_BYTES != 0,
                  "memory is registered in the middle of a page");
    behind_forbid(!(flags & EBB_ACL_HOST_REG_PINNED), "ordinary memory is registered unpinned");
    return maps && !can_map() ? EBB_CUDA_ERROR_NOT_SUPPORTED
                              : cuMemHostRegister_v2(address, size_bytes,
                                                     maps ? EBB_CU_MEMHOSTREGISTER_DEVICEMAP : 0);
}

int aclrtHostRegisterV2(void *address, uint64_t size_bytes, uint32_t flags) {
    FORWARD(pin(address, size_bytes, flags));
}

int aclrtHostUnregister(void *address) {
    FORWARD(cuMemHostUnregister(address));
}

int aclrtHostGetDevicePointer(void *address, void **mapped, uint32_t flags) {
    ebb_cu_address found = 0;
    FORWARD((result = cuMemHostGetDevicePointer_v2(&found, address, flags),
             *mapped = pointer_to(found), result));
}

int aclrtMalloc(void **address, size_t size_bytes, unsigned int policy) {
    ebb_cu_address made = 0;
    (void)policy;
    FORWARD((result = cuMemAlloc_v2(&made, size_bytes), *address = pointer_to(made), result));
}

int aclrtFree(void *address) {
    FORWARD(cuMemFree_v2(address_of(address)));
}
