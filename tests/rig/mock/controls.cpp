// What tests set and count, and the errors that calls return.
#include "mock.h"

#include <cstdlib>
#include <utility>

namespace mock {
namespace {
thread_local cudaError_t last_error;
}

double &setting(const std::string &name, double usual) {
    static auto &settings = *new std::map<std::string, double>;
    auto [entry, is_new] = settings.try_emplace(name, usual);
    if (const char *text = is_new ? getenv(name.c_str()) : nullptr) {
        entry->second = strtod(text, nullptr);
    }
    return entry->second;
}

double &counter(const std::string &name) {
    static auto &counters = *new std::map<std::string, double>;
    return counters[name];
}

bool is_dry() {
    static const char *const text = getenv("RIG_DRY");
    return text && strtod(text, nullptr) != 0;
}

cudaError_t fail(cudaError_t error) {
    return last_error = error;
}

CUresult as_driver(const char *name, const std::function<cudaError_t()> &call) {
    {
        LOCKED;
        counter("driver_calls")++;

        if (const double error = setting(std::string("RIG_FAIL_") + name); error != 0) {
            return static_cast<CUresult>(error);
        }
    }
    const cudaError_t before = last_error; // which is the runtime's alone
    const cudaError_t result = call();
    last_error = before;
    return static_cast<CUresult>(result);
}

extern "C" double rig_counter(const char *name) {
    LOCKED;
    return counter(name);
}

// Returns the value that it had.
extern "C" double rig_set(const char *name, double value, double usual) {
    LOCKED;
    return std::exchange(setting(name, usual), value);
}

extern "C" cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

extern "C" cudaError_t cudaPeekAtLastError() {
    return last_error;
}

extern "C" CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                                  : "CUDA_ERROR";
    return CUDA_SUCCESS;
}

extern "C" CUresult cuGetErrorString(CUresult error, const char **words) {
    *words = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the mock refuses";
    return CUDA_SUCCESS;
}

} // namespace mock
