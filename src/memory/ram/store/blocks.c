#include <stdlib.h>

#include "base/error.h"
#include "memory/ram/store/store.h"
#include "os/memory.h"

static size_t with_tail_in_class(const ebb_store *store, size_t size_bytes) {
    size_t tail_bytes = size_bytes % store->chunk_bytes;
    return size_bytes - tail_bytes +
           ebb_class_round(ebb_round_up(tail_bytes, ebb_os_memory_page_bytes()));
}

/* Small pages cost several times as much to get, to move and to transfer as huge ones. */
size_t ebb_store_padded_bytes(const ebb_store *store, size_t size_bytes) {
    size_t huge_bytes = with_tail_in_class(store, ebb_round_up(size_bytes, EBB_HUGE_PAGE_BYTES));
    return huge_bytes - size_bytes <= size_bytes / 8 ? huge_bytes
                                                     : with_tail_in_class(store, size_bytes);
}

ebb_status ebb_store_create(ebb_store *store, size_t size_bytes, ebb_birth birth,
                            ebb_ram_block **block) {
    if (size_bytes == 0 || size_bytes > EBB_LARGEST_BLOCK_BYTES) {
        return ebb_fail(EBB_NO_MEMORY, "cannot allocate %zu bytes", size_bytes);
    }
    size_t used_bytes = size_bytes;
    size_t stored_bytes = with_tail_in_class(store, size_bytes);
    size_bytes = ebb_store_padded_bytes(store, size_bytes);
    size_t chunk_count = ebb_divide_up(size_bytes, store->chunk_bytes);
    ebb_ram_block *made = calloc(1, sizeof *made + chunk_count * sizeof(ebb_chunk));
    if (!made) {
        return ebb_out_of_memory("a block");
    }
    /* Idle runs that lie side by side are a block where they lie, with no system call at all. */
    void *address = birth == EBB_BORN_RESIDENT
                        ? ebb_pages_take_row(&store->pages, store->chunk_bytes, size_bytes)
                        : NULL;
    bool has_pages = address != NULL;
    ebb_status status = has_pages ? EBB_OK : ebb_os_memory_reserve(size_bytes, &address);
    if (status != EBB_OK) {
        free(made);
        return status;
    }
    made->address = address;
    made->stored_bytes = stored_bytes;
    made->used_bytes = used_bytes;
    ebb_block_init(&made->base, size_bytes, store->chunk_bytes, &made->chunks->base,
                   sizeof(ebb_chunk));
    ebb_list_append(&store->blocks, &made->link);

    status = ebb_map_put(&store->by_address, (uintptr_t)address, (uintptr_t)made);
    for (size_t i = 0; i < chunk_count; i++) {
        ebb_chunk *chunk = &made->chunks[i];
        chunk->block = made;
        chunk->address = made->address + i * store->chunk_bytes;
        chunk->state = has_pages ? EBB_RESIDENT : EBB_BLANK;
        if (status == EBB_OK && !has_pages) {
            status = ebb_store_give_memory(store, chunk, birth);
        }
    }
    if (status != EBB_OK) {
        ebb_store_destroy(store, made);
        return status;
    }
    *block = made;
    return EBB_OK;
}

ebb_ram_block *ebb_store_find(const ebb_store *store, const void *address) {
    return (ebb_ram_block *)ebb_map_get(&store->by_address, (uintptr_t)address);
}

void ebb_store_drop_extents(ebb_store *store, ebb_ram_block *block) {
    EBB_EACH_CHUNK (chunk, block) {
        ebb_space_drop(&store->space, chunk->extent);
        chunk->extent = NULL;
    }
    ebb_space_drop(&store->space, block->extent);
    block->extent = NULL;
}

void ebb_store_destroy(ebb_store *store, ebb_ram_block *block) {
    EBB_EACH_CHUNK (chunk, block) {
        ebb_os_trap_clear(&chunk->trap);
        ebb_store_set_mapping(store, chunk, EBB_UNMAPPED);
        ebb_store_drop_kept_file(store, chunk);
        ebb_store_count(store, chunk, false);
        if (chunk->state == EBB_RESIDENT && store->queue) {
            ebb_pages_give(&store->pages, chunk->address, chunk->base.size_bytes);
            continue;
        }
        ebb_os_memory_unmap(chunk->address, chunk->base.size_bytes);
        if (chunk->state == EBB_RESIDENT) {
            ebb_pages_forget(&store->pages, chunk->base.size_bytes);
        }
    }
    ebb_store_lose_trail(store, block);
    ebb_store_drop_extents(store, block);
    ebb_map_remove(&store->by_address, (uintptr_t)block->address);
    ebb_list_remove(&store->blocks, &block->link);
    free(block->tile_sums);
    free(block);
}
