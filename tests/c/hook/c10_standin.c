/* Plays a libc10.so with an allocator of its own inside, which survives no foreign address. */
#include <stdlib.h>

#include "c10.h"

#define ARENA_BYTES ((size_t)64 << 20)

/* What it hands out is aligned like a block of the pool, so that only the pool can tell. */
enum {
    ALIGNMENT = 4096
};

static _Alignas(ALIGNMENT) char arena[ARENA_BYTES];
static size_t used_bytes;

void *alloc_cpu(size_t size_bytes) __asm__("_ZN3c109alloc_cpuEm");
void free_cpu(void *address) __asm__("_ZN3c108free_cpuEPv");
c10_allocator *get_cpu_allocator(void) __asm__(C10_GET_CPU_ALLOCATOR);

void *alloc_cpu(size_t size_bytes) {
    char *address = arena + used_bytes;
    used_bytes += (size_bytes / ALIGNMENT + 1) * ALIGNMENT;
    if (used_bytes > ARENA_BYTES) {
        abort();
    }
    return address;
}

void free_cpu(void *address) {
    if ((uintptr_t)address - (uintptr_t)arena >= used_bytes) {
        abort();
    }
}

static void delete_data(void *address) {
    free_cpu(address);
}

static c10_data allocate(c10_allocator *self, size_t size_bytes) {
    (void)self;
    void *address = alloc_cpu(size_bytes);
    return (c10_data){address, delete_data, address, 0};
}

c10_allocator *get_cpu_allocator(void) {
    static const c10_allocator_methods methods = {.allocate = allocate};
    static c10_allocator allocator = {&methods};
    return &allocator;
}
