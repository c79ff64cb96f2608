/* HIP's interface. Its errors have CUDA's numbers. */
#include "front.h"

enum {
    VERSION = 70125424
};

static ebb_hip_result finish(ebb_cu_result result) {
    behind_end();
    this_thread.last_error = result ? (int)result : this_thread.last_error;
    return result;
}

#define ANSWER(expression)    \
    ebb_cu_result result = 0; \
    return finish(behind_begin(__func__, &result) ? (expression) : result)

/* Makes the call of CUDA's, unless it is the wrong thing to do. */
#define FORWARD_UNLESS(is_broken, breach, call)                                          \
    ANSWER((behind_forbid(this_thread.device != 0, "HIP is called on the wrong device"), \
            behind_forbid((is_broken), (breach)), (call)))
#define FORWARD(call) FORWARD_UNLESS(false, "", call)

const char *hipGetErrorName(ebb_hip_result error) {
    return error == EBB_hipErrorUnknown ? "hipErrorUnknown" : "hipErrorOther";
}

const char *hipGetErrorString(ebb_hip_result error) {
    (void)error;
    return "the stand-in refuses";
}

ebb_hip_result hipGetLastError(void) {
    int error = this_thread.last_error;
    this_thread.last_error = 0;
    return (ebb_hip_result)error;
}

static ebb_cu_result give(int *to, int value) {
    *to = value;
    return EBB_hipSuccess;
}

static ebb_cu_result check_device(int device) {
    return device >= 0 && device < FRONT_DEVICES ? EBB_hipSuccess : EBB_hipErrorInvalidDevice;
}

ebb_hip_result hipDriverGetVersion(int *version) {
    ANSWER(give(version, VERSION));
}

ebb_hip_result hipGetDeviceCount(int *count) {
    ANSWER(cuInit(0) ? EBB_hipErrorNoDevice : give(count, FRONT_DEVICES));
}

ebb_hip_result hipDeviceGetName(char *name, int capacity, int device) {
    ANSWER(check_device(device) ? check_device(device)
                                : cuDeviceGetName(name, capacity, device_handle()));
}

ebb_hip_result hipDeviceGetAttribute(int *value, unsigned int attribute, int device) {
    bool is_known = attribute == EBB_hipDeviceAttributeCanMapHostMemory && !check_device(device);
    ANSWER(is_known ? cuDeviceGetAttribute(value, EBB_CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
                                           device_handle())
                    : EBB_hipErrorInvalidValue);
}

ebb_hip_result hipDeviceTotalMem(size_t *size_bytes, int device) {
    ANSWER(check_device(device) ? check_device(device)
                                : cuDeviceTotalMem_v2(size_bytes, device_handle()));
}

ebb_hip_result hipGetDevice(int *device) {
    ANSWER(give(device, this_thread.device));
}

ebb_hip_result hipSetDevice(int device) {
    ANSWER(check_device(device) ? check_device(device) : give(&this_thread.device, device));
}

ebb_hip_result hipStreamCreateWithFlags(ebb_hip_stream *stream, unsigned int flags) {
    FORWARD(cuStreamCreate((ebb_cu_stream *)stream,
                           flags == EBB_hipStreamNonBlocking ? EBB_CU_STREAM_NON_BLOCKING : 0));
}

ebb_hip_result hipStreamDestroy(ebb_hip_stream stream) {
    FORWARD_UNLESS(behind_is_busy((ebb_cu_stream)stream), "a stream is destroyed with work on it",
                   cuStreamDestroy_v2((ebb_cu_stream)stream));
}

ebb_hip_result hipStreamWaitEvent(ebb_hip_stream stream, ebb_hip_event event, unsigned int flags) {
    FORWARD(cuStreamWaitEvent((ebb_cu_stream)stream, (ebb_cu_event)event, flags));
}

ebb_hip_result hipStreamSynchronize(ebb_hip_stream stream) {
    FORWARD(cuStreamSynchronize((ebb_cu_stream)stream));
}

ebb_hip_result hipEventCreateWithFlags(ebb_hip_event *event, unsigned int flags) {
    FORWARD(cuEventCreate((ebb_cu_event *)event,
                          flags & EBB_hipEventDisableTiming ? EBB_CU_EVENT_DISABLE_TIMING : 0));
}

ebb_hip_result hipEventDestroy(ebb_hip_event event) {
    FORWARD(cuEventDestroy_v2((ebb_cu_event)event));
}

ebb_hip_result hipEventRecord(ebb_hip_event event, ebb_hip_stream stream) {
    FORWARD_UNLESS(behind_is_pending((ebb_cu_event)event), "an event is recorded again too early",
                   cuEventRecord((ebb_cu_event)event, (ebb_cu_stream)stream));
}

ebb_hip_result hipEventQuery(ebb_hip_event event) {
    FORWARD(cuEventQuery((ebb_cu_event)event));
}

ebb_hip_result hipEventSynchronize(ebb_hip_event event) {
    FORWARD(cuEventSynchronize((ebb_cu_event)event));
}

ebb_hip_result hipEventElapsedTime(float *milliseconds, ebb_hip_event start, ebb_hip_event end) {
    FORWARD(cuEventElapsedTime(milliseconds, (ebb_cu_event)start, (ebb_cu_event)end));
}

ebb_hip_result hipMemcpyDtoHAsync(void *to, void *from, size_t size_bytes, ebb_hip_stream stream) {
    FORWARD(cuMemcpyDtoHAsync_v2(to, address_of(from), size_bytes, (ebb_cu_stream)stream));
}

ebb_hip_result hipMemcpyHtoDAsync(void *to, const void *from, size_t size_bytes,
                                  ebb_hip_stream stream) {
    FORWARD(cuMemcpyHtoDAsync_v2(address_of(to), from, size_bytes, (ebb_cu_stream)stream));
}

ebb_hip_result hipMemsetD8Async(void *to, unsigned char value, size_t size_bytes,
                                ebb_hip_stream stream) {
    FORWARD(cuMemsetD8Async(address_of(to), value, size_bytes, (ebb_cu_stream)stream));
}

ebb_hip_result hipHostRegister(void *address, size_t size_bytes, unsigned int flags) {
    FORWARD(cuMemHostRegister_v2(
        address, size_bytes,
        flags & EBB_hipHostRegisterMapped ? EBB_CU_MEMHOSTREGISTER_DEVICEMAP : 0));
}

ebb_hip_result hipHostUnregister(void *address) {
    FORWARD(cuMemHostUnregister(address));
}

ebb_hip_result hipHostGetDevicePointer(void **mapped, void *address, unsigned int flags) {
    ebb_cu_address found = 0;
    FORWARD((result = cuMemHostGetDevicePointer_v2(&found, address, flags),
             *mapped = pointer_to(found), result));
}

ebb_hip_result hipMalloc(void **address, size_t size_bytes) {
    ebb_cu_address made = 0;
    FORWARD((result = cuMemAlloc_v2(&made, size_bytes), *address = pointer_to(made), result));
}

ebb_hip_result hipFree(void *address) {
    FORWARD(cuMemFree_v2(address_of(address)));
}
