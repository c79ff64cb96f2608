/* Clears up after access to evicted chunks that no hook announced. Pages that were read are
 * dropped. Those that were written are anonymous memory, and have to be written back. */
#include "memory/ram/internal.h"
#include "os/clock.h"

#define MOST_SPARED_BYTES (2 * EBB_MIB)

enum {
    MOST_TRIES = 3, /* to write a chunk that keeps changing */
    HOOK_BATCH_CHUNKS = 2
};

bool ebb_may_write_back(const ebb_chunk *chunk) {
    return chunk->mapping == EBB_MAPPED_PRIVATELY && chunk->base.writers == 0 &&
           !ebb_chunk_is_damaged(chunk) && !chunk->block->stranded &&
           chunk->block->base.references > 0;
}

void ebb_fetch_mapped(ebb_ram *ram, ebb_chunk *const *chunks, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (chunks[i]->state == EBB_ABSENT) {
            ebb_defer(ram, ebb_store_start_fetch(&ram->store, chunks[i]));
        }
    }
    ebb_store_dispatch(&ram->store);
    for (size_t i = 0; i < count; i++) {
        if (chunks[i]->state == EBB_FETCHING) {
            ebb_status status = ebb_store_finish_fetch(&ram->store, chunks[i]);
            /* Damage is reported to whoever uses the chunk, which a load does not. */
            ebb_defer(ram, status == EBB_CORRUPT ? EBB_OK : status);
        }
    }
}

static void evict_batch(ebb_ram *ram, const ebb_batch *batch) {
    ebb_store *store = &ram->store;
    for (size_t i = 0; i < batch->count; i++) {
        ebb_chunk *chunk = batch->chunks[i];
        if (ebb_chunk_is_dirty(chunk)) {
            ebb_defer(ram, ebb_store_start_write(store, chunk));
        }
    }
    for (size_t i = 0; i < batch->count; i++) {
        ebb_chunk *chunk = batch->chunks[i];
        if (chunk->state == EBB_WRITING) {
            ebb_defer(ram, ebb_store_finish_write(store, chunk));
        }
        if (chunk->state == EBB_RESIDENT) {
            ebb_defer(ram, ebb_store_release(store, chunk));
        }
    }
}

/* By way of a fetch, which checks the disk copy: the writer may have computed from it. */
void ebb_write_back_batch(ebb_ram *ram, ebb_batch *batch) {
    ebb_fetch_mapped(ram, batch->chunks, batch->count);
    for (int tries = 0; tries < MOST_TRIES && !ebb_sched_has_failed(&ram->sched); tries++) {
        evict_batch(ram, batch);
    }
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->chunks[i]->state == EBB_RESIDENT) {
            ebb_chunk_note_changed(batch->chunks[i]);
            ebb_sched_requeue(&ram->sched, &batch->chunks[i]->base);
        }
        /* If the writer changed nothing, no write has displaced what it read. */
        ebb_defer(ram, ebb_store_drop_cached_copy(&ram->store, batch->chunks[i], false));
    }
    batch->count = 0;
}

void ebb_write_back(ebb_ram *ram, ebb_batch *batch, ebb_chunk *chunk) {
    if (ebb_sched_has_failed(&ram->sched)) {
        return;
    }
    if (chunk->state == EBB_FETCHING) {
        (void)ebb_store_finish_fetch(&ram->store, chunk); /* its use will try again */
        ebb_sched_requeue(&ram->sched, &chunk->base);
    } else {
        batch->chunks[batch->count++] = chunk;
    }
    if (batch->count >= batch->capacity) {
        ebb_write_back_batch(ram, batch);
    }
}

void ebb_shed(ebb_ram *ram, ebb_chunk *chunk) {
    if (chunk->mapping == EBB_MAPPED_SHARED && ebb_presence_bytes(chunk->strays) > 0) {
        ebb_chunk_note_filled(chunk);
    }
    ebb_defer(ram, ebb_store_shed(&ram->store, chunk));
}

typedef struct sweep {
    ebb_batch batch;
    size_t spared_bytes;
    bool may_write; /* on the model thread, and with no failure in hand */
} sweep;

