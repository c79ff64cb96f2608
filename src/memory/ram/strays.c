/* Clears up after access to evicted chunks that no hook announced. Pages that were read are
 * dropped. Those that were written are anonymous memory, and have to be written back. */
#include "memory/ram/internal.h"

#define MOST_SPARED_BYTES (2 * EBB_MIB)

enum {
    MOST_TRIES = 3 /* to write a chunk that keeps changing */
};

bool ebb_may_write_back(const ebb_chunk *chunk) {
    return chunk->mapping == EBB_MAPPED_PRIVATELY && chunk->base.writers == 0 &&
           !ebb_chunk_is_damaged(chunk) && !chunk->block->stranded &&
           chunk->block->base.references > 0;
}

static void fetch_batch(ebb_ram *ram, const ebb_batch *batch) {
    for (size_t i = 0; i < batch->count; i++) {
        ebb_defer(ram, ebb_store_start_fetch(&ram->store, batch->chunks[i]));
    }
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->chunks[i]->state == EBB_FETCHING) {
            ebb_status status = ebb_store_finish_fetch(&ram->store, batch->chunks[i]);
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
    fetch_batch(ram, batch);
    for (int tries = 0; tries < MOST_TRIES && !ebb_sched_has_failed(&ram->sched); tries++) {
        evict_batch(ram, batch);
    }
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->chunks[i]->state == EBB_RESIDENT) {
            ebb_chunk_note_changed(batch->chunks[i]);
            ebb_sched_requeue(&ram->sched, &batch->chunks[i]->base);
        }
    }
    batch->count = 0;
}

void ebb_write_back(ebb_ram *ram, ebb_batch *batch, ebb_chunk *chunk) {
    if (ebb_sched_has_failed(&ram->sched)) {
        ram->strays_left = true;
    } else if (chunk->state == EBB_FETCHING) {
        (void)ebb_store_finish_fetch(&ram->store, chunk); /* its use will try again */
        ebb_sched_requeue(&ram->sched, &chunk->base);
    } else {
        batch->chunks[batch->count++] = chunk;
    }
    if (batch->count == EBB_BATCH_CHUNKS) {
        ebb_write_back_batch(ram, batch);
    }
}

typedef struct sweep {
    ebb_batch batch;
    size_t spared_bytes;
} sweep;

/* A few chunks that are written in part are left for their next fetch. That saves a round trip, and
 * one of them may be where another thread's system call is writing. */
static bool spare(sweep *self, const ebb_chunk *chunk, ebb_presence pages) {
    size_t size_bytes = self->spared_bytes + pages.own_bytes + pages.file_bytes;
    bool spared = pages.own_bytes < ebb_chunk_used_bytes(chunk) && size_bytes <= MOST_SPARED_BYTES;
    self->spared_bytes = spared ? size_bytes : self->spared_bytes;
    return spared;
}

/* Once it has been filled and is live, what was born on disk gets its checksum. */
static bool sweep_shared(ebb_ram *ram, ebb_chunk *chunk, bool has_pages) {
    if (has_pages) {
        ebb_chunk_note_filled(chunk);
    }
    bool is_due = chunk->copy == EBB_COPY_UNCHECKED && ebb_is_live(&chunk->block->base) &&
                  chunk->base.writers == 0;
    if (is_due && ebb_sched_on_model_thread(&ram->sched)) {
        ebb_defer(ram, ebb_store_seal(&ram->store, chunk));
    } else if (has_pages) {
        ram->strays_left |= is_due;
        ebb_defer(ram, ebb_store_shed(&ram->store, chunk));
    }
    return has_pages;
}

/* True if it took pages out of the process. */
static bool sweep_chunk(ebb_ram *ram, sweep *self, ebb_chunk *chunk) {
    ebb_presence pages = ebb_store_stray_pages(&ram->store, chunk);
    bool has_pages = pages.own_bytes + pages.file_bytes > 0;
    if (chunk->mapping == EBB_MAPPED_SHARED) {
        return sweep_shared(ram, chunk, has_pages);
    }
    if (!has_pages || chunk->base.writers > 0) {
        return false;
    }
    if (pages.own_bytes == 0) {
        ebb_defer(ram, ebb_store_shed(&ram->store, chunk));
        return true;
    }
    if (!ebb_sched_on_model_thread(&ram->sched)) {
        ram->strays_left = true;
        return false;
    }
    if (!ebb_may_write_back(chunk) || spare(self, chunk, pages)) {
        return false;
    }
    ebb_write_back(ram, &self->batch, chunk);
    return true;
}

static bool sweep_chunks(ebb_ram *ram) {
    sweep self = {0};
    bool found = false;
    ram->strays_left = false;
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        for (size_t i = 0; !block->stranded && i < block->base.piece_count; i++) {
            found |= sweep_chunk(ram, &self, &block->chunks[i]);
        }
    }
    ebb_write_back_batch(ram, &self.batch);
    return found;
}

bool ebb_sweep(ebb_ram *ram, ebb_usage *usage) {
    ebb_store *store = &ram->store;
    bool found = false;
    if (ebb_store_suspects_strays(store, usage) ||
        (ram->strays_left && ebb_sched_on_model_thread(&ram->sched) &&
         !ebb_sched_has_failed(&ram->sched))) {
        if (store->process.pagemap < 0) {
            ebb_defer(ram, ebb_store_drop_cache(store)); /* or it would pass for written */
        }
        found = sweep_chunks(ram);
        store->cache_suspect = true;
        if (found) {
            ebb_defer(ram, ebb_os_process_usage(&store->process, usage));
            ebb_wake_sweeper(ram);
        }
        ebb_store_note_swept(store, usage);
    }
    if (store->cache_suspect) {
        ebb_defer(ram, ebb_store_drop_cache(store));
    }
    return found;
}
