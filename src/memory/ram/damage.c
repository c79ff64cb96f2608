/* Getting over damage on disk: what is about to be overwritten need not be read first. */
#include "memory/ram/internal.h"

/* A storage's skew and its block's padding hold nothing, so they count as covered. */
static bool covers(ebb_range range, const ebb_chunk *chunk) {
    size_t start = ebb_excess((uintptr_t)chunk->address, (uintptr_t)range.storage);
    size_t end = (uintptr_t)chunk->address + chunk->base.size_bytes - (uintptr_t)range.storage;
    return range.offset_bytes <= start && end - range.offset_bytes <= range.size_bytes;
}

/* A resident chunk too: it might leave first, and be read back from a damaged copy. */
static bool is_worth_discarding(const ebb_chunk *chunk) {
    return ebb_chunk_is_damaged(chunk) ||
           (ebb_is_live(&chunk->block->base) && chunk->state != EBB_BLANK && chunk->base.pins == 0);
}

static ebb_status discard(ebb_ram *ram, ebb_range range) {
    ebb_span span = ebb_sched_span(&ram->sched, range);
    EBB_EACH_PIECE (piece, span) {
        ebb_chunk *chunk = (ebb_chunk *)piece;
        if (covers(range, chunk) && is_worth_discarding(chunk)) {
            ebb_status status = ebb_store_blank(&ram->store, chunk);
            ebb_sched_requeue(&ram->sched, &chunk->base);
            EBB_TRY(status);
        }
    }
    return EBB_OK;
}

ebb_status ebb_ram_discard(ebb_ram *ram, ebb_range range) {
    ebb_sched_lock(&ram->sched);
    return ebb_sched_unlock(&ram->sched, discard(ram, range));
}

bool ebb_ram_is_damaged(ebb_ram *ram, const void *storage) {
    ebb_sched_lock(&ram->sched);
    ebb_span span = ebb_sched_span(&ram->sched, (ebb_range){storage, 0, SIZE_MAX});
    bool damaged = false;
    EBB_EACH_PIECE (piece, span) {
        damaged |= ebb_chunk_is_damaged((ebb_chunk *)piece);
    }
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return damaged;
}
