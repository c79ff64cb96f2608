/* The gradient norm. It is summed in fixed tiles, so a chunk's share can be taken as it leaves. */
#include <stdlib.h>

#include "memory/ram/internal.h"

enum {
    MOST_TILES = EBB_STRIPE_BYTES / 2 / EBB_NORM_TILE
};

static size_t first_element(const ebb_chunk *chunk) {
    return ebb_chunk_offset(chunk) / ebb_dtype_bytes(chunk->block->dtype);
}

static size_t element_count(const ebb_chunk *chunk) {
    const ebb_block *block = chunk->block;
    return ebb_min(chunk->size_bytes / ebb_dtype_bytes(block->dtype),
                   ebb_excess(block->element_count, first_element(chunk)));
}

void ebb_sum_before_writing(ebb_runtime *runtime, ebb_chunk *chunk) {
    ebb_block *block = chunk->block;
    if (runtime->session.norm_unused || element_count(chunk) == 0) {
        return;
    }
    if (!block->tile_sums) {
        block->tile_sums =
            calloc(ebb_divide_up(block->element_count, EBB_NORM_TILE), sizeof(double));
    }
    if (block->tile_sums &&
        ebb_sum_squares(chunk->address, block->dtype, element_count(chunk),
                        block->tile_sums + first_element(chunk) / EBB_NORM_TILE) == EBB_OK) {
        ebb_chunk_note_summed(chunk);
    }
}

/* The tile sums of a slice that is exactly one chunk, on disk as it was summed; or NULL. */
static const double *sums_taken(ebb_runtime *runtime, ebb_range slice, ebb_dtype dtype) {
    ebb_span span = ebb_span_of(runtime, slice);
    ebb_chunk *chunk = span.first;
    bool usable = span.block && span.block->movable && chunk->copy == EBB_COPY_SUMMED &&
                  ebb_chunk_is_on_disk(chunk) && span.block->dtype == dtype &&
                  chunk->address == (const char *)slice.storage + slice.offset_bytes &&
                  element_count(chunk) * ebb_dtype_bytes(dtype) == slice.size_bytes &&
                  ebb_store_matches_disk(&runtime->store, chunk);
    return usable ? span.block->tile_sums + first_element(chunk) / EBB_NORM_TILE : NULL;
}

/* No point of the step: whether the norm needs a chunk depends on where the plan has put it. */
static ebb_status add_slice(ebb_runtime *runtime, ebb_range slice, ebb_dtype dtype, double *sum) {
    EBB_TRY(ebb_heed_interrupt(runtime));
    size_t count = slice.size_bytes / ebb_dtype_bytes(dtype);
    double computed[MOST_TILES];
    const double *sums = sums_taken(runtime, slice, dtype);
    if (!sums) {
        ebb_hold *hold = NULL;
        ebb_span span = ebb_span_of(runtime, slice);
        if (span.block && !ebb_span_is_resident(span)) {
            EBB_TRY(ebb_hold_create(1, &hold));
            ebb_hold_add(runtime, hold, span, false);
            (void)ebb_hold_request(runtime, hold);
            EBB_TRY(ebb_hold_await(runtime, &hold));
        }
        ebb_status status = ebb_sum_squares((const char *)slice.storage + slice.offset_bytes, dtype,
                                            count, computed);
        ebb_hold_release(runtime, hold);
        EBB_TRY(status);
        sums = computed;
    }
    for (size_t tile = 0; tile < ebb_divide_up(count, EBB_NORM_TILE); tile++) {
        *sum += sums[tile];
    }
    return EBB_OK;
}

ebb_status ebb_runtime_sum_squares(ebb_runtime *runtime, ebb_range range, ebb_dtype dtype,
                                   double *sum) {
    ebb_lock(runtime);
    const ebb_block *block = ebb_span_of(runtime, range).block;
    size_t slice_bytes = block ? block->chunk_bytes : EBB_STRIPE_BYTES;
    if (block && ebb_is_open(runtime)) {
        ebb_observe(runtime, 0);
    }
    runtime->session.norm_asked = true;
    ebb_status status = EBB_OK;
    *sum = 0;
    for (size_t at = 0; at < range.size_bytes && status == EBB_OK; at += slice_bytes) {
        ebb_range slice = {range.storage, range.offset_bytes + at,
                           ebb_min(slice_bytes, range.size_bytes - at)};
        status = add_slice(runtime, slice, dtype, sum);
    }
    return ebb_unlock(runtime, status);
}
