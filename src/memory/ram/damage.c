/* Getting over damage on disk: what is about to be overwritten need not be read first. */
#include "memory/ram/internal.h"

/* A storage's skew and its block's padding hold nothing, so they count as covered. */
static bool covers(ebb_range range, const ebb_chunk *chunk) {
    size_t start = ebb_excess((uintptr_t)chunk->address, (uintptr_t)range.storage);
    size_t end = (uintptr_t)chunk->address + chunk->size_bytes - (uintptr_t)range.storage;
    return range.offset_bytes <= start && end - range.offset_bytes <= range.size_bytes;
}

/* A resident chunk too: it might leave first, and be read back from a damaged copy. */
static bool is_worth_discarding(const ebb_chunk *chunk) {
    return ebb_chunk_is_damaged(chunk) ||
           (ebb_block_is_live(chunk->block) && chunk->state != EBB_BLANK && chunk->pins == 0);
}

static ebb_status discard(ebb_runtime *runtime, ebb_range range) {
    ebb_span span = ebb_span_of(runtime, range);
    for (ebb_chunk *chunk = span.first; chunk < span.end; chunk++) {
        if (covers(range, chunk) && is_worth_discarding(chunk)) {
            ebb_status status = ebb_store_blank(&runtime->store, chunk);
            ebb_reshelve(runtime, chunk);
            EBB_TRY(status);
        }
    }
    return EBB_OK;
}

ebb_status ebb_runtime_discard(ebb_runtime *runtime, ebb_range range) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, discard(runtime, range));
}

bool ebb_runtime_is_damaged(ebb_runtime *runtime, const void *storage) {
    ebb_lock(runtime);
    ebb_span span = ebb_span_of(runtime, (ebb_range){storage, 0, SIZE_MAX});
    bool damaged = false;
    for (const ebb_chunk *chunk = span.first; chunk < span.end; chunk++) {
        damaged |= ebb_chunk_is_damaged(chunk);
    }
    (void)ebb_unlock(runtime, EBB_OK);
    return damaged;
}
