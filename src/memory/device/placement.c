/* Where the policy puts optimizer state. */
#include "memory/device/internal.h"

typedef struct shares {
    size_t offload_bytes; /* still to leave the device by hand */
    size_t ram_bytes;     /* still free for state that lives off the device */
} shares;

static ebb_placement choose(const ebb_tier_runtime *runtime, const ebb_tier_piece *piece,
                            shares *left) {
    const ebb_tier_policy *policy = &runtime->policy;
    bool is_virtual = policy->state_mode == EBB_STATE_VIRTUAL;
    bool by_hand =
        is_virtual ? !piece->block->is_master : policy->optimizer_offload_bytes != EBB_PLANNED;
    if (policy->state_mode == EBB_STATE_HOST) {
        return EBB_PLACE_OFFLOAD;
    }
    if (!by_hand) {
        return piece->block->size_bytes < policy->smallest_bytes ? EBB_PLACE_KEEP
                                                                 : EBB_PLACE_PLANNED;
    }
    bool leaves = left->offload_bytes > 0;
    left->offload_bytes = ebb_excess(left->offload_bytes, piece->size_bytes);
    return leaves ? EBB_PLACE_OFFLOAD : EBB_PLACE_KEEP;
}

/* Such state has first call on RAM: the disk has least time during the update. The same part stays
 * in every step, since taking turns would send all of it through the disk. */
static void place(ebb_tier_runtime *runtime, ebb_tier_piece *piece, shares *left) {
    ebb_placement placement = choose(runtime, piece, left);
    piece->host_side =
        placement == EBB_PLACE_OFFLOAD && runtime->policy.state_mode != EBB_STATE_PLANNED;
    if (piece->host_side) {
        piece->to_disk = piece->size_bytes > left->ram_bytes;
        left->ram_bytes -= piece->to_disk ? 0 : piece->size_bytes;
        runtime->host_side_bytes += piece->to_disk ? 0 : piece->size_bytes;
        ebb_tier_rerack_piece(runtime, piece);
    }
    if (placement != piece->placement) {
        piece->placement = placement;
        ebb_tier_restand(runtime, piece);
    }
}

void ebb_tier_place_state(ebb_tier_runtime *runtime) {
    if (runtime->state_placed) {
        return;
    }
    ebb_tier_learn_share(runtime, 0);
    shares left = {runtime->policy.optimizer_offload_bytes, ebb_tier_ram_bytes(runtime)};
    runtime->host_side_bytes = 0;
    EBB_EACH_TIER_BLOCK (block, &runtime->by_role[EBB_ROLE_OPTIMIZER]) {
        EBB_EACH_PIECE (piece, block) {
            place(runtime, piece, &left);
        }
    }
    runtime->state_placed = true;
}
