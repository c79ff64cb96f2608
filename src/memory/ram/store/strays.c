/* An evicted live chunk is a mapping of the swap file, with no pages. A read leaves pages of the
 * file in the page tables, and a write leaves the process's own, which is how each is found. */
#include "base/error.h"
#include "io/queue_files.h"
#include "memory/ram/store/store.h"
#include "os/memory.h"

/* Stray access that found the file in the page cache causes no major fault, only growth. The C heap
 * grows too, so more is needed of anonymous memory. */
#define SUSPECT_FILE_BYTES (2 * EBB_MIB)
#define SUSPECT_ANONYMOUS_BYTES (8 * EBB_MIB)

static size_t unpooled_bytes(const ebb_store *store, const ebb_usage *usage) {
    return ebb_excess(usage->resident_bytes - usage->file_bytes, store->pages.held_bytes);
}

bool ebb_store_suspects_strays(ebb_store *store, const ebb_usage *usage) {
    ebb_swept *swept = &store->swept;
    swept->file_bytes = ebb_min(swept->file_bytes, usage->file_bytes);
    swept->unpooled_bytes = ebb_min(swept->unpooled_bytes, unpooled_bytes(store, usage));
    return usage->major_faults != swept->major_faults ||
           usage->file_bytes >= swept->file_bytes + SUSPECT_FILE_BYTES ||
           unpooled_bytes(store, usage) >= swept->unpooled_bytes + SUSPECT_ANONYMOUS_BYTES;
}

void ebb_store_note_swept(ebb_store *store, const ebb_usage *usage) {
    store->swept = (ebb_swept){.major_faults = usage->major_faults,
                               .file_bytes = usage->file_bytes,
                               .unpooled_bytes = unpooled_bytes(store, usage)};
}

ebb_status ebb_store_drop_cache(ebb_store *store) {
    store->cache_suspect = false;
    return ebb_queue_drop_cache(store->queue);
}

ebb_presence ebb_store_stray_pages(const ebb_store *store, const ebb_chunk *chunk) {
    ebb_presence found = {0};
    if (chunk->mapping != EBB_UNMAPPED &&
        !ebb_os_process_presence(&store->process, chunk->address, chunk->base.size_bytes, &found)) {
        found.own_bytes = ebb_os_memory_cached_bytes(chunk->address, chunk->base.size_bytes);
    }
    return found;
}

bool ebb_store_matches_disk(const ebb_store *store, const ebb_chunk *chunk) {
    ebb_presence found;
    return chunk->mapping == EBB_MAPPED_PRIVATELY &&
           ebb_os_process_presence(&store->process, chunk->address, chunk->base.size_bytes,
                                   &found) &&
           found.own_bytes == 0;
}

ebb_status ebb_store_shed(ebb_store *store, ebb_chunk *chunk) {
    store->cache_suspect = true;
    if (chunk->mapping == EBB_MAPPED_SHARED) {
        ebb_os_memory_drop(chunk->address, chunk->base.size_bytes);
        return EBB_OK;
    }
    EBB_TRY(ebb_chunk_freeze(chunk));
    if (ebb_store_matches_disk(store, chunk)) {
        ebb_os_memory_drop(chunk->address, chunk->base.size_bytes);
    }
    ebb_os_trap_thaw(&chunk->trap, false);
    return EBB_OK;
}
