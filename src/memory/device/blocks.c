/* Blocks, from adoption to destruction. */
#include <stdlib.h>

#include "memory/device/internal.h"

#define LARGEST_BLOCK_BYTES (SIZE_MAX / 16)

void ebb_device_count_block(ebb_sched *sched, ebb_block *block) {
    ebb_device *device = ebb_device_of(sched);
    EBB_EACH_DEVICE_PIECE (piece, block) {
        if (piece->residence == EBB_USABLE) {
            ebb_device_count_resident(device, piece, true);
            device->budget.unmovable_bytes =
                ebb_excess(device->budget.unmovable_bytes, piece->base.size_bytes);
        }
    }
}

/* All zeros, with no memory. The pieces and their segments lie behind it in one allocation. */
static ebb_block *create_block(ebb_device *device, size_t size_bytes, size_t piece_bytes) {
    size_t segment_bytes = device->segment_bytes;
    size_t piece_count = ebb_divide_up(size_bytes, piece_bytes);
    ebb_block *block =
        calloc(1, sizeof *block + piece_count * sizeof(ebb_device_piece) +
                      ebb_divide_up(size_bytes, segment_bytes) * sizeof(ebb_segment));
    if (!block) {
        (void)ebb_device_ok(device, ebb_out_of_memory("a block"));
        return NULL;
    }
    ebb_block_init(block, size_bytes, piece_bytes, (ebb_piece *)(block + 1),
                   sizeof(ebb_device_piece));
    ebb_segment *segment = (ebb_segment *)(ebb_device_pieces(block) + piece_count);
    EBB_EACH_DEVICE_PIECE (piece, block) {
        piece->segments = segment;
        piece->segment_count = ebb_divide_up(piece->base.size_bytes, segment_bytes);
        for (size_t at = 0; at < piece->base.size_bytes; at += segment_bytes) {
            size_t part_bytes = ebb_min(segment_bytes, piece->base.size_bytes - at);
            *segment++ = (ebb_segment){
                .piece = piece, .offset_bytes = at, .size_bytes = part_bytes, .blank = true};
        }
    }
    return block;
}

static void adopt(ebb_device *device, ebb_device_stream stream, ebb_device_storage storage,
                  ebb_identity identity, ebb_block *block) {
    ebb_sched *sched = &device->sched;
    ebb_device_piece *piece = ebb_device_pieces(block);
    piece->owner = storage.owner;
    bool stays =
        storage.fixed || storage.size_bytes < sched->policy.smallest_bytes || !sched->is_open;
    piece->base.placement = stays ? EBB_PLACE_KEEP : EBB_PLACE_PLANNED;
    if (storage.address) {
        piece->residence = EBB_USABLE;
        piece->address = storage.address;
        piece->home = piece->user = stream;
        piece->user_turn = device->user_turn;
        ebb_device_invalidate(device, piece);
    }
    ebb_sched_declare(sched, block, identity);
}

static ebb_status check_storage(ebb_device_storage storage, ebb_role role) {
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

ebb_status ebb_device_adopt(ebb_device *device, ebb_device_stream stream,
                            ebb_device_storage storage, ebb_identity identity, ebb_block **block) {
    *block = NULL;
    EBB_TRY(check_storage(storage, identity.role));
    if (ebb_device_lock(device) &&
        (*block = create_block(device, storage.size_bytes, storage.size_bytes))) {
        adopt(device, stream, storage, identity, *block);
    }
    return ebb_device_unlock(device);
}

ebb_status ebb_device_make_state(ebb_device *device, size_t size_bytes, bool is_mappable,
                                 ebb_block **block) {
    *block = NULL;
    if (size_bytes == 0 || size_bytes > LARGEST_BLOCK_BYTES) {
        return ebb_fail(EBB_INVALID, "optimizer state cannot have %zu bytes", size_bytes);
    }
    if (ebb_device_lock(device) &&
        (*block = create_block(device, size_bytes, device->segment_bytes))) {
        (*block)->is_mappable = is_mappable;
        ebb_sched_declare(&device->sched, *block,
                          (ebb_identity){EBB_ROLE_OPTIMIZER, ++device->sched.unique_names});
    }
    return ebb_device_unlock(device);
}

bool ebb_device_retire(ebb_sched *sched, ebb_block *block) {
    EBB_EACH_DEVICE_PIECE (piece, block) {
        ebb_device_invalidate(ebb_device_of(sched), piece);
    }
    return false;
}

/* A tensor that is usable stays with its owner, who may have a use for it yet. */
static bool part_with_memory(ebb_device *device, ebb_device_piece *piece) {
    if (piece->residence == EBB_AWAY) {
        return true;
    }
    if (piece->transfers > 0) {
        return false;
    }
    if (piece->residence == EBB_ARRIVING || !piece->owner) {
        return ebb_device_give_back(device, piece);
    }
    if (!ebb_device_order_home(device, piece)) {
        return false;
    }
    if (piece->base.block->movable) {
        ebb_device_count_resident(device, piece, false);
    }
    device->budget.stirred = true;
    piece->residence = EBB_AWAY;
    return true;
}

void ebb_device_free_block(ebb_device *device, ebb_block *block) {
    void *owner = ebb_device_pieces(block)->owner;
    EBB_EACH_DEVICE_PIECE (piece, block) {
        ebb_device_destroy_event(device, &piece->arrival);
    }
    if (owner) {
        device->callbacks.disown(device->callbacks.context, owner);
    }
    free(block);
}

bool ebb_device_destroy_block(ebb_sched *sched, ebb_block *block, bool wait) {
    ebb_device *device = ebb_device_of(sched);
    bool is_free = true;
    EBB_EACH_DEVICE_PIECE (piece, block) {
        if (wait) {
            ebb_device_finish_transfers(device, piece);
        }
        is_free &= part_with_memory(device, piece);
    }
    if (is_free) {
        ebb_device_free_block(device, block);
    }
    return is_free;
}