/* A few chunks that are written in part are left for their next fetch. That saves a round trip, and
 * one of them may be where another thread's system call is writing. */
static bool spare(sweep *self, const ebb_chunk *chunk, ebb_presence pages) {
    size_t size_bytes = self->spared_bytes + ebb_presence_bytes(pages);
    bool spared = pages.own_bytes < ebb_chunk_used_bytes(chunk) && size_bytes <= MOST_SPARED_BYTES;
    self->spared_bytes = spared ? size_bytes : self->spared_bytes;
    return spared;
}

/* Once it has been filled and is live, what was born on disk gets its checksum. */
static bool is_due_for_seal(const ebb_chunk *chunk) {
    bool is_filled = chunk->copy == EBB_COPY_UNCHECKED || ebb_presence_bytes(chunk->strays) > 0;
    return chunk->mapping == EBB_MAPPED_SHARED && is_filled && ebb_is_live(&chunk->block->base) &&
           chunk->base.writers == 0;
}

/* False if it leaves work for the model thread. */
static bool sweep_chunk(ebb_ram *ram, sweep *self, ebb_chunk *chunk) {
    ebb_presence pages = chunk->strays;
    bool is_shared = chunk->mapping == EBB_MAPPED_SHARED;
    bool is_due = is_due_for_seal(chunk);
    if (is_due && self->may_write) {
        ebb_defer(ram, ebb_store_seal(&ram->store, chunk));
        return true;
    }
    if (ebb_presence_bytes(pages) == 0 || (!is_shared && chunk->base.writers > 0)) {
        return !is_due;
    }
    if (is_shared || pages.own_bytes == 0) {
        ebb_shed(ram, chunk);
        return !is_due;
    }
    if (self->may_write && ebb_may_write_back(chunk) && !spare(self, chunk, pages)) {
        ebb_write_back(ram, &self->batch, chunk);
    }
    return self->may_write;
}

static void sweep_watched(ebb_ram *ram) {
    sweep self = {.batch.capacity = HOOK_BATCH_CHUNKS,
                  .may_write =
                      ebb_sched_on_model_thread(&ram->sched) && !ebb_sched_has_failed(&ram->sched)};
    EBB_EACH (ebb_ram_block, block, ram->store.watchlist.blocks, watch_link) {
        bool is_done = true;
        EBB_EACH_CHUNK (chunk, block) {
            is_done &= sweep_chunk(ram, &self, chunk);
        }
        if (is_done) {
            ebb_store_unwatch(&ram->store, block);
        }
    }
    ebb_write_back_batch(ram, &self.batch);
}

/* Until the growth is explained. True if that took a search of all blocks. */
static bool search(ebb_store *store, const ebb_usage *usage, uint64_t now_ns) {
    while (ebb_store_suspects_strays(store, usage) && ebb_store_search_trails(store, now_ns)) {
    }
    store->watchlist.searched_count = 0;
    while (ebb_store_suspects_strays(store, usage)) {
        if (ebb_store_search_on(store, now_ns, SIZE_MAX)) {
            return true;
        }
    }
    return false;
}

bool ebb_sweep(ebb_ram *ram, ebb_usage *usage) {
    ebb_store *store = &ram->store;
    if (ram->sched.training && !store->throttles_shared) {
        ebb_store_throttle_shared(store);
    }
    bool found = false;
    if (store->watchlist.blocks.first || ebb_store_suspects_strays(store, usage)) {
        if (store->process.pagemap < 0) {
            ebb_defer(ram, ebb_store_drop_cache(store)); /* or it would pass for written */
        }
        uint64_t now_ns = ebb_os_now_ns();
        ebb_store_look(store, now_ns);
        bool searched_all = search(store, usage, now_ns);
        found = ebb_presence_bytes(store->watchlist.known) > 0;
        sweep_watched(ram);
        store->cache_suspect |= found || searched_all;
        if (found) {
            ebb_defer(ram, ebb_os_process_usage(&store->process, usage));
            ebb_wake_sweeper(ram);
        }
        if (searched_all) {
            ebb_store_note_searched(store, usage);
        }
    }
    if (store->cache_suspect) {
        ebb_defer(ram, ebb_store_drop_cache(store));
    }
    return found;
}
