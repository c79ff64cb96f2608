/* The kernel tells that the process has grown, but not where, and asking about a chunk takes a
 * system call. A sweep mostly goes from a block to one that was made just before or after it. So
 * the search begins at the trails, and goes through all blocks only if that does not explain
 * enough. */
#include <string.h>

#include "memory/ram/store/store.h"

/* The C heap grows too, so more is needed of anonymous memory. */
#define SUSPECT_FILE_BYTES (2 * EBB_MIB)
#define SUSPECT_ANONYMOUS_BYTES (8 * EBB_MIB)

enum {
    TRAIL_BLOCKS = 24 /* how far a trail leads: some layers' worth of a transformer's tensors */
};

/* Without page tables, the known pages are guesses, and explain nothing. */
static ebb_presence unexplained(const ebb_store *store, const ebb_usage *usage) {
    ebb_presence known = store->process.pagemap >= 0 ? store->watchlist.known : (ebb_presence){0};
    size_t anonymous_bytes = usage->resident_bytes - usage->file_bytes;
    return (ebb_presence){
        .own_bytes = ebb_excess(anonymous_bytes, store->pages.held_bytes + known.own_bytes),
        .file_bytes = ebb_excess(usage->file_bytes, known.file_bytes)};
}

bool ebb_store_suspects_strays(ebb_store *store, const ebb_usage *usage) {
    ebb_presence *base = &store->watchlist.base;
    ebb_presence now = unexplained(store, usage);
    base->file_bytes = ebb_min(base->file_bytes, now.file_bytes);
    base->own_bytes = ebb_min(base->own_bytes, now.own_bytes);
    return now.file_bytes >= base->file_bytes + SUSPECT_FILE_BYTES ||
           now.own_bytes >= base->own_bytes + SUSPECT_ANONYMOUS_BYTES;
}

void ebb_store_note_searched(ebb_store *store, const ebb_usage *usage) {
    store->watchlist.base = unexplained(store, usage);
}

static void set_strays(ebb_store *store, ebb_chunk *chunk, ebb_presence pages) {
    ebb_presence *known = &store->watchlist.known;
    known->own_bytes += pages.own_bytes - chunk->strays.own_bytes;
    known->file_bytes += pages.file_bytes - chunk->strays.file_bytes;
    chunk->strays = pages;
}

void ebb_store_forget_strays(ebb_store *store, ebb_chunk *chunk) {
    set_strays(store, chunk, (ebb_presence){0});
}

void ebb_store_watch(ebb_store *store, ebb_ram_block *block) {
    if (!block->watched) {
        block->watched = true;
        ebb_list_append(&store->watchlist.blocks, &block->watch_link);
    }
}

void ebb_store_unwatch(ebb_store *store, ebb_ram_block *block) {
    if (block->watched) {
        block->watched = false;
        ebb_list_remove(&store->watchlist.blocks, &block->watch_link);
        EBB_EACH_CHUNK (chunk, block) {
            ebb_store_forget_strays(store, chunk);
        }
    }
}

static void look_at(ebb_store *store, ebb_ram_block *block, uint64_t now_ns) {
    EBB_EACH_CHUNK (chunk, block) {
        ebb_presence pages = ebb_store_stray_pages(store, chunk);
        if (pages.own_bytes > chunk->strays.own_bytes ||
            ebb_presence_bytes(pages) > ebb_presence_bytes(chunk->strays)) {
            chunk->stray_ns = now_ns;
        }
        set_strays(store, chunk, pages);
    }
}

void ebb_store_look(ebb_store *store, uint64_t now_ns) {
    EBB_EACH (ebb_ram_block, block, store->watchlist.blocks, watch_link) {
        look_at(store, block, now_ns);
    }
}

