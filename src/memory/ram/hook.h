/* The process's RAM, and the hook that makes it serve a library's large allocations. */
#ifndef EBB_RAM_HOOK_H
#define EBB_RAM_HOOK_H

#include "memory/ram/ram.h"

/* Made at the first call, with its fork handlers, and never destroyed. NULL if memory ran out. */
ebb_ram *ebb_process_ram(void);

typedef enum ebb_hook_kind {
    /* The pool serves the library's posix_memalign() and free(). */
    EBB_HOOK_HEAP,
    /* It serves c10::alloc_cpu() and c10::free_cpu(), whatever allocator is behind those. */
    EBB_HOOK_C10,
    /* It only hears of large malloc() and posix_memalign() calls. The memory stays the C heap's,
     * since any other library may free it. */
    EBB_HOOK_SCRATCH
} ebb_hook_kind;

/* Hooks a loaded library for good: its memory may be freed at any time. While RAM is closed,
 * allocations are passed on. One thread at a time may call this. */
ebb_status ebb_hook(const char *library, ebb_hook_kind kind);

/* How many allocations have come through the hook, served or not: the proof that it works. */
uint64_t ebb_hook_call_count(void);

#endif
