// Copies, which take the link's time. One that involves pageable memory holds up the host.
#include "mock.h"

#include <cstring>

namespace mock {

extern "C" cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size_bytes,
                                       cudaMemcpyKind /*kind*/, cudaStream_t handle) {
    LOCKED;
    if (!size_bytes) {
        return cudaSuccess;
    }
    if (!to || !from) {
        return fail(cudaErrorInvalidValue);
    }
    Stream &stream = stream_of(handle);
    const bool goes_up = is_on_device(to), stays = goes_up && is_on_device(from);
    const auto bytes = static_cast<double>(size_bytes);
    counter(stays ? "inside_bytes" : goes_up ? "to_device_bytes" : "to_host_bytes") += bytes;
    occupy(stream, bytes / (stays ? memory_bytes_per_s() / 2 : setting("RIG_LINK_GBPS", 50) * 1e9));
    if (is_dry() && !goes_up && size_bytes <= sizeof(double)) {
        memset(to, 0, size_bytes); // what .item() reads
    }
    submit(stream, [to = reach(to), from = reach(from), size_bytes] {
        memmove(to, from, size_bytes);
        release(to, size_bytes);
        release(from, size_bytes);
    });
    if (!stays && !is_pinned(goes_up ? from : to, size_bytes)) {
        wait_for_stream(stream);
    }
    return cudaSuccess;
}

extern "C" cudaError_t cudaMemcpy(void *to, const void *from, size_t size_bytes,
                                  cudaMemcpyKind kind) {
    const cudaError_t error = cudaMemcpyAsync(to, from, size_bytes, kind, nullptr);
    return error ? error : cudaStreamSynchronize(nullptr);
}

extern "C" cudaError_t cudaMemsetAsync(void *to, int value, size_t size_bytes,
                                       cudaStream_t handle) {
    LOCKED;
    submit(stream_of(handle), [to = reach(to), value, size_bytes] {
        memset(to, value, size_bytes);
        release(to, size_bytes);
    });
    return cudaSuccess;
}

// clang-format off
SAME(cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t size, CUstream stream),
     cudaMemcpyAsync(to, (void *)from, size, cudaMemcpyDefault, stream))
SAME(cuMemcpyHtoDAsync, (CUdeviceptr to, const void *from, size_t size, CUstream stream),
     cudaMemcpyAsync((void *)to, from, size, cudaMemcpyDefault, stream))
SAME(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t size, CUstream stream),
     cudaMemsetAsync((void *)to, value, size, stream))
// clang-format on

} // namespace mock