/* Asks about up to `count` of a block's mapped chunks. True if it is watched from now on. */
static bool probe(ebb_store *store, ebb_ram_block *block, size_t count, uint64_t now_ns) {
    for (size_t i = 0; !block->watched && !block->stranded && i < block->base.piece_count; i++) {
        const ebb_chunk *chunk = &block->chunks[i];
        if (ebb_presence_bytes(ebb_store_stray_pages(store, chunk)) > 0) {
            ebb_store_watch(store, block);
            look_at(store, block, now_ns);
            return true;
        }
        if (chunk->mapping != EBB_UNMAPPED && --count == 0) {
            break;
        }
    }
    return false;
}

static ebb_ram_block *neighbor(const ebb_ram_block *block, bool later) {
    return EBB_ITEM(later ? block->link.next : block->link.previous, ebb_ram_block, link);
}

/* The furthest block that it finds, or NULL. A sweep begins each block at its start. */
static ebb_ram_block *walk(ebb_store *store, ebb_ram_block *block, bool later, uint64_t now_ns) {
    ebb_ram_block *furthest = NULL;
    for (int left = TRAIL_BLOCKS; left > 0 && (block = neighbor(block, later)); left--) {
        if (probe(store, block, 1, now_ns)) {
            furthest = block;
            left = TRAIL_BLOCKS;
        }
    }
    return furthest;
}

/* Makes `block` the latest trail, in place of the one at `index`. */
static void replace_trail(ebb_watchlist *list, size_t index, ebb_ram_block *block) {
    memmove((void *)(list->trails + 1), (void *)list->trails, index * sizeof(ebb_ram_block *));
    list->trails[0] = block;
}

static bool follow_trail(ebb_store *store, size_t index, uint64_t now_ns) {
    ebb_watchlist *list = &store->watchlist;
    ebb_ram_block *start = list->trails[index];
    bool found = probe(store, start, SIZE_MAX, now_ns);
    ebb_ram_block *later = walk(store, start, true, now_ns);
    ebb_ram_block *earlier = walk(store, start, false, now_ns);
    if (later || earlier) {
        replace_trail(list, index, later ? later : earlier);
    }
    if (later && earlier) {
        replace_trail(list, EBB_TRAIL_COUNT - 1, earlier);
    }
    return found || later || earlier;
}

bool ebb_store_search_trails(ebb_store *store, uint64_t now_ns) {
    for (size_t i = 0; i < EBB_TRAIL_COUNT; i++) {
        if (store->watchlist.trails[i] && follow_trail(store, i, now_ns)) {
            return true;
        }
    }
    return false;
}

static size_t mapped_count(const ebb_ram_block *block) {
    size_t count = 0;
    for (size_t i = 0; i < block->base.piece_count; i++) {
        count += block->chunks[i].mapping != EBB_UNMAPPED;
    }
    return count;
}

bool ebb_store_search_on(ebb_store *store, uint64_t now_ns, size_t chunk_count) {
    ebb_watchlist *list = &store->watchlist;
    while (list->searched_count < store->mapped_count) {
        if (chunk_count == 0) {
            return false;
        }
        ebb_ram_block *block =
            list->cursor ? list->cursor : EBB_ITEM(store->blocks.first, ebb_ram_block, link);
        size_t count = mapped_count(block);
        list->cursor = neighbor(block, true);
        list->searched_count += count;
        chunk_count = ebb_excess(chunk_count, count);
        if (probe(store, block, SIZE_MAX, now_ns)) {
            replace_trail(list, EBB_TRAIL_COUNT - 1, block);
            (void)follow_trail(store, 0, now_ns);
            return false;
        }
    }
    list->searched_count = 0;
    return true;
}

void ebb_store_lose_trail(ebb_store *store, ebb_ram_block *block) {
    ebb_watchlist *list = &store->watchlist;
    ebb_ram_block *next = neighbor(block, true);
    ebb_store_unwatch(store, block);
    list->cursor = list->cursor == block ? next : list->cursor;
    for (size_t i = 0; i < EBB_TRAIL_COUNT; i++) {
        if (list->trails[i] == block) {
            list->trails[i] = next ? next : neighbor(block, false);
        }
    }
}
