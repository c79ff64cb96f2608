/* How much memory this process may have: the machine's, or less where a container limits it. */
#ifndef EBB_OS_CAPACITY_H
#define EBB_OS_CAPACITY_H

#include <stddef.h>

typedef struct ebb_capacity {
    size_t total_bytes;
    size_t available_bytes; /* what could still be had; 0 if unknown */
    size_t shared_bytes;    /* the lowest limit that other processes may be under too */
} ebb_capacity;

/* Heeds the process's control group and each of its ancestors, in both versions. `root` is the
 * folder that holds /proc and /sys: "" but in tests. */
ebb_capacity ebb_os_capacity(const char *root);

/* This process's part, as one of so many ranks on the machine. A limit that is its own already is
 * not divided again. */
size_t ebb_capacity_per_rank(ebb_capacity capacity, size_t rank_count);

#endif
