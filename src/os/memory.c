#include "os/memory.h"

#include <errno.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"

/* glibc 2.28, the oldest that PyTorch runs on, lacks all three names. An older kernel refuses them,
 * which each caller survives. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#define READ_WRITE (PROT_READ | PROT_WRITE)

static ebb_status refused(size_t size_bytes) {
    return ebb_fail_errno(EBB_NO_MEMORY, errno,
                          "cannot map %zu bytes (out of memory, or at vm.max_map_count)",
                          size_bytes);
}

static void prefer_huge_pages(void *address, size_t size_bytes) {
    if (size_bytes >= EBB_HUGE_PAGE_BYTES) {
        (void)madvise(address, size_bytes, MADV_HUGEPAGE);
    }
}

size_t ebb_os_memory_page_bytes(void) {
    return (size_t)getpagesize();
}

ebb_status ebb_os_memory_reserve(size_t size_bytes, void **address) {
    size_t slack = size_bytes >= EBB_HUGE_PAGE_BYTES ? EBB_HUGE_PAGE_BYTES : 0;
    char *start = mmap(NULL, size_bytes + slack, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        return refused(size_bytes);
    }
    size_t head = slack ? ebb_round_up((uintptr_t)start, slack) - (uintptr_t)start : 0;
    ebb_os_memory_unmap(start, head);
    ebb_os_memory_unmap(start + head + size_bytes, slack - head);
    prefer_huge_pages(start + head, size_bytes);
    *address = start + head;
    return EBB_OK;
}

void ebb_os_memory_unmap(void *address, size_t size_bytes) {
    /* At the limit on mappings, cutting one in two fails. The memory can still go. */
    if (size_bytes > 0 && munmap(address, size_bytes) != 0) {
        ebb_os_memory_drop(address, size_bytes);
    }
}

void ebb_os_memory_populate(void *address, size_t size_bytes) {
    if (madvise(address, size_bytes, MADV_POPULATE_WRITE) == 0) {
        return;
    }
    volatile char *bytes = address;
    for (size_t at = 0; at < size_bytes; at += ebb_os_memory_page_bytes()) {
        /* In one step, since another thread may be writing. */
        char value = bytes[at];
        (void)__sync_val_compare_and_swap(bytes + at, value, value);
    }
}

bool ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source) {
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED | (keep_source ? MREMAP_DONTUNMAP : 0);
    return mremap(from, size_bytes, size_bytes, flags, to) != MAP_FAILED;
}

ebb_status ebb_os_memory_map_zeros(void *address, size_t size_bytes) {
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    if (mmap(address, size_bytes, READ_WRITE, flags, -1, 0) == MAP_FAILED) {
        return refused(size_bytes);
    }
    prefer_huge_pages(address, size_bytes);
    return EBB_OK;
}

ebb_status ebb_os_memory_map_file(void *address, size_t size_bytes, int descriptor, uint64_t offset,
                                  bool shared) {
    int flags = MAP_FIXED | (shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE);
    if (mmap(address, size_bytes, READ_WRITE, flags, descriptor, (off_t)offset) == MAP_FAILED) {
        return refused(size_bytes);
    }
    return EBB_OK;
}

void ebb_os_memory_drop(void *address, size_t size_bytes) {
    (void)madvise(address, size_bytes, MADV_DONTNEED);
}

void ebb_os_memory_page_out(const void *address, size_t size_bytes) {
    size_t head = (uintptr_t)address % ebb_os_memory_page_bytes();
    (void)madvise((char *)address - head, size_bytes + head, MADV_PAGEOUT);
}

void ebb_os_memory_read_ahead(void *address, size_t size_bytes, bool on) {
    (void)madvise(address, size_bytes, on ? MADV_NORMAL : MADV_RANDOM);
}

void ebb_os_memory_request(void *address, size_t size_bytes) {
    (void)madvise(address, size_bytes, MADV_WILLNEED);
}

size_t ebb_os_memory_cached_bytes(const void *address, size_t size_bytes) {
    unsigned char states[512];
    size_t page_bytes = ebb_os_memory_page_bytes();
    size_t cached_bytes = 0;
    for (size_t at = 0; at < size_bytes; at += sizeof states * page_bytes) {
        size_t count = ebb_min(sizeof states, (size_bytes - at) / page_bytes);
        if (mincore((char *)address + at, count * page_bytes, states) != 0) {
            return size_bytes;
        }
        for (size_t i = 0; i < count; i++) {
            cached_bytes += states[i] & 1 ? page_bytes : 0;
        }
    }
    return cached_bytes;
}

void ebb_os_memory_trim_heap(void) {
#ifdef __GLIBC__
    (void)malloc_trim(0);
#endif
}
