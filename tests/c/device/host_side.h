/* Watches what the memory does on the host, through wrapped functions. */
#ifndef EBB_TEST_HOST_SIDE_H
#define EBB_TEST_HOST_SIDE_H

#include "ebbtide/adamw.h"
#include "ebbtide/queue.h"

typedef struct host_side {
    size_t mapped_bytes; /* the pool's, pinned or not */
    size_t peak_mapped_bytes;
    size_t map_count;
    bool damages_reads;
    bool fails_writes;
} host_side;

extern host_side host;

ebb_status __real_ebb_adamw_update(const ebb_adamw_options *options,
                                   const ebb_adamw_arrays *arrays);

#endif
