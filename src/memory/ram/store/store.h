/* The block store: blocks, the tier that each chunk is in, and moves between tiers. It does as it
 * is told and decides nothing. Every function needs the scheduler's lock.
 *
 * Blocks outlive the swap space, since tensors outlive a session. While the store is closed it
 * only finds and destroys them. */
#ifndef EBB_STORE_STORE_H
#define EBB_STORE_STORE_H

#include "base/map.h"
#include "memory/ram/pages.h"
#include "memory/ram/store/block.h"
#include "os/process.h"
#include "sched/memory.h"

#define EBB_LARGEST_BLOCK_BYTES (SIZE_MAX / 4)

enum {
    EBB_TRAIL_COUNT = 6
};

/* What is known of stray pages, and where to look for more. */
typedef struct ebb_watchlist {
    ebb_list blocks;
    ebb_presence known; /* the sum over their chunks */
    ebb_presence base;  /* the process without those and the pool. It follows the process down. */
    ebb_ram_block *trails[EBB_TRAIL_COUNT]; /* where sweeps were last found, the latest first */
    ebb_ram_block *cursor;                  /* where the search of all blocks goes on */
    size_t searched_count;                  /* chunks, in that search's present round */
} ebb_watchlist;

/* All zeros is a closed, empty store. */
typedef struct ebb_store {
    ebb_pages pages;
    ebb_map by_address;
    ebb_list blocks;
    ebb_list kept_files;
    size_t mapped_count; /* chunks that show their copy */
    size_t shared_bytes; /* of this session's chunks that are mapped shared */

    ebb_queue *queue; /* NULL while closed */
    ebb_space space;
    ebb_process process;
    size_t chunk_bytes;
    ebb_list writes; /* chunks, oldest first */
    ebb_role_counts roles[EBB_ROLE_COUNT];
    uint64_t stall_ns;  /* waiting for the disk */
    uint64_t moving_ns; /* that, and checksums and remapping */
    ebb_watchlist watchlist;
    bool throttles_shared; /* chunks that are mapped shared have no read-ahead either */
    uint64_t cache_era;    /* from 1, a new one each time that the page cache is dropped */
    bool cache_suspect;    /* stray pages lost their mapping, and may be left in the page cache */
    bool cache_dirty;      /* the same for a shared mapping, which may have been written to */
} ebb_store;

#define EBB_EACH_STORED_BLOCK(block, store)                                                       \
    for (ebb_ram_block * (block) = EBB_ITEM((store)->blocks.first, ebb_ram_block, link); (block); \
         (block) = EBB_ITEM((block)->link.next, ebb_ram_block, link))

/* store.c: opening and closing */

/* `chunk_bytes` is a power of two, from a huge page up to a stripe. */
ebb_status ebb_store_open(ebb_store *store, ebb_queue_options disk, size_t chunk_bytes);

/* Fetches those of `count` chunks that are absent, and waits for them. */
ebb_status ebb_store_fetch_now(ebb_store *store, ebb_chunk *first, size_t count);

/* Brings blocks back to memory, for as long as they fit in `spare_bytes`, and gives up the swap
 * space. The others are stranded as mappings of it, and so is what fails to come back. */
ebb_status ebb_store_close(ebb_store *store, size_t spare_bytes);

/* Makes every mapping private, so that the child gets a snapshot. No transfer may be under way.
 * These three are for a closed store too. */
ebb_status ebb_store_before_fork(ebb_store *store);
void ebb_store_after_fork(ebb_store *store);

/* Closes the child's store. What was on disk it keeps as a private mapping. */
void ebb_store_in_forked_child(ebb_store *store);

/* blocks.c: making, finding and destroying */

typedef enum ebb_birth {
    EBB_BORN_RESIDENT, /* with undefined contents */
    EBB_BORN_ON_DISK,  /* the same, but as a shared mapping of swap space */
    EBB_BORN_BLANK
} ebb_birth;

/* What a block of this size takes with its padding. */
size_t ebb_store_padded_bytes(const ebb_store *store, size_t size_bytes);

ebb_status ebb_store_create(ebb_store *store, size_t size_bytes, ebb_birth birth,
                            ebb_ram_block **block);

/* The block that starts at exactly this address, or NULL. */
ebb_ram_block *ebb_store_find(const ebb_store *store, const void *address);

/* No transfer may be under way. */
void ebb_store_destroy(ebb_store *store, ebb_ram_block *block);

/* Drops the block's references to swap space. */
void ebb_store_drop_extents(ebb_store *store, ebb_ram_block *block);

/* moves.c: the life of a chunk. On failure nothing is lost, and the chunk is where it was. */

/* The transfers below reach the disk in batches: at the latest here, or when one is waited for. */
void ebb_store_dispatch(ebb_store *store);

/* RESIDENT to WRITING. Unless it is an activation, its trap is set, and may stay so until it is
 * released: clear it before a system call may write there. */
ebb_status ebb_store_start_write(ebb_store *store, ebb_chunk *chunk);

/* WRITING to RESIDENT, and clean unless the write failed or the trap was cleared meanwhile. */
ebb_status ebb_store_finish_write(ebb_store *store, ebb_chunk *chunk);

/* RESIDENT to ABSENT, if it is clean. If the contents have changed after all, it stays, no longer
 * clean. Other threads may read and write a live chunk meanwhile, as during every move. */
