/* What the memories need of a disk queue and its files, beyond the public interface. */
#ifndef EBB_IO_QUEUE_FILES_H
#define EBB_IO_QUEUE_FILES_H

#include "ebbtide/queue.h"

/* Submits a request, but may leave the engine asleep until `ebb_queue_start_gathered`, which must
 * come before any wait. Each waking takes a core from the computation, so requests share one.
 * The caller serialises these two. */
ebb_status ebb_queue_gather(ebb_queue *queue, const ebb_request *request, ebb_ticket *ticket);
void ebb_queue_start_gathered(ebb_queue *queue);

/* Where an offset lies, for mapping what has been reserved or written. The place is contiguous up
 * to the end of its stripe. The size of the file is the queue's to change. */
typedef struct ebb_file_place {
    int descriptor;
    uint64_t offset;
} ebb_file_place;

ebb_file_place ebb_queue_locate(const ebb_queue *queue, uint64_t offset);

/* Gives a range's disk space back, where the filesystem can. */
void ebb_queue_discard(ebb_queue *queue, uint64_t offset, uint64_t size_bytes);

/* Writes out what the page cache holds of the files, and drops whatever is no longer mapped. */
ebb_status ebb_queue_drop_cache(ebb_queue *queue);

/* How many more bytes of the striped range could be reserved now. */
uint64_t ebb_queue_free_bytes(const ebb_queue *queue);

/* Fails with EBB_DISK_FULL if overwriting so much of the striped range might find a disk full,
 * although it has been reserved. */
ebb_status ebb_queue_check_room(const ebb_queue *queue, uint64_t size_bytes);

/* In the child of a fork, which has none of the queue's threads: closes the child's descriptors
 * without disturbing the parent, and takes no lock. The queue must not be used again. */
void ebb_queue_abandon(ebb_queue *queue);

#endif
