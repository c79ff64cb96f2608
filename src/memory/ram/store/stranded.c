/* Blocks that outlive their session as mappings of the swap space.
 *
 * Nothing writes their pages back any more, so they are mapped shared: training on them then fills
 * the page cache, which the kernel can reclaim. A fork makes them private for good, for the child's
 * sake. That takes a descriptor, so they keep one for each file. */
#include <stdlib.h>

#include "base/error.h"
#include "io/queue_files.h"
#include "memory/ram/store/store.h"
#include "os/file.h"
#include "os/memory.h"

struct ebb_kept_file {
    ebb_link link;
    int original; /* the queue's descriptor, and -1 once that is closed */
    int descriptor;
    size_t references;
};

static ebb_kept_file *keep_file(ebb_store *store, int original) {
    EBB_EACH (ebb_kept_file, file, store->kept_files, link) {
        if (file->original == original) {
            file->references++;
            return file;
        }
    }
    ebb_kept_file *file = calloc(1, sizeof *file);
    int descriptor = file ? ebb_os_file_duplicate(original) : -1;
    if (descriptor < 0) {
        free(file);
        return NULL;
    }
    *file = (ebb_kept_file){.original = original, .descriptor = descriptor, .references = 1};
    ebb_list_append(&store->kept_files, &file->link);
    return file;
}

void ebb_store_drop_kept_file(ebb_store *store, ebb_chunk *chunk) {
    ebb_kept_file *file = chunk->kept_file;
    chunk->kept_file = NULL;
    if (file && --file->references == 0) {
        ebb_os_file_close(file->descriptor);
        ebb_list_remove(&store->kept_files, &file->link);
        free(file);
    }
}

static void share_if_unwritten(ebb_store *store, ebb_chunk *chunk) {
    if (ebb_chunk_freeze(chunk) == EBB_OK) {
        bool remapped = ebb_store_matches_disk(store, chunk) &&
                        ebb_store_map_copy(store, chunk, EBB_MAPPED_SHARED) == EBB_OK;
        ebb_os_trap_thaw(&chunk->trap, remapped);
    }
}

ebb_status ebb_store_strand(ebb_store *store, ebb_chunk *chunk) {
    ebb_file_place place = ebb_queue_locate(store->queue, ebb_chunk_disk_offset(chunk));
    if (chunk->mapping != EBB_UNMAPPED && !ebb_space_is_shared(&store->space, chunk->extent)) {
        chunk->kept_file = keep_file(store, place.descriptor);
        chunk->kept_offset = place.offset;
    }
    if (chunk->mapping != EBB_MAPPED_PRIVATELY) {
        return chunk->kept_file ? EBB_OK : ebb_store_map_copy(store, chunk, EBB_MAPPED_PRIVATELY);
    }
    if (chunk->kept_file) {
        share_if_unwritten(store, chunk);
    }
    if (chunk->mapping == EBB_MAPPED_PRIVATELY) {
        ebb_store_drop_kept_file(store, chunk);
    }
    return EBB_OK;
}

void ebb_store_end_stranding(ebb_store *store) {
    EBB_EACH (ebb_kept_file, file, store->kept_files, link) {
        file->original = -1;
    }
}

/* What was written through the shared mapping is in the page cache, where the private one finds it.
 */
void ebb_store_unshare_stranded(ebb_store *store) {
    EBB_EACH_STORED_BLOCK (block, store) {
        EBB_EACH_CHUNK (chunk, block) {
            if (chunk->kept_file && ebb_os_memory_map_file(chunk->address, chunk->base.size_bytes,
                                                           chunk->kept_file->descriptor,
                                                           chunk->kept_offset, false) == EBB_OK) {
                ebb_store_set_mapping(store, chunk, EBB_MAPPED_PRIVATELY);
                ebb_store_drop_kept_file(store, chunk);
            }
        }
    }
}
