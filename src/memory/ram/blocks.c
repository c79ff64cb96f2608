/* RAM's blocks, from their declaration to their end. */
#include "memory/ram/internal.h"

ebb_range ebb_ram_find(const ebb_sched *sched, ebb_range range) {
    size_t skew_bytes = (uintptr_t)range.storage % EBB_SKEW_BYTES;
    const void *start = (const void *)((uintptr_t)range.storage - skew_bytes);
    return (ebb_range){ebb_store_find(&ebb_ram_of(sched)->store, start),
                       skew_bytes + range.offset_bytes, range.size_bytes};
}

static ebb_ram_block *block_at(const ebb_ram *ram, const void *storage) {
    return (ebb_ram_block *)ebb_ram_find(&ram->sched, (ebb_range){.storage = storage}).storage;
}

static void tighten(ebb_ram *ram, ebb_ram_block *block) {
    ram->budget.loose_bytes -= block->loose ? block->base.size_bytes : 0;
    block->loose = false;
}

void ebb_ram_count(ebb_sched *sched, ebb_block *block) {
    ebb_ram *ram = ebb_ram_of(sched);
    tighten(ram, (ebb_ram_block *)block);
    EBB_EACH_CHUNK (chunk, (ebb_ram_block *)block) {
        ebb_store_count(&ram->store, chunk, true);
        if (chunk->mapping == EBB_MAPPED_SHARED) { /* so that the next hook seals it */
            ebb_store_watch(&ram->store, chunk->block);
        }
    }
}

ebb_ram_block *ebb_declare(ebb_ram *ram, const void *storage, ebb_identity identity) {
    ebb_ram_block *block = block_at(ram, storage);
    if (!ram->sched.is_open || !block || !block->owned || block->stranded) {
        return NULL;
    }
    if (!block->base.movable) {
        EBB_EACH_CHUNK (chunk, block) {
            chunk->base.placement = EBB_PLACE_PLANNED; /* it may have been saved, to be offloaded */
        }
        ebb_sched_declare(&ram->sched, &block->base, identity);
    }
    return block;
}

bool ebb_ram_declare(ebb_ram *ram, const void *storage, ebb_identity identity) {
    ebb_sched_lock(&ram->sched);
    bool ours = ebb_declare(ram, storage, identity) != NULL;
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return ours;
}

ebb_status ebb_ram_check_saved(const ebb_sched *sched, ebb_span span) {
    (void)sched;
    EBB_EACH_PIECE (piece, span) {
        const ebb_chunk *chunk = (ebb_chunk *)piece;
        if (chunk->block->stranded && chunk->state == EBB_ABSENT &&
            (chunk->mapping == EBB_UNMAPPED || ebb_chunk_is_damaged(chunk))) {
            return ebb_fail(EBB_IO,
                            "a tensor saved for backward is in swap space that this process no "
                            "longer has: it was forked, or its session failed to close");
        }
    }
    return EBB_OK;
}

bool ebb_ram_destroy_block(ebb_sched *sched, ebb_block *dying, bool wait) {
    ebb_store *store = &ebb_ram_of(sched)->store;
    ebb_ram_block *block = (ebb_ram_block *)dying;
    EBB_EACH_CHUNK (chunk, block) {
        if (!wait && chunk->ticket && !ebb_queue_done(store->queue, chunk->ticket)) {
            return false;
        }
    }
    EBB_EACH_CHUNK (chunk, block) {
        ebb_store_abort_transfer(store, chunk);
    }
    ebb_store_destroy(store, block);
    return true;
}

bool ebb_ram_retire(ebb_sched *sched, ebb_block *block) {
    tighten(ebb_ram_of(sched), (ebb_ram_block *)block);
    return ebb_ram_destroy_block(sched, block, false);
}

bool ebb_ram_free(ebb_ram *ram, void *address) {
    ebb_sched_lock(&ram->sched);
    ebb_ram_block *block = block_at(ram, address);
    if (block) {
        block->owned = false;
        ebb_sched_disown(&ram->sched, &block->base);
    }
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return block != NULL;
}
