/* As much of libc10.so's binary interface as it takes to allocate a tensor's memory from C. */
#ifndef EBB_TEST_C10_H
#define EBB_TEST_C10_H

#include <stddef.h>
#include <stdint.h>

/* c10::DataPtr. C returns a struct of this size as C++ does, in memory that the caller provides. */
typedef struct c10_data {
    void *address;
    void (*deleter)(void *context);
    void *context;
    int16_t device;
} c10_data;

typedef struct c10_allocator c10_allocator;

typedef struct c10_allocator_methods {
    void *destructors[2];
    c10_data (*allocate)(c10_allocator *self, size_t size_bytes);
} c10_allocator_methods;

struct c10_allocator {
    const c10_allocator_methods *methods;
};

#define C10_GET_CPU_ALLOCATOR "_ZN3c1015GetCPUAllocatorEv"

#endif
