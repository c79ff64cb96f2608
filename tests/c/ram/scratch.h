/* Swap space in the working folder, and contents that can be told apart. */
#ifndef EBB_TEST_SCRATCH_H
#define EBB_TEST_SCRATCH_H

#include "ebbtide/queue.h"

/* On the thread engine, whose system calls a test can wrap. */
ebb_queue_options scratch_disk(void);

void fill_pattern(void *bytes, size_t size_bytes, uint64_t seed);
bool has_pattern(const void *bytes, size_t size_bytes, uint64_t seed);

#endif
