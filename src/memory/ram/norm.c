/* The gradient norm. It is summed in fixed tiles, so a chunk's share can be taken as it leaves. */
#include <stdlib.h>

#include "ebbtide/adamw.h"
#include "memory/ram/internal.h"

enum {
    MOST_TILES = EBB_STRIPE_BYTES / 2 / EBB_NORM_TILE
};

static size_t first_element(const ebb_chunk *chunk) {
    return ebb_chunk_offset(chunk) / ebb_dtype_bytes(chunk->block->dtype);
}

static size_t element_count(const ebb_chunk *chunk) {
    const ebb_ram_block *block = chunk->block;
    return ebb_min(chunk->base.size_bytes / ebb_dtype_bytes(block->dtype),
                   ebb_excess(block->element_count, first_element(chunk)));
}

void ebb_sum_before_writing(ebb_ram *ram, ebb_chunk *chunk) {
    ebb_ram_block *block = chunk->block;
    if (ram->sched.norm_unused || element_count(chunk) == 0) {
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
static const double *sums_taken(ebb_ram *ram, ebb_range slice, ebb_dtype dtype) {
    ebb_span span = ebb_sched_span(&ram->sched, slice);
    const ebb_chunk *chunk = (ebb_chunk *)ebb_piece_at(span.block, span.first, span.end);
    bool usable = chunk && span.block->movable && chunk->copy == EBB_COPY_SUMMED &&
                  ebb_chunk_is_on_disk(chunk) && chunk->block->dtype == dtype &&
                  chunk->address == (const char *)slice.storage + slice.offset_bytes &&
                  element_count(chunk) * ebb_dtype_bytes(dtype) == slice.size_bytes &&
                  ebb_store_matches_disk(&ram->store, chunk);
    return usable ? chunk->block->tile_sums + first_element(chunk) / EBB_NORM_TILE : NULL;
}

static ebb_status fetch_and_sum(ebb_ram *ram, ebb_range slice, ebb_dtype dtype, double *sums) {
    ebb_span span = ebb_sched_span(&ram->sched, slice);
    ebb_hold *hold = NULL;
    ebb_status status = ebb_sched_is_resident(&ram->sched, span)
                            ? EBB_OK
                            : ebb_sched_fetch(&ram->sched, span, &hold);
    if (status == EBB_OK) {
        status = ebb_sum_squares((const char *)slice.storage + slice.offset_bytes, dtype,
                                 slice.size_bytes / ebb_dtype_bytes(dtype), sums);
    }
    ebb_sched_end_hold(&ram->sched, hold);
    return status;
}

/* No point of the step: whether the norm needs a chunk depends on where the plan has put it. */
static ebb_status add_slice(ebb_ram *ram, ebb_range slice, ebb_dtype dtype, double *sum) {
    EBB_TRY(ebb_sched_heed_interrupt(&ram->sched));
    size_t count = slice.size_bytes / ebb_dtype_bytes(dtype);
    double computed[MOST_TILES];
    const double *sums = sums_taken(ram, slice, dtype);
    if (!sums) {
        EBB_TRY(fetch_and_sum(ram, slice, dtype, computed));
        sums = computed;
    }
    for (size_t tile = 0; tile < ebb_divide_up(count, EBB_NORM_TILE); tile++) {
        *sum += sums[tile];
    }
    return EBB_OK;
}

ebb_status ebb_ram_sum_squares(ebb_ram *ram, ebb_range range, ebb_dtype dtype, double *sum) {
    (void)ebb_sched_enter(&ram->sched, NULL);
    const ebb_block *block = ebb_sched_span(&ram->sched, range).block;
    size_t slice_bytes = block ? block->piece_bytes : EBB_STRIPE_BYTES;
    if (block && ram->sched.is_open) {
        ebb_observe(ram, 0);
    }
    ram->sched.norm_asked = true;
    ebb_status status = EBB_OK;
    *sum = 0;
    for (size_t at = 0; at < range.size_bytes && status == EBB_OK; at += slice_bytes) {
        ebb_range slice = {range.storage, range.offset_bytes + at,
                           ebb_min(slice_bytes, range.size_bytes - at)};
        status = add_slice(ram, slice, dtype, sum);
    }
    return ebb_sched_leave(&ram->sched, status);
}

ebb_status ebb_ram_gradient_ready(ebb_ram *ram, const void *storage, uint64_t key, ebb_dtype dtype,
                                  size_t count) {
    ebb_sched_lock(&ram->sched);
    ebb_ram_block *block = ebb_declare(ram, storage, (ebb_identity){EBB_ROLE_GRADIENT, key});
    if (block && block->base.role == EBB_ROLE_GRADIENT && block->address == storage &&
        block->element_count == 0) {
        block->dtype = dtype;
        block->element_count = count;
    }
    /* It stays for this point, since an update in backward may be about to use it up. */
    bool stays = block && ebb_sched_is_resident(&ram->sched, ebb_whole_span(&block->base));
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    ebb_hold *hold = NULL;
    EBB_TRY(ebb_sched_hold(&ram->sched, NULL, ebb_hash(key, EBB_ROLE_GRADIENT),
                           &(ebb_range){storage, 0, SIZE_MAX}, stays, false, &hold));
    ebb_sched_lock(&ram->sched);
    ebb_sched_end_hold(&ram->sched, hold);
    return ebb_sched_unlock(&ram->sched, EBB_OK);
}
