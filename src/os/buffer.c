#include "os/buffer.h"

#include <sys/mman.h>

#include "base/numbers.h"

void *ebb_os_buffer_map(size_t size_bytes) {
    size_t reserved_bytes = ebb_max(size_bytes, EBB_HUGE_PAGE_BYTES); /* less is not aligned */
    void *buffer = NULL;
    if (ebb_os_memory_reserve(reserved_bytes, &buffer) != EBB_OK) {
        return NULL;
    }
    ebb_os_memory_unmap((char *)buffer + size_bytes, reserved_bytes - size_bytes);
    /* Copy-on-write after a fork would move the pages from under a device that has them pinned. */
    (void)madvise(buffer, size_bytes, MADV_DONTFORK);
    return buffer;
}

void ebb_os_buffer_unmap(void *buffer, size_t size_bytes) {
    ebb_os_memory_unmap(buffer, size_bytes);
}
