/* An io_uring, driven by one thread, which other threads can wake. Functions that can fail return
 * a negated errno. A build without liburing can neither open nor drive one. */
#ifndef EBB_OS_RING_H
#define EBB_OS_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ebb_os_ring ebb_os_ring;

/* Opens a ring for `depth` operations at once, and proves that the kernel will run them. */
int ebb_os_ring_open(uint32_t depth, ebb_os_ring **ring);

/* Needs every operation to have completed. */
void ebb_os_ring_close(ebb_os_ring *ring);

/* Closes a forked child's descriptors. */
void ebb_os_ring_abandon(ebb_os_ring *ring);

/* Adds a read or a write, which the next ebb_os_ring_enter() starts. `tag` is not NULL. */
void ebb_os_ring_add(ebb_os_ring *ring, bool write, int descriptor, void *buffer, size_t size_bytes,
                     uint64_t offset, void *tag);

/* Starts what was added, and sleeps until something completes or ebb_os_ring_wake() is called. */
int ebb_os_ring_enter(ebb_os_ring *ring);

/* Takes back one operation that a failed ebb_os_ring_enter() did not start: its tag, or NULL. */
void *ebb_os_ring_retract(ebb_os_ring *ring);

/* The tag of one completed operation, or NULL. `*result` is its bytes moved or negated errno. */
void *ebb_os_ring_reap(ebb_os_ring *ring, int64_t *result);

/* Ends the current or the next sleep. May be called from any thread. */
void ebb_os_ring_wake(ebb_os_ring *ring);

#endif
