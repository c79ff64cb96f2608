/* A block is the memory of one tensor storage, and its address never changes. A chunk is the part
 * of it that moves as a whole. A chunk's copy is its bytes in an extent of swap space. A live
 * block stays reachable at its address wherever its chunks are. */
#ifndef EBB_STORE_BLOCK_H
#define EBB_STORE_BLOCK_H

#include "ebbtide/dtype.h"
#include "os/process.h"
#include "os/trap.h"
#include "sched/piece.h"
#include "sched/sched.h"
#include "swap/space.h"

/*   BLANK --> RESIDENT <--> WRITING        The transitions are in moves.c.
 *              ^    |
 *              |    v
 *        FETCHING <--> ABSENT                Any chunk can be made BLANK again. */
typedef enum ebb_chunk_state {
    EBB_BLANK, /* zeros, with no pages yet */
    EBB_RESIDENT,
    EBB_WRITING, /* resident, and on its way to disk as well */
    EBB_ABSENT,
    EBB_FETCHING /* absent, and on its way into `landing` */
} ebb_chunk_state;

/* What is known of a chunk's copy. A current one matches `checksum`, and so did the chunk when it
 * was last seen. While the chunk is WRITING, this describes the copy that the write will leave. */
typedef enum ebb_copy {
    EBB_COPY_NONE, /* or an outdated one */
    EBB_COPY_CURRENT,
    EBB_COPY_SUMMED,    /* current, and the block's `tile_sums` describe it */
    EBB_COPY_EXPOSED,   /* current, unless it was changed under a hold since */
    EBB_COPY_EMPTY,     /* born on disk, and nobody has been seen to fill it */
    EBB_COPY_UNCHECKED, /* without a checksum: born on disk and filled, or stranded */
    EBB_COPY_DAMAGED    /* it failed its last check */
} ebb_copy;

/* What the address of a chunk on disk shows. */
typedef enum ebb_mapping {
    EBB_UNMAPPED,         /* nothing of use: an activation */
    EBB_MAPPED_PRIVATELY, /* the copy, under the pages that have been written since */
    EBB_MAPPED_SHARED     /* the copy itself: born on disk, or stranded */
} ebb_mapping;

typedef struct ebb_ram_block ebb_ram_block;
typedef struct ebb_kept_file ebb_kept_file;

/* The legal combinations:
 *
 *   state      copy                             mapping
 *   BLANK      NONE                             UNMAPPED
 *   RESIDENT   NONE, CURRENT, SUMMED, EXPOSED   UNMAPPED
 *   WRITING    CURRENT, SUMMED, EXPOSED         UNMAPPED
 *   FETCHING   CURRENT, SUMMED, DAMAGED         UNMAPPED, PRIVATELY
 *   ABSENT     CURRENT, SUMMED, DAMAGED         UNMAPPED, PRIVATELY
 *   ABSENT     EMPTY, UNCHECKED                 SHARED
 *   ABSENT     UNCHECKED, DAMAGED               any, if the block is stranded
 *
 *   ticket != 0        <=>  WRITING or FETCHING
 *   trap.set            =>  WRITING or RESIDENT, and the chunk still matches `checksum`
 *   copy != NONE        =>  extent != NULL, unless the block is stranded
 *   copy == SUMMED      =>  the block is live
 *   kept_file != NULL   =>  mapping == SHARED, and the block is stranded
 *   mapping == SHARED   =>  no forked child maps the extent
 *
 * Unless it is mapped shared, the copy changes only by ebb_store_start_write(). */
typedef struct ebb_chunk {
    ebb_piece base;
    ebb_ram_block *block;
    char *address;
    ebb_chunk_state state;
    ebb_copy copy;
    ebb_mapping mapping;
    uint32_t checksum;
    ebb_trap trap;
    ebb_extent *extent;       /* where the copy is */
    ebb_kept_file *kept_file; /* or, for a stranded chunk that is mapped shared, these two */
    uint64_t kept_offset;
    ebb_ticket ticket;
    void *landing;
    ebb_link write_link;

    bool is_escorted;     /* fetched ahead of a sweep, to leave again behind it */
    ebb_presence strays;  /* as last seen, while its block is watched */
    uint64_t stray_ns;    /* when they were last seen to grow, or it was requested */
    uint64_t request_era; /* the store's `cache_era`, if its copy is wanted in the page cache */
} ebb_chunk;

struct ebb_ram_block {
    ebb_block base; /* its size is with padding */
    ebb_link link;
    ebb_link watch_link;
    bool watched; /* stray access to it has been found, and not yet cleared up */
    char *address;
    size_t stored_bytes; /* without the padding to a huge page, which is not transferred */
    size_t used_bytes;   /* without any */
    bool stranded;       /* it outlived its swap space, and is only waiting to be unmapped */
    bool owned;          /* whoever allocated it has not freed it */
    bool loose;          /* allocated between steps, and still of unknown role */
    ebb_extent *extent;  /* where writes go */
    ebb_activity made_in;

    ebb_dtype dtype; /* these three describe a gradient */
    size_t element_count;
    double *tile_sums;

    ebb_chunk chunks[];
};

static inline size_t ebb_presence_bytes(ebb_presence pages) {
    return pages.own_bytes + pages.file_bytes;
}

static inline bool ebb_chunk_is_resident(const ebb_chunk *chunk) {
    return chunk->state == EBB_RESIDENT || chunk->state == EBB_WRITING;
}

static inline bool ebb_chunk_is_on_disk(const ebb_chunk *chunk) {
    return chunk->state == EBB_ABSENT || chunk->state == EBB_FETCHING;
}

static inline bool ebb_chunk_is_damaged(const ebb_chunk *chunk) {
    return chunk->copy == EBB_COPY_DAMAGED;
}

/* It can leave without being written. */
static inline bool ebb_chunk_is_clean(const ebb_chunk *chunk) {
    return chunk->state == EBB_RESIDENT && chunk->copy != EBB_COPY_NONE;
}

static inline bool ebb_chunk_is_dirty(const ebb_chunk *chunk) {
    return chunk->state == EBB_RESIDENT && chunk->copy == EBB_COPY_NONE;
}

static inline size_t ebb_chunk_offset(const ebb_chunk *chunk) {
    return (size_t)(chunk->address - chunk->block->address);
}

static inline size_t ebb_chunk_used_bytes(const ebb_chunk *chunk) {
    return ebb_min(chunk->base.size_bytes,
                   ebb_excess(chunk->block->used_bytes, ebb_chunk_offset(chunk)));
}

static inline ebb_status ebb_chunk_freeze(ebb_chunk *chunk) {
    return ebb_os_trap_freeze(&chunk->trap, chunk->address, chunk->base.size_bytes);
}

static inline uint64_t ebb_chunk_disk_offset(const ebb_chunk *chunk) {
    return chunk->extent->offset + ebb_chunk_offset(chunk);
}

#define EBB_EACH_CHUNK(chunk, block)            \
    for (ebb_chunk * (chunk) = (block)->chunks; \
         (chunk) < (block)->chunks + (block)->base.piece_count; (chunk)++)

static inline size_t ebb_block_absent_bytes(const ebb_ram_block *block) {
    size_t absent_bytes = 0;
    for (size_t i = 0; i < block->base.piece_count; i++) {
        absent_bytes += block->chunks[i].state == EBB_ABSENT ? block->chunks[i].base.size_bytes : 0;
    }
    return absent_bytes;
}

#endif
