/* The part of AMD's HIP runtime that we call, declared here so that building needs no toolkit.
 * tests/vendors/hip_declarations.c holds every line of it against hip_runtime_api.h. */
#ifndef EBB_DRIVER_HIP_RUNTIME_H
#define EBB_DRIVER_HIP_RUNTIME_H

#include <stddef.h>

typedef unsigned int ebb_hip_result;
typedef struct ihipStream_t *ebb_hip_stream;
typedef struct ihipEvent_t *ebb_hip_event;

/* X(the name in the header, its value). Ours has the prefix EBB_. */
#define EBB_HIP_CONSTANTS(X)                 \
    X(hipSuccess, 0)                         \
    X(hipErrorInvalidValue, 1)               \
    X(hipErrorOutOfMemory, 2)                \
    X(hipErrorNoDevice, 100)                 \
    X(hipErrorInvalidDevice, 101)            \
    X(hipErrorInvalidHandle, 400)            \
    X(hipErrorNotReady, 600)                 \
    X(hipErrorNotSupported, 801)             \
    X(hipErrorUnknown, 999)                  \
    X(hipDeviceAttributeCanMapHostMemory, 3) \
    X(hipStreamNonBlocking, 1)               \
    X(hipEventDefault, 0)                    \
    X(hipEventDisableTiming, 2)              \
    X(hipHostRegisterPortable, 1)            \
    X(hipHostRegisterMapped, 2)

/* X(result, name, parameters...) */
#define EBB_HIP_CALLS(X)                                                                         \
    X(const char *, hipGetErrorName, ebb_hip_result error)                                       \
    X(const char *, hipGetErrorString, ebb_hip_result error)                                     \
    X(ebb_hip_result, hipGetLastError, void)                                                     \
    X(ebb_hip_result, hipDriverGetVersion, int *version)                                         \
    X(ebb_hip_result, hipGetDeviceCount, int *count)                                             \
    X(ebb_hip_result, hipDeviceGetName, char *name, int capacity, int device)                    \
    X(ebb_hip_result, hipDeviceGetAttribute, int *value, unsigned int attribute, int device)     \
    X(ebb_hip_result, hipDeviceTotalMem, size_t *size_bytes, int device)                         \
    X(ebb_hip_result, hipGetDevice, int *device)                                                 \
    X(ebb_hip_result, hipSetDevice, int device)                                                  \
    X(ebb_hip_result, hipStreamCreateWithFlags, ebb_hip_stream *stream, unsigned int flags)      \
    X(ebb_hip_result, hipStreamDestroy, ebb_hip_stream stream)                                   \
    X(ebb_hip_result, hipStreamWaitEvent, ebb_hip_stream stream, ebb_hip_event event,            \
      unsigned int flags)                                                                        \
    X(ebb_hip_result, hipStreamSynchronize, ebb_hip_stream stream)                               \
    X(ebb_hip_result, hipEventCreateWithFlags, ebb_hip_event *event, unsigned int flags)         \
    X(ebb_hip_result, hipEventDestroy, ebb_hip_event event)                                      \
    X(ebb_hip_result, hipEventRecord, ebb_hip_event event, ebb_hip_stream stream)                \
    X(ebb_hip_result, hipEventQuery, ebb_hip_event event)                                        \
    X(ebb_hip_result, hipEventSynchronize, ebb_hip_event event)                                  \
    X(ebb_hip_result, hipEventElapsedTime, float *milliseconds, ebb_hip_event start,             \
      ebb_hip_event end)                                                                         \
    X(ebb_hip_result, hipMemcpyDtoHAsync, void *to, void *from, size_t size_bytes,               \
      ebb_hip_stream stream)                                                                     \
    X(ebb_hip_result, hipMemcpyHtoDAsync, void *to, const void *from, size_t size_bytes,         \
      ebb_hip_stream stream)                                                                     \
    X(ebb_hip_result, hipMemsetD8Async, void *to, unsigned char value, size_t size_bytes,        \
      ebb_hip_stream stream)                                                                     \
    X(ebb_hip_result, hipHostRegister, void *address, size_t size_bytes, unsigned int flags)     \
    X(ebb_hip_result, hipHostUnregister, void *address)                                          \
    X(ebb_hip_result, hipHostGetDevicePointer, void **mapped, void *address, unsigned int flags) \
    X(ebb_hip_result, hipMalloc, void **address, size_t size_bytes)                              \
    X(ebb_hip_result, hipFree, void *address)

#define EBB_HIP_CONSTANT(name, value) EBB_##name = (value),
enum {
    EBB_HIP_CONSTANTS(EBB_HIP_CONSTANT)
};

#define EBB_HIP_TYPE(result, name, ...) typedef result ebb_##name(__VA_ARGS__);
EBB_HIP_CALLS(EBB_HIP_TYPE)

#endif
