/* What the scheduler knows of the things that move.
 *
 * A block is one storage. A piece is the part of it that moves as a whole. A memory's own structs
 * for the two begin with those below. */
#ifndef EBB_SCHED_PIECE_H
#define EBB_SCHED_PIECE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/list.h"
#include "plan/trace.h"

/* The role of a block that only its owner knows the purpose of. It never moves. */
#define EBB_ROLE_UNKNOWN EBB_ROLE_COUNT

/* Where a piece is, as its memory tells.
 *
 *   BLANK, ABSENT --> ARRIVING --> COPIED --> ABSENT        A write makes it CHANGED.
 *                  CHANGED --> COPYING --^ */
typedef enum ebb_piece_state {
    EBB_PIECE_BLANK, /* zeros, which take no room anywhere */
    EBB_PIECE_ABSENT,
    EBB_PIECE_ARRIVING, /* it takes room, but is not usable yet */
    EBB_PIECE_CHANGED,  /* these three are resident */
    EBB_PIECE_COPYING,
    EBB_PIECE_COPIED /* it can leave at once */
} ebb_piece_state;

/* The scheduler's queues. Each holds its pieces oldest first. */
typedef enum ebb_piece_queue {
    EBB_QUEUE_NONE,     /* absent or blank, or not movable */
    EBB_QUEUE_FIXED,    /* held, or kept by policy, and not absent */
    EBB_QUEUE_IDLE,     /* resident, with no reason to leave */
    EBB_QUEUE_DUE,      /* resident, and to leave by policy at the next point */
    EBB_QUEUE_LEAVING,  /* being copied */
    EBB_QUEUE_SPARE,    /* copied, and released as soon as its room is wanted */
    EBB_QUEUE_WANTED,   /* absent, and fetched as soon as there is room */
    EBB_QUEUE_ARRIVING, /* being fetched ahead of its use */
    EBB_QUEUE_COUNT
} ebb_piece_queue;

/* The first member of whatever a notice can be about, so that giving one never allocates. */
typedef struct ebb_notice {
    struct ebb_notice *next;
    atomic_uint kinds;
} ebb_notice;

/*   movable           =>  role != UNKNOWN
 *   role != UNKNOWN   =>  `link` is among those of its role, or with no references among the dying
 *   name != 0        <=>  it has been declared or saved, and is not dying */
typedef struct ebb_block {
    ebb_notice notice;
    ebb_link link;
    ebb_role role;
    bool movable;      /* counted under its role */
    bool is_mappable;  /* optimizer state that the virtual mode leaves in host memory */
    size_t references; /* by its owner, holds, saved ranges and jobs */
    uint64_t name;     /* what the plan calls it: the same in every step */
    uint64_t key; /* a live one's from its identity, else the scheduler's `place` at its start */
    size_t size_bytes;
    size_t piece_bytes; /* of all but the last */
    size_t piece_count;
    struct ebb_piece *pieces;
    size_t piece_stride; /* the size of the memory's struct for one */
} ebb_block;

/*   writers <= pins
 *   pins > 0        =>  queue is FIXED or NONE
 *   open_use != 0   =>  pins > 0 */
typedef struct ebb_piece {
    ebb_block *block;
    size_t size_bytes;
    ebb_link link;
    ebb_piece_queue queue;
    ebb_placement placement;
    unsigned pins;
    unsigned writers; /* the pins that may change it */
    bool called;      /* its fetch was asked for ahead of its use */
    bool stays_below; /* tasks work on its copy, so it is no part of the plan */
    size_t open_use;  /* 1 + the index of the use being traced */
} ebb_piece;

/* The pieces of one block from `first` up to `end`. All zeros is none. */
typedef struct ebb_span {
    ebb_block *block;
    size_t first;
    size_t end;
} ebb_span;

/* Parameters, gradients and optimizer state. */
static inline bool ebb_is_live(const ebb_block *block) {
    return block->role != EBB_ROLE_ACTIVATION && block->role != EBB_ROLE_UNKNOWN;
}

/* NULL from `end` on. */
static inline ebb_piece *ebb_piece_at(const ebb_block *block, size_t index, size_t end) {
    return index < end ? (ebb_piece *)((char *)block->pieces + index * block->piece_stride) : NULL;
}

static inline size_t ebb_piece_index(const ebb_piece *piece) {
    const ebb_block *block = piece->block;
    return (size_t)((const char *)piece - (const char *)block->pieces) / block->piece_stride;
}

static inline ebb_span ebb_whole_span(ebb_block *block) {
    return (ebb_span){block, 0, block->piece_count};
}

#define EBB_EACH_PIECE(piece, span)                                                           \
    for (ebb_piece * (piece) = ebb_piece_at((span).block, (span).first, (span).end); (piece); \
         (piece) = ebb_piece_at((span).block, ebb_piece_index(piece) + 1, (span).end))

#define EBB_EACH_BLOCK(block, list)                                               \
    for (ebb_block * (block) = EBB_ITEM((list)->first, ebb_block, link); (block); \
         (block) = EBB_ITEM((block)->link.next, ebb_block, link))

#endif
