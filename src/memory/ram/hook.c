#include "memory/ram/hook.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "os/rebind.h"

/* Blocks are aligned to a page, and no page is smaller. */
enum {
    BLOCK_ALIGNMENT = 4096
};

#define SMALLEST_SCRATCH_BYTES EBB_MIB

/* The library's only global state, besides that of the signal handler in os/trap.c. */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static ebb_ram *ram;
static atomic_uint_fast64_t large_calls;

static void before_fork(void) {
    ebb_ram_before_fork(ram);
}

static void after_fork(void) {
    ebb_ram_after_fork(ram);
}

static void in_forked_child(void) {
    ebb_ram_in_forked_child(ram);
}

static void create_ram(void) {
    if (ebb_ram_create(&ram) == EBB_OK &&
        pthread_atfork(before_fork, after_fork, in_forked_child) != 0) {
        ebb_ram_destroy(ram);
        ram = NULL;
    }
}

ebb_ram *ebb_process_ram(void) {
    pthread_once(&once, create_ram);
    return ram;
}

static int hooked_posix_memalign(void **address, size_t alignment, size_t size_bytes) {
    if (size_bytes >= EBB_SMALLEST_BLOCK_BYTES && alignment <= BLOCK_ALIGNMENT) {
        atomic_fetch_add(&large_calls, 1);
        void *block = ebb_ram_allocate(ram, size_bytes);
        if (block) {
            *address = block;
            return 0;
        }
    }
    return posix_memalign(address, alignment, size_bytes);
}

static void hooked_free(void *address) {
    bool may_be_ours = address && (uintptr_t)address % BLOCK_ALIGNMENT == 0;
    if (!may_be_ours || !ebb_ram_free(ram, address)) {
        free(address);
    }
}

ebb_status ebb_hook_allocator(const char *library) {
    if (!ebb_process_ram()) {
        return ebb_out_of_memory("the scheduler");
    }
    /* In this order, so that no block can reach the C heap's free(). */
    EBB_TRY(ebb_os_rebind(library, "free", (ebb_function)hooked_free));
    return ebb_os_rebind(library, "posix_memalign", (ebb_function)hooked_posix_memalign);
}

static void *watched_malloc(size_t size_bytes) {
    void *address = malloc(size_bytes);
    if (address && size_bytes >= SMALLEST_SCRATCH_BYTES) {
        ebb_ram_expect_scratch(ram, size_bytes);
    }
    return address;
}

static int watched_posix_memalign(void **address, size_t alignment, size_t size_bytes) {
    int error = posix_memalign(address, alignment, size_bytes);
    if (error == 0 && size_bytes >= SMALLEST_SCRATCH_BYTES) {
        ebb_ram_expect_scratch(ram, size_bytes);
    }
    return error;
}

ebb_status ebb_hook_scratch(const char *library) {
    if (!ebb_process_ram()) {
        return ebb_out_of_memory("the scheduler");
    }
    EBB_TRY(ebb_os_rebind(library, "malloc", (ebb_function)watched_malloc));
    return ebb_os_rebind(library, "posix_memalign", (ebb_function)watched_posix_memalign);
}

uint64_t ebb_hook_call_count(void) {
    return atomic_load(&large_calls);
}
