/* Blocks, from adoption to destruction. */
#include <stdlib.h>

#include "memory/device/internal.h"

#define LARGEST_BLOCK_BYTES (SIZE_MAX / 16)

ebb_subject ebb_tier_subject(ebb_tier_piece *piece) {
    const ebb_tier_block *block = piece->block;
    return (ebb_subject){.name = {block->name, (size_t)(piece - block->pieces)},
                         .piece = {piece->size_bytes, block->role, piece->placement},
                         .pinned = piece->pins > 0,
                         .open_use = &piece->open_use};
}

static void record_pieces(ebb_tier_runtime *runtime, ebb_tier_block *block, ebb_access access) {
    EBB_EACH_PIECE (piece, block) {
        if (runtime->training && !runtime->closed) {
            ebb_recorder_begin_use(&runtime->recorder, ebb_tier_subject(piece), access);
        }
    }
}

/* To the trace, a block that loses its name is gone. */
static void unname(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    if (block->name && block->movable) {
        record_pieces(runtime, block, EBB_ACCESS_DISCARD);
    }
    ebb_map_remove(&runtime->block_by_name, block->name);
    block->name = 0;
}

void ebb_tier_name_block(ebb_tier_runtime *runtime, ebb_tier_block *block, uint64_t name) {
    name = name ? name : ebb_hash(++runtime->unique_names, EBB_ROLE_COUNT); /* no role of a key */
    ebb_tier_block *elder = (ebb_tier_block *)ebb_map_get(&runtime->block_by_name, name);
    if (elder) {
        unname(runtime, elder);
        elder->name = ebb_hash(name, ++runtime->unique_names);
    }
    block->name = name;
    /* If this fails the plan cannot find the block, which only costs time. */
    (void)ebb_map_put(&runtime->block_by_name, name, (uintptr_t)block);
}

void ebb_tier_make_movable(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    block->movable = true;
    if (!block->name) {
        ebb_tier_name_block(runtime, block, 0);
    }
    if (block->role == EBB_ROLE_ACTIVATION || block->role == EBB_ROLE_GRADIENT) {
        record_pieces(runtime, block, EBB_ACCESS_CREATE);
    }
    EBB_EACH_PIECE (piece, block) {
        if (piece->state == EBB_PIECE_RESIDENT) {
            ebb_tier_count_resident(runtime, piece, true);
            runtime->budget.unmovable_bytes =
                ebb_excess(runtime->budget.unmovable_bytes, piece->size_bytes);
        }
        ebb_tier_restand(runtime, piece);
    }
}

/* All zeros, with no memory. The pieces and their segments lie behind it in one allocation. */
static ebb_tier_block *create_block(ebb_tier_runtime *runtime, ebb_role role, size_t size_bytes) {
    size_t segment_bytes = runtime->segment_bytes;
    size_t piece_bytes = role == EBB_ROLE_OPTIMIZER ? segment_bytes : size_bytes;
    size_t piece_count = ebb_divide_up(size_bytes, piece_bytes);
    ebb_tier_block *block =
        calloc(1, sizeof *block + piece_count * sizeof(ebb_tier_piece) +
                      ebb_divide_up(size_bytes, segment_bytes) * sizeof(ebb_segment));
    if (!block) {
        (void)ebb_tier_ok(runtime, ebb_out_of_memory("a block"));
        return NULL;
    }
    block->role = role;
    block->size_bytes = size_bytes;
    block->references = 1;
    block->piece_count = piece_count;
    ebb_segment *segment = (ebb_segment *)(block->pieces + piece_count);
    for (size_t i = 0; i < piece_count; i++) {
        ebb_tier_piece *piece = &block->pieces[i];
        piece->block = block;
        piece->size_bytes = ebb_min(piece_bytes, size_bytes - i * piece_bytes);
        piece->segments = segment;
        for (size_t at = 0; at < piece->size_bytes; at += segment_bytes, piece->segment_count++) {
            *segment++ = (ebb_segment){.piece = piece,
                                       .offset_bytes = at,
                                       .size_bytes = ebb_min(segment_bytes, piece->size_bytes - at),
                                       .blank = true};
        }
    }
    ebb_list_append(&runtime->by_role[role], &block->link);
    return block;
}

static ebb_tier_block *adopt(ebb_tier_runtime *runtime, ebb_device_stream stream,
                             ebb_tier_storage storage, ebb_identity identity) {
    ebb_tier_block *block = create_block(runtime, identity.role, storage.size_bytes);
    if (!block) {
        return NULL;
    }
    ebb_tier_piece *piece = block->pieces;
    block->owner = storage.owner;
    bool stays =
        storage.fixed || storage.size_bytes < runtime->policy.smallest_bytes || runtime->closed;
    piece->placement = stays ? EBB_PLACE_KEEP : EBB_PLACE_PLANNED;
    if (storage.address) {
        piece->state = EBB_PIECE_RESIDENT;
        piece->address = storage.address;
        piece->home = piece->user = stream;
        piece->user_turn = runtime->user_turn;
        ebb_tier_invalidate(runtime, piece);
    }
    if (identity.role != EBB_ROLE_ACTIVATION) {
        ebb_tier_name_block(runtime, block, ebb_hash(identity.key, identity.role));
        ebb_tier_make_movable(runtime, block);
    }
    return block;
}

