#include "memory/ram/store/store.h"

#include <string.h>

#include "base/error.h"
#include "io/queue_files.h"
#include "os/memory.h"

ebb_status ebb_store_open(ebb_store *store, ebb_queue_options disk, size_t chunk_bytes) {
    EBB_TRY(ebb_os_process_open(&store->process));
    disk.stripe_bytes = EBB_STRIPE_BYTES;
    ebb_usage usage;
    ebb_status status = ebb_os_process_usage(&store->process, &usage);
    if (status == EBB_OK) {
        status = ebb_queue_open(&disk, &store->queue);
    }
    if (status != EBB_OK) {
        ebb_os_process_close(&store->process);
        return status;
    }
    store->space.queue = store->queue;
    store->chunk_bytes = chunk_bytes;
    store->throttles_shared = false;
    store->cache_era++;
    ebb_store_note_searched(store, &usage);
    store->stall_ns = store->moving_ns = store->shared_bytes = 0;
    memset(store->roles, 0, sizeof store->roles);
    return EBB_OK;
}

ebb_status ebb_store_fetch_now(ebb_store *store, ebb_chunk *first, size_t count) {
    ebb_error error = {0};
    for (ebb_chunk *chunk = first; chunk < first + count; chunk++) {
        if (chunk->state == EBB_ABSENT) {
            ebb_error_keep(&error, ebb_store_start_fetch(store, chunk));
        }
    }
    for (ebb_chunk *chunk = first; chunk < first + count; chunk++) {
        if (chunk->state == EBB_FETCHING) {
            ebb_error_keep(&error, ebb_store_finish_fetch(store, chunk));
        }
    }
    return ebb_error_raise(&error);
}

/* Cuts every block loose from the swap space, and forgets that. */
static void detach(ebb_store *store) {
    EBB_EACH_STORED_BLOCK (block, store) {
        EBB_EACH_CHUNK (chunk, block) {
            block->stranded |= chunk->state == EBB_ABSENT;
            ebb_chunk_detach(chunk);
            if (chunk->mapping != EBB_UNMAPPED) { /* nobody will request it any more */
                ebb_os_memory_read_ahead(chunk->address, chunk->base.size_bytes, true);
            }
        }
        ebb_store_unwatch(store, block);
        ebb_store_drop_extents(store, block);
    }
    ebb_space_free(&store->space);
    ebb_os_process_close(&store->process);
    store->pages.limit_bytes = 0;
    ebb_pages_trim(&store->pages, 0);
    store->queue = NULL;
}

static ebb_status bring_back(ebb_store *store, ebb_ram_block *block) {
    ebb_status status = ebb_store_fetch_now(store, block->chunks, block->base.piece_count);
    /* Its mapping would not read any better, and nothing will check it again. */
    bool unreadable = status != EBB_OK && status != EBB_NO_MEMORY;
    EBB_EACH_CHUNK (chunk, block) {
        if (unreadable && chunk->state == EBB_ABSENT) {
            ebb_chunk_note_unreadable(chunk);
        }
    }
    return status;
}

static ebb_status leave_mapped(ebb_store *store, ebb_ram_block *block) {
    ebb_error error = {0};
    EBB_EACH_CHUNK (chunk, block) {
        if (ebb_chunk_is_damaged(chunk)) {
            ebb_error_keep(
                &error, ebb_fail(EBB_CORRUPT, "a tensor was damaged on disk, and is still in use"));
        } else if (chunk->state == EBB_ABSENT) {
            ebb_error_keep(&error, ebb_store_strand(store, chunk));
        }
    }
    return ebb_error_raise(&error);
}

ebb_status ebb_store_close(ebb_store *store, size_t spare_bytes) {
    ebb_error error = {0};
    EBB_EACH_STORED_BLOCK (block, store) {
        if (block->stranded) {
            continue;
        }
        EBB_EACH_CHUNK (chunk, block) {
            ebb_store_abort_transfer(store, chunk);
        }
        size_t absent_bytes = ebb_block_absent_bytes(block);
        if (absent_bytes <= spare_bytes) {
            ebb_error_keep(&error, bring_back(store, block));
            spare_bytes -= absent_bytes;
        }
        ebb_error_keep(&error, leave_mapped(store, block));
    }
    ebb_store_end_stranding(store);
    ebb_queue *queue = store->queue;
    detach(store);
    ebb_queue_close(queue);
    return ebb_error_raise(&error);
}

static bool is_unsealed(const ebb_chunk *chunk) {
    return !chunk->block->stranded && chunk->mapping == EBB_MAPPED_SHARED;
}

static ebb_status seal_all(ebb_store *store) {
    ebb_error error = {0};
    EBB_EACH_STORED_BLOCK (block, store) {
        bool sealed = false;
        EBB_EACH_CHUNK (chunk, block) {
            if (is_unsealed(chunk)) {
                ebb_error_keep(&error, ebb_store_seal(store, chunk));
                sealed = true;
            }
        }
        ebb_error_keep(&error, sealed ? ebb_store_drop_cache(store) : EBB_OK);
    }
    return ebb_error_raise(&error);
}

ebb_status ebb_store_before_fork(ebb_store *store) {
    ebb_store_unshare_stranded(store);
    if (!store->queue) {
        return EBB_OK;
    }
    ebb_status status = seal_all(store);
    ebb_os_trap_clear_all();
    /* A child would keep idle pages alive, and each would be copied at our next write to it. */
    ebb_pages_trim(&store->pages, 0);
    ebb_space_before_fork(&store->space);
    return status;
}

void ebb_store_after_fork(ebb_store *store) {
    ebb_space_after_fork(&store->space);
}

void ebb_store_in_forked_child(ebb_store *store) {
    ebb_os_trap_in_forked_child();
    ebb_queue *queue = store->queue;
    if (!queue) {
        return;
    }
    /* Where sealing failed, the child's writes must still not reach its parent. */
    EBB_EACH_STORED_BLOCK (block, store) {
        EBB_EACH_CHUNK (chunk, block) {
            if (is_unsealed(chunk)) {
                (void)ebb_store_map_copy(store, chunk, EBB_MAPPED_PRIVATELY);
            }
        }
    }
    detach(store);
    ebb_queue_abandon(queue);
}
