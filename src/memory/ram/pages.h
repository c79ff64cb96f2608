/* The page pool. It recycles pages by moving them to where they are wanted, which is many times
 * cheaper than faulting in fresh ones.
 *
 * A run is one mapping, full of pages, whose size is a size class. Every page that the pool counts
 * is really resident, so the rest of the process is its resident size less `held_bytes`. */
#ifndef EBB_RAM_PAGES_H
#define EBB_RAM_PAGES_H

#include "base/size_class.h"
#include "ebbtide/status.h"

/* All zeros is an empty pool that keeps nothing idle. */
typedef struct ebb_pages {
    void *idle[EBB_CLASS_COUNT]; /* stacks of runs, linked through their first word */
    size_t held_bytes;           /* in use or idle */
    size_t idle_bytes;
    size_t limit_bytes; /* idle runs go back to the system to keep `held_bytes` under this */
    size_t run_count;
    char *vacant; /* reserved addresses with no pages, to which huge runs are lifted */
    size_t vacant_bytes;
} ebb_pages;

static inline size_t ebb_pages_used_bytes(const ebb_pages *pages) {
    return pages->held_bytes - pages->idle_bytes;
}

/* A run with any contents, at an address of its own. */
ebb_status ebb_pages_take(ebb_pages *pages, size_t size_bytes, void **run);

/* Idle runs that already lie side by side: all of `run_bytes`, but the last, which has the rest of
 * `size_bytes`. NULL if there are none among those given back lately. */
void *ebb_pages_take_row(ebb_pages *pages, size_t run_bytes, size_t size_bytes);

/* Makes a run of a reserved range that has no pages. Its contents are undefined. */
ebb_status ebb_pages_fill(ebb_pages *pages, void *address, size_t size_bytes);

/* The same with fresh pages, keeping the contents. */
void ebb_pages_populate(ebb_pages *pages, void *address, size_t size_bytes);

/* Moves a run over the range at `address`. On failure the run is still the caller's. */
ebb_status ebb_pages_place(void *run, void *address, size_t size_bytes);

/* Moves a run to a new address and returns that, leaving its old range reserved and empty.
 * NULL, with nothing changed, where the kernel cannot. */
void *ebb_pages_lift(ebb_pages *pages, void *address, size_t size_bytes);

/* Takes a run back, address and all. */
void ebb_pages_give(ebb_pages *pages, void *run, size_t size_bytes);

/* Stops counting a run that the caller has unmapped or mapped over. */
void ebb_pages_forget(ebb_pages *pages, size_t size_bytes);

/* Unmaps idle runs until no more than `held_bytes` are held, or none is left. With 0, the pool
 * keeps no addresses either. */
void ebb_pages_trim(ebb_pages *pages, size_t held_bytes);

#endif