ebb_status ebb_store_release(ebb_store *store, ebb_chunk *chunk);

/* ABSENT to FETCHING. */
ebb_status ebb_store_start_fetch(ebb_store *store, ebb_chunk *chunk);

/* FETCHING to RESIDENT, with what was written to its mapping; or on failure to ABSENT. */
ebb_status ebb_store_finish_fetch(ebb_store *store, ebb_chunk *chunk);

/* BLANK to RESIDENT. */
void ebb_store_populate(ebb_store *store, ebb_chunk *chunk);

/* BLANK to the state that `birth` names. */
ebb_status ebb_store_give_memory(ebb_store *store, ebb_chunk *chunk, ebb_birth birth);

/* Gives up a chunk's contents, wherever they are: it becomes BLANK, and is damaged no more. */
ebb_status ebb_store_blank(ebb_store *store, ebb_chunk *chunk);

/* WRITING to RESIDENT or FETCHING to ABSENT, whatever the transfer's outcome; else nothing. */
void ebb_store_abort_transfer(ebb_store *store, ebb_chunk *chunk);

/* Gives a chunk that is mapped shared its checksum, and maps it privately. */
ebb_status ebb_store_seal(ebb_store *store, ebb_chunk *chunk);

/* What others learn about a chunk's copy. */
void ebb_chunk_note_held(ebb_chunk *chunk);
void ebb_chunk_note_changed(ebb_chunk *chunk);    /* RESIDENT */
void ebb_chunk_note_summed(ebb_chunk *chunk);     /* WRITING */
void ebb_chunk_note_filled(ebb_chunk *chunk);     /* mapped shared */
void ebb_chunk_note_unreadable(ebb_chunk *chunk); /* ABSENT */

/* The swap space is about to go: a copy that the chunk still needs is never checked again. */
void ebb_chunk_detach(ebb_chunk *chunk);

/* Shows the copy at the chunk's address. */
ebb_status ebb_store_map_copy(ebb_store *store, ebb_chunk *chunk, ebb_mapping mapping);

/* Only notes what the address shows by now. */
void ebb_store_set_mapping(ebb_store *store, ebb_chunk *chunk, ebb_mapping mapping);

/* Adds a chunk to its role's counts as it now is, or takes it out. */
void ebb_store_count(ebb_store *store, const ebb_chunk *chunk, bool add);

/* strays.c: access to evicted live chunks that no hook announced */

/* A mapping has no read-ahead, so that stray access crawls until its chunk is requested. */
void ebb_store_throttle(const ebb_store *store, const ebb_chunk *chunk);
void ebb_store_throttle_shared(ebb_store *store);

/* Starts to read a mapped chunk's copy into the page cache. */
void ebb_store_request(const ebb_store *store, ebb_chunk *chunk);

static inline bool ebb_store_is_requested(const ebb_store *store, const ebb_chunk *chunk) {
    return chunk->request_era == store->cache_era;
}

/* A hint. Without page tables to look at, every page that may be there counts as written. */
ebb_presence ebb_store_stray_pages(const ebb_store *store, const ebb_chunk *chunk);

/* Whether it is certain that the chunk is a mapping to which nothing has been written. */
bool ebb_store_matches_disk(const ebb_store *store, const ebb_chunk *chunk);

/* Takes a mapped chunk's pages out of the process, unless a write would be lost. */
ebb_status ebb_store_shed(ebb_store *store, ebb_chunk *chunk);

/* Writes out what the page cache holds of the swap space, and drops what is not mapped. */
ebb_status ebb_store_drop_cache(ebb_store *store);

/* The same for one chunk's copy. Without `wait`, its dirty pages stay while they are written. */
ebb_status ebb_store_drop_cached_copy(ebb_store *store, ebb_chunk *chunk, bool wait);

/* search.c: finding stray pages, in a time that does not grow with the number of blocks */

/* Whether the process has grown by more than the known stray pages explain. */
bool ebb_store_suspects_strays(ebb_store *store, const ebb_usage *usage);

/* Whatever growth is still unexplained is no stray pages. */
void ebb_store_note_searched(ebb_store *store, const ebb_usage *usage);

/* Counts the stray pages of the watched blocks anew. */
void ebb_store_look(ebb_store *store, uint64_t now_ns);

/* These watch the blocks that have stray pages. The first looks where sweeps would go next until
 * it finds some, and tells whether it did. The second goes on through all blocks, for about so many
 * chunks or until it finds one, and tells whether it has finished a round. */
bool ebb_store_search_trails(ebb_store *store, uint64_t now_ns);
bool ebb_store_search_on(ebb_store *store, uint64_t now_ns, size_t chunk_count);

void ebb_store_watch(ebb_store *store, ebb_ram_block *block);
void ebb_store_unwatch(ebb_store *store, ebb_ram_block *block);
void ebb_store_forget_strays(ebb_store *store, ebb_chunk *chunk);

/* The block is about to be destroyed. */
void ebb_store_lose_trail(ebb_store *store, ebb_ram_block *block);

/* stranded.c: chunks that stay on disk when the store closes */

/* Call the first for each absent chunk, and then the second. */
ebb_status ebb_store_strand(ebb_store *store, ebb_chunk *chunk);
void ebb_store_end_stranding(ebb_store *store);

void ebb_store_unshare_stranded(ebb_store *store);
void ebb_store_drop_kept_file(ebb_store *store, ebb_chunk *chunk);

#endif
