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

#define C10_ALLOC_CPU "_ZN3c109alloc_cpuEm"
#define C10_FREE_CPU "_ZN3c108free_cpuEPv"

/* The library's only global state, besides that of the signal handler in os/trap.c. */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static ebb_ram *ram;
static atomic_uint_fast64_t large_calls;
static void *(*original_alloc_cpu)(size_t);
static void (*original_free_cpu)(void *);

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

static void *take_from_pool(size_t size_bytes) {
    if (size_bytes < EBB_SMALLEST_BLOCK_BYTES) {
        return NULL;
    }
    atomic_fetch_add(&large_calls, 1);
    return ebb_ram_allocate(ram, size_bytes);
}

static bool give_to_pool(void *address) {
    bool may_be_ours = address && (uintptr_t)address % BLOCK_ALIGNMENT == 0;
    return may_be_ours && ebb_ram_free(ram, address);
}

static int hooked_posix_memalign(void **address, size_t alignment, size_t size_bytes) {
    void *block = alignment <= BLOCK_ALIGNMENT ? take_from_pool(size_bytes) : NULL;
    if (!block) {
        return posix_memalign(address, alignment, size_bytes);
    }
    *address = block;
    return 0;
}

static void hooked_free(void *address) {
    if (!give_to_pool(address)) {
        free(address);
    }
}

static ebb_status hook_heap(const char *library) {
    /* In this order, so that no block can reach the C heap's free(). */
    EBB_TRY(ebb_os_rebind(library, "free", (ebb_function)hooked_free));
    return ebb_os_rebind(library, "posix_memalign", (ebb_function)hooked_posix_memalign);
}

/* The original throws when memory runs out, so nothing here may need cleaning up. */
static void *hooked_alloc_cpu(size_t size_bytes) {
    void *block = take_from_pool(size_bytes);
    return block ? block : original_alloc_cpu(size_bytes);
}

static void hooked_free_cpu(void *address) {
    if (!give_to_pool(address)) {
        original_free_cpu(address);
    }
}

/* Other libraries that call these two keep the originals of both, and so never meet a block. */
static ebb_status hook_c10(const char *library) {
    ebb_function alloc_cpu = NULL;
    ebb_function free_cpu = NULL;
    EBB_TRY(ebb_os_find_import(library, C10_ALLOC_CPU, &alloc_cpu));
    EBB_TRY(ebb_os_find_import(library, C10_FREE_CPU, &free_cpu));
    original_alloc_cpu = (void *(*)(size_t))alloc_cpu;
    original_free_cpu = (void (*)(void *))free_cpu;
    EBB_TRY(ebb_os_rebind(library, C10_FREE_CPU, (ebb_function)hooked_free_cpu));
    return ebb_os_rebind(library, C10_ALLOC_CPU, (ebb_function)hooked_alloc_cpu);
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

static ebb_status hook_scratch(const char *library) {
    EBB_TRY(ebb_os_rebind(library, "malloc", (ebb_function)watched_malloc));
    return ebb_os_rebind(library, "posix_memalign", (ebb_function)watched_posix_memalign);
}

ebb_status ebb_hook(const char *library, ebb_hook_kind kind) {
    if (!ebb_process_ram()) {
        return ebb_out_of_memory("the scheduler");
    }
    switch (kind) {
    case EBB_HOOK_HEAP:
        return hook_heap(library);
    case EBB_HOOK_C10:
        return hook_c10(library);
    case EBB_HOOK_SCRATCH:
        return hook_scratch(library);
    }
    return ebb_fail(EBB_INVALID, "unknown kind of hook %d", (int)kind);
}

uint64_t ebb_hook_call_count(void) {
    return atomic_load(&large_calls);
}
