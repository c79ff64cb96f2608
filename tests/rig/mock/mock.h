// One mock GPU behind CUDA's runtime and driver interfaces. It is preloaded as libcuda.so.1.
#ifndef RIG_MOCK_H
#define RIG_MOCK_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

namespace mock {

// One lock guards all that follows. Nothing is destroyed, since CUDA is called at exit too.
inline std::mutex lock;
#define LOCKED const std::lock_guard<std::mutex> locked(mock::lock)

// A function of the runtime or the driver that does one thing under the lock, and succeeds.
#define RUNTIME(name, parameters, ...)       \
    extern "C" cudaError_t name parameters { \
        LOCKED;                              \
        __VA_ARGS__;                         \
        return cudaSuccess;                  \
    }
#define DRIVER(name, parameters, ...)     \
    extern "C" CUresult name parameters { \
        LOCKED;                           \
        __VA_ARGS__;                      \
        return CUDA_SUCCESS;              \
    }
// A function of the driver that does what one of the runtime's does. A test can make it fail.
#define SAME(name, parameters, call)                         \
    extern "C" CUresult name parameters {                    \
        return mock::as_driver(#name, [&] { return call; }); \
    }

// controls.cpp

// From the environment variable of that name, unless a test has set it.
double &setting(const std::string &name, double usual = 0);
double &counter(const std::string &name);
bool is_dry();
cudaError_t fail(cudaError_t error);
CUresult as_driver(const char *name, const std::function<cudaError_t()> &call);

// memory.cpp

size_t capacity_bytes();
bool is_on_device(const void *address);
bool is_pinned(const void *address, size_t size_bytes = 1);
// The host cannot touch a device address: the bytes are reached through a second mapping.
char *reach(const void *address);
// Takes reached bytes out of the process's resident size, and loses none.
void release(const char *reached, size_t size_bytes);

// streams.cpp

// Work is done only when something that is ordered after it is, so as late as it may be.
struct Stream {
    std::deque<std::function<void()>> queue;
    size_t done = 0;
    double free_at_s = 0;
};

Stream &stream_of(cudaStream_t handle);
void occupy(Stream &stream, double seconds);
void submit(Stream &stream, std::function<void()> work);
void wait_for_stream(Stream &stream);
void wait_for_device();

// kernels.cpp

double memory_bytes_per_s();

} // namespace mock

#endif