static ebb_status check_storage(ebb_tier_storage storage, ebb_role role) {
    if (role != EBB_ROLE_ACTIVATION && role != EBB_ROLE_PARAMETER && role != EBB_ROLE_GRADIENT) {
        return ebb_fail(EBB_INVALID, "only activations, parameters and gradients are adopted");
    }
    if (!storage.owner || storage.size_bytes == 0 || storage.size_bytes > LARGEST_BLOCK_BYTES) {
        return ebb_fail(EBB_INVALID, "a block needs an owner and a size; it has %zu bytes",
                        storage.size_bytes);
    }
    if (!storage.address && role == EBB_ROLE_ACTIVATION) {
        return ebb_fail(EBB_INVALID, "an activation needs an address");
    }
    return EBB_OK;
}

ebb_status ebb_tier_adopt(ebb_tier_runtime *runtime, ebb_device_stream stream,
                          ebb_tier_storage storage, ebb_identity identity, ebb_tier_block **block) {
    *block = NULL;
    EBB_TRY(check_storage(storage, identity.role));
    if (ebb_tier_lock(runtime)) {
        *block = adopt(runtime, stream, storage, identity);
    }
    return ebb_tier_unlock(runtime);
}

ebb_status ebb_tier_make_state(ebb_tier_runtime *runtime, size_t count, ebb_update_array array,
                               ebb_tier_block **block) {
    *block = NULL;
    if (count == 0 || count > LARGEST_BLOCK_BYTES / sizeof(float) || array < EBB_ARRAY_EXP_AVG ||
        array >= EBB_ARRAY_COUNT) {
        return ebb_fail(EBB_INVALID, "optimizer state is a moment or master weights, not empty");
    }
    if (ebb_tier_lock(runtime) &&
        (*block = create_block(runtime, EBB_ROLE_OPTIMIZER, count * sizeof(float)))) {
        (*block)->is_master = array == EBB_ARRAY_MASTER;
        runtime->state_placed = false;
        ebb_tier_make_movable(runtime, *block);
    }
    return ebb_tier_unlock(runtime);
}

void ebb_tier_drop_reference(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    if (--block->references > 0) {
        return;
    }
    unname(runtime, block);
    EBB_EACH_PIECE (piece, block) {
        ebb_tier_invalidate(runtime, piece);
        ebb_tier_restand(runtime, piece);
    }
    runtime->state_placed &= block->role != EBB_ROLE_OPTIMIZER;
    ebb_list_remove(&runtime->by_role[block->role], &block->link);
    ebb_list_append(&runtime->dying, &block->link);
}

/* A tensor that is usable stays with its owner, who may have a use for it yet. */
static bool part_with_memory(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->state == EBB_PIECE_ABSENT) {
        return true;
    }
    if (piece->transfers > 0) {
        return false;
    }
    if (piece->state == EBB_PIECE_ARRIVING || !piece->block->owner) {
        return ebb_tier_give_back(runtime, piece);
    }
    if (!ebb_tier_order_home(runtime, piece)) {
        return false;
    }
    if (piece->block->movable) {
        ebb_tier_count_resident(runtime, piece, false);
    }
    runtime->budget.stirred = true;
    piece->state = EBB_PIECE_ABSENT;
    return true;
}

void ebb_tier_free_block(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    ebb_list_remove(&runtime->dying, &block->link);
    EBB_EACH_PIECE (piece, block) {
        ebb_tier_destroy_event(runtime, &piece->arrival);
    }
    if (block->owner) {
        runtime->callbacks.disown(runtime->callbacks.context, block->owner);
    }
    free(block);
}

bool ebb_tier_bury(ebb_tier_runtime *runtime, bool wait) {
    bool buried = false;
    for (ebb_link *link = runtime->dying.first, *next = NULL; link; link = next) {
        next = link->next;
        ebb_tier_block *block = EBB_ITEM(link, ebb_tier_block, link);
        bool is_free = true;
        EBB_EACH_PIECE (piece, block) {
            if (wait) {
                ebb_tier_finish_transfers(runtime, piece);
            }
            is_free &= part_with_memory(runtime, piece);
        }
        if (is_free) {
            ebb_tier_free_block(runtime, block);
            buried = true;
        }
    }
    return buried;
}
