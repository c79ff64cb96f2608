/* Names what cannot move in RAM. */
#include "memory/ram/internal.h"

static size_t fixed_bytes(const ebb_ram_block *block) {
    size_t size_bytes = 0;
    for (size_t i = 0; i < block->base.piece_count; i++) {
        const ebb_chunk *chunk = &block->chunks[i];
        bool is_fixed = block->base.movable ? chunk->base.queue == EBB_QUEUE_FIXED
                                            : ebb_chunk_is_resident(chunk);
        size_bytes += is_fixed ? chunk->base.size_bytes : 0;
    }
    return size_bytes;
}

void ebb_note_origin(const ebb_ram *ram, ebb_ram_block *block) {
    block->base.key = ram->sched.place;
    block->made_in = ram->sched.activity;
}

static int kind_of(const ebb_ram_block *block) {
    if (block->base.role != EBB_ROLE_UNKNOWN) {
        return (int)block->base.role;
    }
    if (block->made_in == EBB_IDLE) {
        return EBB_MADE_BETWEEN_PASSES;
    }
    return block->made_in == EBB_UPDATING ? EBB_ROLE_OPTIMIZER : EBB_ROLE_ACTIVATION;
}

/* It goes through all blocks, so only for a clear new peak that is over the budget. */
void ebb_note_blame(ebb_ram *ram, size_t total_bytes, size_t other_bytes) {
    ebb_budget *budget = &ram->budget;
    if (total_bytes <= budget->total_bytes || total_bytes < budget->blamed_bytes + EBB_MIB) {
        return;
    }
    budget->blamed_bytes = total_bytes;
    ebb_blame *blame = &ram->sched.blame;
    *blame = (ebb_blame){.total_bytes = total_bytes,
                         .other_bytes = other_bytes,
                         .grown_bytes = ebb_excess(other_bytes, budget->first_other_bytes)};
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        ebb_blame_add(blame, (ebb_culprit){kind_of(block), block->base.key, fixed_bytes(block)});
    }
}
