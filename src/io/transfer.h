/* One read or write on one file, and what each answer of the system means for it. */
#ifndef EBB_IO_TRANSFER_H
#define EBB_IO_TRANSFER_H

#include "ebbtide/queue.h"
#include "io/stripes.h"

typedef struct ebb_transfer {
    struct ebb_job *job;
    ebb_direction direction;
    char *buffer;
    ebb_file_range range;
    size_t moved_bytes;
    uint32_t retries;
    int errnum;                      /* why it failed, or 0 */
    struct ebb_transfer *next_spare; /* the io_uring engine's */
} ebb_transfer;

/* Takes in the result of one attempt to move the rest: a count of bytes, or a negated errno.
 * Returns true once the transfer has ended, well or badly, and false for another attempt. */
bool ebb_transfer_advance(ebb_transfer *transfer, int64_t result);

/* Raises the error of a transfer that failed. */
ebb_status ebb_transfer_fail(const ebb_transfer *transfer);

#endif
