/* An evicted live chunk is a mapping of the swap file, with no pages. A read leaves pages of the
 * file in the page tables, and a write leaves the process's own, which is how each is found. */
#include "base/error.h"
#include "io/queue_files.h"
#include "memory/ram/store/store.h"
#include "os/file.h"
#include "os/memory.h"

/* The kernel may read no more than this for one request. */
#define REQUEST_BYTES ((size_t)128 << 10)

/* Without page tables to look at, a requested page could not be told from a written one. */
static bool is_throttled(const ebb_store *store, const ebb_chunk *chunk) {
    return store->process.pagemap >= 0 && !chunk->block->stranded &&
           (chunk->mapping == EBB_MAPPED_PRIVATELY ||
            (chunk->mapping == EBB_MAPPED_SHARED && store->throttles_shared));
}

void ebb_store_throttle(const ebb_store *store, const ebb_chunk *chunk) {
    if (is_throttled(store, chunk)) {
        ebb_os_memory_read_ahead(chunk->address, chunk->base.size_bytes, false);
    }
}

void ebb_store_throttle_shared(ebb_store *store) {
    store->throttles_shared = true;
    EBB_EACH_STORED_BLOCK (block, store) {
        EBB_EACH_CHUNK (chunk, block) {
            ebb_store_throttle(store, chunk);
        }
    }
}

void ebb_store_request(const ebb_store *store, ebb_chunk *chunk) {
    size_t size_bytes = is_throttled(store, chunk) ? ebb_chunk_used_bytes(chunk) : 0;
    for (size_t at = 0; at < size_bytes; at += REQUEST_BYTES) {
        ebb_os_memory_request(chunk->address + at, ebb_min(REQUEST_BYTES, size_bytes - at));
    }
    chunk->request_era = store->cache_era;
}

ebb_status ebb_store_drop_cache(ebb_store *store) {
    store->cache_suspect = false;
    store->cache_era++;
    return ebb_queue_drop_cache(store->queue);
}

ebb_status ebb_store_drop_cached_copy(ebb_store *store, ebb_chunk *chunk, bool wait) {
    ebb_file_place place = ebb_queue_locate(store->queue, ebb_chunk_disk_offset(chunk));
    int result =
        wait ? ebb_os_file_write_out(place.descriptor, place.offset, chunk->base.size_bytes) : 0;
    ebb_os_file_drop_cache(place.descriptor, place.offset, chunk->base.size_bytes);
    chunk->request_era = 0;
    return result < 0 ? ebb_fail_errno(EBB_IO, -result, "cannot write a tensor to the swap space")
                      : EBB_OK;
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
    ebb_store_forget_strays(store, chunk);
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
