// Device memory, which faults if the host touches it, and pinned memory.
#include "mock.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace mock {
namespace {
constexpr size_t ARENA_BYTES = size_t(1) << 43, PAGE_BYTES = 2 << 20, HOST_PAGE_BYTES = 4096;
int arena_file;
char *arena, *mirror;
size_t arena_top, used_bytes;
using Ranges = std::map<const char *, size_t>;
Ranges &allocations = *new Ranges, &pinned = *new Ranges;
// Those of expandable segments, by size. Each is larger than the device, so they must be reused.
auto &freed_ranges = *new std::multimap<size_t, char *>;

size_t whole_pages(size_t size_bytes) {
    return (size_bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

void make_arena() {
    arena_file = memfd_create("device", MFD_CLOEXEC);
    mirror = static_cast<char *>(mmap(nullptr, ARENA_BYTES, PROT_READ | PROT_WRITE,
                                      MAP_SHARED | MAP_NORESERVE, arena_file, 0));
    void *range = mmap(nullptr, ARENA_BYTES + PAGE_BYTES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (ftruncate(arena_file, ARENA_BYTES) || mirror == MAP_FAILED || range == MAP_FAILED) {
        perror("rig");
        abort();
    }
    arena = reinterpret_cast<char *>(whole_pages(reinterpret_cast<size_t>(range)));
}

char *reserve(size_t size_bytes) {
    if (!arena) {
        make_arena();
    }
    if (auto freed = freed_ranges.extract(size_bytes)) {
        return freed.mapped();
    }
    if (arena_top + whole_pages(size_bytes) > ARENA_BYTES) {
        fputs("rig: the device's addresses have run out\n", stderr);
        abort();
    }
    return arena + std::exchange(arena_top, arena_top + whole_pages(size_bytes));
}

void discard(const void *address, size_t size_bytes) {
    fallocate(arena_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<const char *>(address) - arena, static_cast<off_t>(size_bytes));
}

bool take(size_t size_bytes) {
    const bool fits = used_bytes + size_bytes <= capacity_bytes();
    used_bytes += fits ? size_bytes : 0;
    return fits;
}

size_t free_bytes() {
    return capacity_bytes() > used_bytes ? capacity_bytes() - used_bytes : 0;
}
} // namespace

size_t capacity_bytes() {
    return static_cast<size_t>(setting("RIG_DEVICE_MIB", 80 << 10) * (1 << 20));
}

bool is_on_device(const void *address) {
    return arena && address >= arena && address < arena + ARENA_BYTES;
}

bool is_pinned(const void *address, size_t size_bytes) {
    const char *first = static_cast<const char *>(address);
    auto range = pinned.upper_bound(first);
    if (range == pinned.begin()) {
        return false;
    }
    --range;
    return first + size_bytes <= range->first + range->second;
}

char *reach(const void *address) {
    char *bytes = static_cast<char *>(const_cast<void *>(address));
    return is_on_device(address) ? mirror + (bytes - arena) : bytes;
}

void release(const char *reached, size_t size_bytes) {
    const bool is_mirrored = mirror && reached >= mirror && reached < mirror + ARENA_BYTES;
    if (is_mirrored && size_bytes >= HOST_PAGE_BYTES && setting("RIG_HIDE_RAM", 1) != 0) {
        const size_t page = reinterpret_cast<size_t>(reached) & ~(HOST_PAGE_BYTES - 1);
        madvise(reinterpret_cast<void *>(page), size_bytes, MADV_DONTNEED);
    }
}

extern "C" void *rig_reach(const void *address) {
    return reach(address);
}

extern "C" void rig_release(void *reached, size_t size_bytes) {
    LOCKED;
    release(static_cast<char *>(reached), size_bytes);
}

extern "C" cudaError_t cudaMalloc(void **address, size_t size_bytes) {
    LOCKED;
    size_bytes = whole_pages(size_bytes);
    if (!take(size_bytes)) {
        return fail(cudaErrorMemoryAllocation);
    }
    counter("device_allocations")++;
    *address = reserve(size_bytes);
    allocations[static_cast<char *>(*address)] = size_bytes;
    return cudaSuccess;
}

extern "C" cudaError_t cudaFree(void *address) {
    LOCKED;
    if (!address) {
        return cudaSuccess;
    }
    wait_for_device();
    auto found = allocations.extract(static_cast<char *>(address));
    if (!found) {
        return fail(cudaErrorInvalidValue);
    }
    counter("device_frees")++;
    used_bytes -= found.mapped();
    discard(address, found.mapped());
    return cudaSuccess;
}

// For expandable segments. A handle is its size.
extern "C" CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size_bytes,
                                const CUmemAllocationProp * /*properties*/,
                                unsigned long long /*flags*/) {
    LOCKED;
    *handle = size_bytes;
    return take(size_bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

// A dry run never touches pinned memory, so it may pin more than the machine has. Swapping would
// touch it, and so finds the disk full.
extern "C" int fallocate(int file, int mode, off_t offset, off_t size_bytes) {
    if (is_dry() && !mode && offset + size_bytes > 1 << 30) {
        errno = ENOSPC;
        return -1;
    }
    return static_cast<int>(syscall(SYS_fallocate, file, mode, offset, size_bytes));
}

extern "C" int fallocate64(int file, int mode, off_t offset, off_t size_bytes) {
    return fallocate(file, mode, offset, size_bytes);
}

extern "C" int madvise(void *address, size_t size_bytes, int advice) noexcept {
    if (is_dry() && advice == MADV_POPULATE_WRITE) {
        return 0;
    }
    return static_cast<int>(syscall(SYS_madvise, address, size_bytes, advice));
}

extern "C" cudaError_t cudaHostRegister(void *address, size_t size_bytes, unsigned /*flags*/) {
    LOCKED;
    if (is_pinned(address)) {
        return fail(cudaErrorHostMemoryAlreadyRegistered);
    }
    madvise(address, size_bytes, MADV_POPULATE_WRITE);
    pinned[static_cast<char *>(address)] = size_bytes;
    counter("pins")++;
    counter("pinned_bytes") += static_cast<double>(size_bytes);
    return cudaSuccess;
}

extern "C" cudaError_t cudaHostUnregister(void *address) {
    LOCKED;
    auto found = pinned.extract(static_cast<char *>(address));
    if (!found) {
        return fail(cudaErrorHostMemoryNotRegistered);
    }
    counter("unpins")++;
    counter("pinned_bytes") -= static_cast<double>(found.mapped());
    return cudaSuccess;
}

extern "C" cudaError_t cudaHostAlloc(void **address, size_t size_bytes, unsigned flags) {
    *address = valloc(size_bytes);
    return cudaHostRegister(*address, size_bytes, flags);
}

extern "C" cudaError_t cudaFreeHost(void *address) {
    cudaDeviceSynchronize();
    const cudaError_t result = cudaHostUnregister(address);
    free(address);
    return result;
}

extern "C" cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *address) {
    LOCKED;
    *found = {};
    if (is_on_device(address)) {
        found->type = cudaMemoryTypeDevice;
    } else {
        found->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
        found->hostPointer = const_cast<void *>(address);
    }
    found->devicePointer = found->type ? const_cast<void *>(address) : nullptr;
    return cudaSuccess;
}

extern "C" CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *address,
                                              unsigned /*flags*/) {
    LOCKED;
    *mapped = reinterpret_cast<CUdeviceptr>(address);
    return is_pinned(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// clang-format off
RUNTIME(cudaMemGetInfo, (size_t *left, size_t *all), *left = free_bytes(), *all = capacity_bytes())

DRIVER(cuMemAddressReserve, (CUdeviceptr *p, size_t size, size_t, CUdeviceptr, unsigned long long),
       *p = (CUdeviceptr)reserve(size))
DRIVER(cuMemAddressFree, (CUdeviceptr p, size_t size), freed_ranges.emplace(size, (char *)p))
DRIVER(cuMemGetAllocationGranularity,
       (size_t *size, const CUmemAllocationProp *, CUmemAllocationGranularity_flags),
       *size = PAGE_BYTES)
DRIVER(cuMemRelease, (CUmemGenericAllocationHandle handle), used_bytes -= handle)
DRIVER(cuMemMap, (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))
DRIVER(cuMemUnmap, (CUdeviceptr p, size_t size), discard((void *)p, size))
DRIVER(cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc *, size_t))

SAME(cuMemAlloc, (CUdeviceptr *p, size_t size), cudaMalloc((void **)p, size))
SAME(cuMemFree, (CUdeviceptr p), cudaFree((void *)p))
SAME(cuMemGetInfo, (size_t *left, size_t *all), cudaMemGetInfo(left, all))
SAME(cuMemHostRegister, (void *p, size_t size, unsigned flags), cudaHostRegister(p, size, flags))
SAME(cuMemHostUnregister, (void *p), cudaHostUnregister(p))
// clang-format on

} // namespace mock
