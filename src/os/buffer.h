/* Memory that disks and devices move data to and from. */
#ifndef EBB_OS_BUFFER_H
#define EBB_OS_BUFFER_H

#include "os/memory.h"

/* Zeroed memory that starts on a huge page and is made of them where the system allows. A forked
 * child does not inherit it. `size_bytes` is a multiple of the page size. NULL if refused. */
void *ebb_os_buffer_map(size_t size_bytes);
void ebb_os_buffer_unmap(void *buffer, size_t size_bytes);

#endif
