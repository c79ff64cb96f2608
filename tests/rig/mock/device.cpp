// The device's properties, which are an H100's, and its one context.
#include "mock.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>

namespace mock {
namespace {
constexpr char NAME[] = "Mock GPU";

CUcontext context() {
    return reinterpret_cast<CUcontext>(&lock);
}

CUresult unsupported() {
    return CUDA_ERROR_NOT_SUPPORTED;
}

cudaDeviceProp properties() {
    cudaDeviceProp p = {};
    snprintf(p.name, sizeof p.name, NAME);
    p.totalGlobalMem = capacity_bytes();
    p.major = 9;
    p.warpSize = 32;
    p.multiProcessorCount = 132;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
    p.maxThreadsDim[2] = 64;
    p.maxThreadsPerMultiProcessor = 2048;
    p.maxBlocksPerMultiProcessor = 32;
    p.maxGridSize[0] = INT32_MAX;
    p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.sharedMemPerBlock = 48 << 10;
    p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 227 << 10;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.l2CacheSize = 50 << 20;
    p.unifiedAddressing = p.canMapHostMemory = 1;
    return p;
}

int attribute(cudaDeviceAttr which) {
    const cudaDeviceProp p = properties();
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
        return p.major;
    case cudaDevAttrMultiProcessorCount:
        return p.multiProcessorCount;
    case cudaDevAttrWarpSize:
        return p.warpSize;
    case cudaDevAttrMaxGridDimX:
        return p.maxGridSize[0];
    case cudaDevAttrMaxThreadsPerBlock:
        return p.maxThreadsPerBlock;
    case cudaDevAttrCanMapHostMemory:
        return p.canMapHostMemory;
    case cudaDevAttrMaxSharedMemoryPerBlock:
        return static_cast<int>(p.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        return static_cast<int>(p.sharedMemPerBlockOptin);
    default:
        return 0;
    }
}
} // namespace

extern "C" cudaError_t cudaSetDevice(int device) {
    return device ? fail(cudaErrorInvalidDevice) : cudaSuccess;
}

extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function,
                                                        unsigned /*version*/,
                                                        unsigned long long /*flags*/,
                                                        cudaDriverEntryPointQueryResult *status) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : reinterpret_cast<void *>(unsupported);
    if (status) {
        *status = cudaDriverEntryPointSuccess;
    }
    return cudaSuccess;
}

extern "C" CUresult cuCtxPopCurrent(CUcontext *popped) {
    if (popped) {
        *popped = context();
    }
    return CUDA_SUCCESS;
}

// clang-format off
RUNTIME(cudaGetDeviceCount, (int *count), *count = 1)
RUNTIME(cudaGetDevice, (int *device), *device = 0)
RUNTIME(cudaDriverGetVersion, (int *version), *version = CUDA_VERSION)
RUNTIME(cudaDeviceGetStreamPriorityRange, (int *least, int *most), *least = 0, *most = -5)
RUNTIME(cudaDeviceGetPCIBusId, (char *id, int size, int), snprintf(id, size, "0000:01:00.0"))
RUNTIME(cudaGetDeviceProperties, (cudaDeviceProp *p, int), *p = properties())
RUNTIME(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr which, int), *value = attribute(which))

DRIVER(cuDeviceGet, (CUdevice *device, int), *device = 0)
DRIVER(cuDeviceGetName, (char *name, int size, CUdevice), snprintf(name, size, NAME))
DRIVER(cuDeviceTotalMem, (size_t *size_bytes, CUdevice), *size_bytes = capacity_bytes())
DRIVER(cuDevicePrimaryCtxRetain, (CUcontext *c, CUdevice), *c = context())
DRIVER(cuDevicePrimaryCtxRelease, (CUdevice))
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice, unsigned *flags, int *on), *flags = 0, *on = 1)
DRIVER(cuCtxGetCurrent, (CUcontext *c), *c = context())
DRIVER(cuCtxSetCurrent, (CUcontext))
DRIVER(cuCtxPushCurrent, (CUcontext))

SAME(cuInit, (unsigned), cudaSuccess)
SAME(cuDriverGetVersion, (int *version), cudaDriverGetVersion(version))
SAME(cuDeviceGetCount, (int *count), cudaGetDeviceCount(count))
SAME(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice device),
     cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(which), device))
// clang-format on

} // namespace mock
