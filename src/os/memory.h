/* Mappings, and moving pages between them. Addresses and sizes are multiples of a page. */
#ifndef EBB_OS_MEMORY_H
#define EBB_OS_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ebbtide/status.h"

#define EBB_HUGE_PAGE_BYTES ((size_t)2 << 20)

size_t ebb_os_memory_page_bytes(void);

/* A private range of zeros with no pages yet, laid out for huge pages if it is large enough. */
ebb_status ebb_os_memory_reserve(size_t size_bytes, void **address);

void ebb_os_memory_unmap(void *address, size_t size_bytes);

/* Gives a private range its pages now, keeping its contents. */
void ebb_os_memory_populate(void *address, size_t size_bytes);

/* Moves the pages of one mapping over whatever is at `to`. With `keep_source` an empty mapping
 * stays at `from`, so that no other thread can be given that address. False if the kernel cannot.
 */
bool ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source);

/* Replace a range, in one step as other threads see it: by zeros, or by part of a file. */
ebb_status ebb_os_memory_map_zeros(void *address, size_t size_bytes);
ebb_status ebb_os_memory_map_file(void *address, size_t size_bytes, int descriptor, uint64_t offset,
                                  bool shared);

/* Takes a range's pages out of the process. What was written to a private range is lost. */
void ebb_os_memory_drop(void *address, size_t size_bytes);

/* Asks the kernel to reclaim the whole pages of any range, keeping their contents. */
void ebb_os_memory_page_out(const void *address, size_t size_bytes);

/* Gives the free parts of the C heap back to the system. */
void ebb_os_memory_trim_heap(void);

/* These two are for a mapping of a file. The second counts pages that are the process's own or in
 * the page cache, and all where there is no telling. */
void ebb_os_memory_read_ahead(void *address, size_t size_bytes, bool on);

/* Starts to read what a mapping of a file shows into the page cache. */
void ebb_os_memory_request(void *address, size_t size_bytes);
size_t ebb_os_memory_cached_bytes(const void *address, size_t size_bytes);

#endif
