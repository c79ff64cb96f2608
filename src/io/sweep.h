/* Measures a disk by sweeping over the start of a disk queue with one folder, as fast as it can. */
#ifndef EBB_IO_SWEEP_H
#define EBB_IO_SWEEP_H

#include "ebbtide/queue.h"

typedef struct ebb_sweep {
    ebb_direction direction;
    uint64_t range_bytes; /* reserved or written; rounded down to whole blocks */
    uint32_t passes;
    size_t outstanding; /* requests, one block each, that are submitted and not waited for */
    uint64_t limit_ns;  /* only the first request is submitted later than this */
    /* The results. */
    uint64_t moved_bytes;
    uint64_t elapsed_ns;
} ebb_sweep;

/* Writing overwrites the range, with bytes that neither compress nor repeat within a block. */
ebb_status ebb_sweep_run(ebb_queue *queue, ebb_sweep *sweep);

static inline double ebb_sweep_bytes_per_s(const ebb_sweep *sweep) {
    return (double)sweep->moved_bytes * 1e9 / (double)sweep->elapsed_ns;
}

#endif
