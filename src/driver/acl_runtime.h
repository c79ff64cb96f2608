/* The part of Huawei's ACL runtime that we call, declared here so that building needs no toolkit.
 * tests/vendors/acl_declarations.c holds every line of it against acl_rt.h. */
#ifndef EBB_DRIVER_ACL_RUNTIME_H
#define EBB_DRIVER_ACL_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

/* X(the name in the header, its value). Ours has the prefix EBB_. */
#define EBB_ACL_CONSTANTS(X)                         \
    X(ACL_SUCCESS, 0)                                \
    X(ACL_ERROR_RT_PARAM_INVALID, 107000)            \
    X(ACL_ERROR_RT_CONTEXT_NULL, 107002)             \
    X(ACL_ERROR_RT_EVENT_TIMESTAMP_REVERSAL, 107007) \
    X(ACL_ERROR_BAD_ALLOC, 200000)                   \
    X(ACL_ERROR_API_NOT_SUPPORT, 200001)             \
    X(ACL_ERROR_FEATURE_UNSUPPORTED, 200006)         \
    X(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, 207000)      \
    X(ACL_ERROR_RT_MEMORY_ALLOCATION, 207001)        \
    X(ACL_ERROR_RT_NO_DEVICE, 207004)                \
    X(ACL_ERROR_RT_INTERNAL_ERROR, 507000)           \
    X(ACL_RT_THREAD_LEVEL, 0)                        \
    X(ACL_HBM_MEM, 1)                                \
    X(ACL_RT_HAC_TYPE_AIV, 3)                        \
    X(ACL_RT_HOST_MEM_MAP_SUPPORTED, 1)              \
    X(ACL_EVENT_SYNC, 1)                             \
    X(ACL_EVENT_TIME_LINE, 8)                        \
    X(ACL_EVENT_RECORDED_STATUS_COMPLETE, 1)         \
    X(ACL_MEMCPY_HOST_TO_DEVICE, 1)                  \
    X(ACL_MEMCPY_DEVICE_TO_HOST, 2)                  \
    X(ACL_HOST_REG_MAPPED, 2)                        \
    X(ACL_HOST_REG_PINNED, 0x10000000)               \
    X(ACL_MEM_MALLOC_HUGE_FIRST, 0)

/* X(result, name, parameters...). Contexts, streams and events are all `void *`. Nothing here sets
 * or resets a device: a reset would free PyTorch's context and streams. */
#define EBB_ACL_CALLS(X)                                                                           \
    X(const char *, aclGetRecentErrMsg, void)                                                      \
    X(int, aclrtGetLastError, unsigned int level)                                                  \
    X(int, aclrtGetDeviceCount, uint32_t *count)                                                   \
    X(const char *, aclrtGetSocName, void)                                                         \
    X(int, aclrtGetDevice, int32_t *device)                                                        \
    X(int, aclrtGetMemInfo, unsigned int kind, size_t *free_bytes, size_t *size_bytes)             \
    X(int, aclrtHostMemMapCapabilities, uint32_t device, unsigned int unit, unsigned int *found)   \
    X(int, aclrtGetCurrentContext, void **context)                                                 \
    X(int, aclrtSetCurrentContext, void *context)                                                  \
    X(int, aclrtCreateStream, void **stream)                                                       \
    X(int, aclrtDestroyStream, void *stream)                                                       \
    X(int, aclrtStreamWaitEvent, void *stream, void *event)                                        \
    X(int, aclrtSynchronizeStream, void *stream)                                                   \
    X(int, aclrtCreateEventExWithFlag, void **event, uint32_t flags)                               \
    X(int, aclrtDestroyEvent, void *event)                                                         \
    X(int, aclrtRecordEvent, void *event, void *stream)                                            \
    X(int, aclrtQueryEventStatus, void *event, unsigned int *status)                               \
    X(int, aclrtSynchronizeEvent, void *event)                                                     \
    X(int, aclrtEventElapsedTime, float *milliseconds, void *start, void *end)                     \
    X(int, aclrtMemcpyAsync, void *to, size_t capacity_bytes, const void *from, size_t size_bytes, \
      unsigned int direction, void *stream)                                                        \
    X(int, aclrtMemsetAsync, void *to, size_t capacity_bytes, int32_t value, size_t size_bytes,    \
      void *stream)                                                                                \
    X(int, aclrtHostRegisterV2, void *address, uint64_t size_bytes, uint32_t flags)                \
    X(int, aclrtHostUnregister, void *address)                                                     \
    X(int, aclrtHostGetDevicePointer, void *address, void **mapped, uint32_t flags)                \
    X(int, aclrtMalloc, void **address, size_t size_bytes, unsigned int policy)                    \
    X(int, aclrtFree, void *address)

#define EBB_ACL_CONSTANT(name, value) EBB_##name = (value),
enum {
    EBB_ACL_CONSTANTS(EBB_ACL_CONSTANT)
};

#define EBB_ACL_TYPE(result, name, ...) typedef result ebb_##name(__VA_ARGS__);
EBB_ACL_CALLS(EBB_ACL_TYPE)

#endif
