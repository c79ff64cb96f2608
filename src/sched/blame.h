/* What could not move when a budget was in most danger, so that a message can name it. */
#ifndef EBB_SCHED_BLAME_H
#define EBB_SCHED_BLAME_H

#include "sched/piece.h"

enum {
    EBB_MOST_CULPRITS = 6,
    /* Besides the roles, where activations include all else that a pass has made: */
    EBB_MADE_BETWEEN_PASSES = EBB_ROLE_UNKNOWN,
    EBB_CULPRIT_KIND_COUNT
};

typedef struct ebb_culprit {
    int kind;
    uint64_t key; /* its block's */
    size_t size_bytes;
} ebb_culprit;

typedef struct ebb_blame {
    size_t total_bytes;
    size_t other_bytes; /* in no block */
    size_t grown_bytes; /* the part of that which is new since the session opened */
    size_t kind_bytes[EBB_CULPRIT_KIND_COUNT];
    ebb_culprit largest[EBB_MOST_CULPRITS]; /* the largest first. The unused have no size. */
} ebb_blame;

void ebb_blame_add(ebb_blame *blame, ebb_culprit culprit);

#endif
