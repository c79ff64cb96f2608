/* The part of NVIDIA's driver API that we call, declared here so that building needs no toolkit.
 * tests/c/driver/test_cuda_declarations.c holds every line of it against cuda.h. */
#ifndef EBB_DRIVER_CUDA_DRIVER_H
#define EBB_DRIVER_CUDA_DRIVER_H

#include <stddef.h>

typedef unsigned int ebb_cu_result;
typedef unsigned long long ebb_cu_address;
typedef struct CUctx_st *ebb_cu_context;
typedef struct CUstream_st *ebb_cu_stream;
typedef struct CUevent_st *ebb_cu_event;

/* X(the name in cuda.h, its value). Ours has the prefix EBB_. */
#define EBB_CUDA_CONSTANTS(X)                         \
    X(CUDA_SUCCESS, 0)                                \
    X(CUDA_ERROR_INVALID_VALUE, 1)                    \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                    \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                  \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                    \
    X(CUDA_ERROR_NO_DEVICE, 100)                      \
    X(CUDA_ERROR_INVALID_DEVICE, 101)                 \
    X(CUDA_ERROR_INVALID_CONTEXT, 201)                \
    X(CUDA_ERROR_INVALID_HANDLE, 400)                 \
    X(CUDA_ERROR_NOT_READY, 600)                      \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                \
    X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712) \
    X(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713)     \
    X(CUDA_ERROR_NOT_PERMITTED, 800)                  \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                  \
    X(CUDA_ERROR_UNKNOWN, 999)                        \
    X(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 19)    \
    X(CU_STREAM_NON_BLOCKING, 1)                      \
    X(CU_EVENT_DEFAULT, 0)                            \
    X(CU_EVENT_DISABLE_TIMING, 2)                     \
    X(CU_MEMHOSTREGISTER_PORTABLE, 1)                 \
    X(CU_MEMHOSTREGISTER_DEVICEMAP, 2)

/* X(name, suffix, parameters...). The library's symbol is the name with its suffix: where there is
 * a suffix, the bare name is an older function with other types or another meaning. Every symbol is
 * in CUDA 11.0, which is why cuEventElapsedTime goes without the suffix that 12.8 gave it.
 * None has the suffix _ptsz: to PyTorch, as to these, stream 0 is the legacy default stream. */
#define EBB_CUDA_CALLS(X)                                                                        \
    X(cuGetErrorName, , ebb_cu_result error, const char **name)                                  \
    X(cuGetErrorString, , ebb_cu_result error, const char **words)                               \
    X(cuInit, , unsigned int flags)                                                              \
    X(cuDriverGetVersion, , int *version)                                                        \
    X(cuDeviceGetCount, , int *count)                                                            \
    X(cuDeviceGet, , int *device, int ordinal)                                                   \
    X(cuDeviceGetName, , char *name, int capacity, int device)                                   \
    X(cuDeviceGetAttribute, , int *value, unsigned int attribute, int device)                    \
    X(cuDeviceTotalMem, _v2, size_t *size_bytes, int device)                                     \
    X(cuDevicePrimaryCtxRetain, , ebb_cu_context *context, int device)                           \
    X(cuDevicePrimaryCtxRelease, _v2, int device)                                                \
    X(cuCtxPushCurrent, _v2, ebb_cu_context context)                                             \
    X(cuCtxPopCurrent, _v2, ebb_cu_context *context)                                             \
    X(cuStreamCreate, , ebb_cu_stream *stream, unsigned int flags)                               \
    X(cuStreamDestroy, _v2, ebb_cu_stream stream)                                                \
    X(cuStreamWaitEvent, , ebb_cu_stream stream, ebb_cu_event event, unsigned int flags)         \
    X(cuStreamSynchronize, , ebb_cu_stream stream)                                               \
    X(cuEventCreate, , ebb_cu_event *event, unsigned int flags)                                  \
    X(cuEventDestroy, _v2, ebb_cu_event event)                                                   \
    X(cuEventRecord, , ebb_cu_event event, ebb_cu_stream stream)                                 \
    X(cuEventQuery, , ebb_cu_event event)                                                        \
    X(cuEventSynchronize, , ebb_cu_event event)                                                  \
    X(cuEventElapsedTime, , float *milliseconds, ebb_cu_event start, ebb_cu_event end)           \
    X(cuMemcpyDtoHAsync, _v2, void *to, ebb_cu_address from, size_t size_bytes,                  \
      ebb_cu_stream stream)                                                                      \
    X(cuMemcpyHtoDAsync, _v2, ebb_cu_address to, const void *from, size_t size_bytes,            \
      ebb_cu_stream stream)                                                                      \
    X(cuMemsetD8Async, , ebb_cu_address to, unsigned char value, size_t size_bytes,              \
      ebb_cu_stream stream)                                                                      \
    X(cuMemHostRegister, _v2, void *address, size_t size_bytes, unsigned int flags)              \
    X(cuMemHostUnregister, , void *address)                                                      \
    X(cuMemHostGetDevicePointer, _v2, ebb_cu_address *mapped, void *address, unsigned int flags) \
    X(cuMemAlloc, _v2, ebb_cu_address *address, size_t size_bytes)                               \
    X(cuMemFree, _v2, ebb_cu_address address)

#define EBB_CUDA_CONSTANT(name, value) EBB_##name = (value),
enum {
    EBB_CUDA_CONSTANTS(EBB_CUDA_CONSTANT)
};

#define EBB_CUDA_TYPE(name, suffix, ...) typedef ebb_cu_result ebb_##name(__VA_ARGS__);
EBB_CUDA_CALLS(EBB_CUDA_TYPE)

#define EBB_CUDA_MEMBER(name, suffix, ...) ebb_##name *(name);
typedef struct ebb_cuda_driver {
    EBB_CUDA_CALLS(EBB_CUDA_MEMBER)
} ebb_cuda_driver;

#endif
