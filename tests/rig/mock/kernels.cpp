// Kernels and cuBLAS. Only a dry run launches them, and they only take the time of a rough device.
#include "mock.h"

#include <cstdio>

namespace mock {
namespace {
using Pointer = void *;
thread_local cudaStream_t blas_stream;
thread_local cudaLaunchConfig_t pushed;

// With RIG_SPEED=inf the device takes no time, which leaves the host's share.
double speed() {
    return setting("RIG_SPEED", 1);
}

cudaError_t launch(cudaStream_t stream, double flops, double bytes) {
    if (!is_dry()) {
        fputs("rig: a CUDA kernel was launched: its operator is not redirected\n", stderr);
        return fail(cudaErrorNotSupported);
    }
    LOCKED;
    const double seconds = (2e-6 + flops / 600e12) / speed() + bytes / memory_bytes_per_s();
    counter("kernels")++;
    counter("kernel_seconds") += seconds;
    occupy(stream_of(stream), seconds);
    return cudaSuccess;
}

cudaError_t launch_threads(cudaStream_t stream, dim3 grid, dim3 block) {
    constexpr double BYTES_PER_THREAD = 32;
    return launch(stream, 0,
                  BYTES_PER_THREAD * grid.x * grid.y * grid.z * block.x * block.y * block.z);
}

int multiply(double m, double n, double k, double batch = 1) {
    return launch(blas_stream, 2 * m * n * k * batch, 0);
}
} // namespace

double memory_bytes_per_s() {
    return 2.5e12 * speed();
}

// A kernel of operators.cpp computes at once, so all before it on its stream must be done.
extern "C" void rig_begin_kernel(cudaStream_t stream) {
    LOCKED;
    counter("kernels")++;
    wait_for_stream(stream_of(stream));
}

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                                cudaStream_t stream) {
    pushed = {grid, block, shared_bytes, stream};
    return 0;
}

extern "C" int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                          cudaStream_t *stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared_bytes = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return 0;
}

extern "C" cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void * /*function*/) {
    *found = {};
    found->maxThreadsPerBlock = 1024;
    found->numRegs = 32;
    found->ptxVersion = found->binaryVersion = 90;
    return cudaSuccess;
}

#define LAUNCH(name, parameters, ...)        \
    extern "C" cudaError_t name parameters { \
        return launch_threads(__VA_ARGS__);  \
    }
#define BLAS(name, parameters, ...)  \
    extern "C" int name parameters { \
        __VA_ARGS__;                 \
        return 0;                    \
    }
#define PRODUCT(name, parameters, ...) \
    extern "C" int name parameters {   \
        return multiply(__VA_ARGS__);  \
    }

// clang-format off
RUNTIME(__cudaGetKernel, (Pointer *kernel, Pointer function), *kernel = function)
RUNTIME(cudaFuncSetAttribute, (const void *, cudaFuncAttribute, int))
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int *n, const void *, int, size_t), *n = 2)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
        (int *n, const void *, int, size_t, unsigned), *n = 2)

LAUNCH(__cudaLaunchKernel, (Pointer, dim3 grid, dim3 block, Pointer *, size_t, cudaStream_t s),
       s, grid, block)
LAUNCH(cudaLaunchKernel, (const void *, dim3 grid, dim3 block, Pointer *, size_t, cudaStream_t s),
       s, grid, block)
LAUNCH(cudaLaunchKernelExC, (const cudaLaunchConfig_t *c, const void *, Pointer *),
       c->stream, c->gridDim, c->blockDim)

BLAS(cublasCreate_v2, (Pointer *handle), *handle = &lock)
BLAS(cublasDestroy_v2, (Pointer))
BLAS(cublasSetStream_v2, (Pointer, cudaStream_t s), blas_stream = s)
BLAS(cublasSetWorkspace_v2, (Pointer))
BLAS(cublasSetMathMode, (Pointer))
BLAS(cublasGetMathMode, (Pointer, int *mode), *mode = 0)
BLAS(cublasSetPointerMode_v2, (Pointer))
BLAS(cublasGetPointerMode_v2, (Pointer, int *mode), *mode = 0)

PRODUCT(cublasSgemm_v2, (Pointer, int, int, int m, int n, int k), m, n, k)
PRODUCT(cublasGemmEx, (Pointer, int, int, int m, int n, int k), m, n, k)
PRODUCT(cublasSgemmStridedBatched,
        (Pointer, int, int, int m, int n, int k, Pointer, Pointer, int, long, Pointer, int, long,
         Pointer, Pointer, int, long, int batch),
        m, n, k, batch)
PRODUCT(cublasGemmStridedBatchedEx,
        (Pointer, int, int, int m, int n, int k, Pointer, Pointer, int, int, long, Pointer, int,
         int, long, Pointer, Pointer, int, int, long, int batch),
        m, n, k, batch)
// clang-format on

} // namespace mock
