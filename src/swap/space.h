/* Swap space: hands out extents of a disk queue's range, and keeps them from being reused while a
 * forked child may still have them mapped. */
#ifndef EBB_SWAP_SPACE_H
#define EBB_SWAP_SPACE_H

#include "base/list.h"
#include "base/size_class.h"
#include "ebbtide/queue.h"

/* The disk queue's stripe. No chunk is larger, and none crosses from one stripe into the next. */
#define EBB_STRIPE_BYTES (32 * EBB_MIB)

typedef struct ebb_extent {
    ebb_link link; /* in a free list or the quarantine */
    uint64_t offset;
    size_t class_bytes;
    size_t reserved_bytes;
    size_t references;
    bool mapped;           /* some part has been mapped into the process */
    uint64_t taken_fork;   /* the count of forks when it was handed out */
    uint64_t dropped_fork; /* and when it was given back */
    uint64_t dropped_step;
} ebb_extent;

/* All zeros but for `queue` is an empty space. */
typedef struct ebb_space {
    ebb_queue *queue;
    ebb_list free[EBB_CLASS_COUNT];
    ebb_list quarantine;
    ebb_list children;
    uint64_t end_offset;
    uint64_t fork_count;
    uint64_t unwatched_fork; /* the latest whose child could not be watched, and so never ends */
    uint64_t step_count;
    size_t reserved_bytes;
} ebb_space;

/* An extent with `size_bytes` set aside on disk, and one reference. */
ebb_status ebb_space_take(ebb_space *space, size_t size_bytes, ebb_extent **extent);

/* Drops one reference. Takes NULL. */
void ebb_space_drop(ebb_space *space, ebb_extent *extent);

/* Whether a living child may have the extent mapped, so that it must not be written. */
bool ebb_space_is_shared(const ebb_space *space, const ebb_extent *extent);

/* Once a step: gives the disk back what has long been unused. */
void ebb_space_tidy(ebb_space *space);

void ebb_space_before_fork(ebb_space *space);
void ebb_space_after_fork(ebb_space *space);

/* Frees the bookkeeping, once every extent has been dropped. Leaves the disk queue alone. */
void ebb_space_free(ebb_space *space);

/* The rates are 0 until `least_bytes` have gone that way. */
typedef struct ebb_disk_facts {
    uint64_t moved_bytes;
    double read_bytes_per_s;
    double write_bytes_per_s;
    bool in_memory;
} ebb_disk_facts;

ebb_disk_facts ebb_space_facts(const ebb_space *space, size_t least_bytes);

/* What it has, and what it can still get. */
uint64_t ebb_space_capacity_bytes(const ebb_space *space);

/* A measured rate, or for 0 a guess. */
static inline double ebb_disk_rate(double bytes_per_s) {
    return bytes_per_s > 0 ? bytes_per_s : 1e9;
}

#endif
