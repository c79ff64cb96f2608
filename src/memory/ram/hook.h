/* The process's RAM, and the hook that makes it serve a library's large allocations. */
#ifndef EBB_RAM_HOOK_H
#define EBB_RAM_HOOK_H

#include "memory/ram/ram.h"

/* Made at the first call, with its fork handlers, and never destroyed. NULL if memory ran out. */
ebb_ram *ebb_process_ram(void);

/* Routes a loaded library's posix_memalign() and free() through it, for good: its
 * memory may be freed at any time. While it is closed, allocations are passed on. */
ebb_status ebb_hook_allocator(const char *library);

/* Tells it of a loaded library's large malloc() and posix_memalign() calls, for good. The
 * memory stays the C heap's, since any other library may free it. */
ebb_status ebb_hook_scratch(const char *library);

/* How many allocations have come through the hook, served or not: the proof that it works. */
uint64_t ebb_hook_call_count(void);

#endif
