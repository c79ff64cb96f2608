/* Blocks: their roles and names, where the policy puts them, and their end. */
#include "sched/internal.h"

void ebb_block_init(ebb_block *block, size_t size_bytes, size_t piece_bytes, ebb_piece *pieces,
                    size_t piece_stride) {
    *block = (ebb_block){.role = EBB_ROLE_UNKNOWN,
                         .references = 1,
                         .size_bytes = size_bytes,
                         .piece_bytes = piece_bytes,
                         .piece_count = ebb_divide_up(size_bytes, piece_bytes),
                         .pieces = pieces,
                         .piece_stride = piece_stride};
    for (size_t i = 0; i < block->piece_count; i++) {
        *ebb_piece_at(block, i, i + 1) = (ebb_piece){
            .block = block, .size_bytes = ebb_min(piece_bytes, size_bytes - i * piece_bytes)};
    }
}

const char *ebb_role_words(ebb_role role) {
    static const char *const WORDS[] = {"a saved activation", "a parameter", "a gradient",
                                        "optimizer state", "a tensor"};
    return WORDS[role];
}

ebb_span ebb_span_in_block(ebb_range range) {
    ebb_block *block = (ebb_block *)range.storage;
    size_t start = range.offset_bytes;
    if (!block || range.size_bytes == 0 || start >= block->size_bytes) {
        return (ebb_span){0};
    }
    size_t end = start + ebb_min(range.size_bytes, block->size_bytes - start);
    return (ebb_span){block, start / block->piece_bytes, ebb_divide_up(end, block->piece_bytes)};
}

ebb_span ebb_sched_span(const ebb_sched *sched, ebb_range range) {
    return ebb_span_in_block(ebb_find(sched, range));
}

bool ebb_sched_is_resident(const ebb_sched *sched, ebb_span span) {
    EBB_EACH_PIECE (piece, span) {
        if (sched->memory->state(piece) < EBB_PIECE_CHANGED) {
            return false;
        }
    }
    return true;
}

static void trace_each_piece(ebb_sched *sched, ebb_block *block, ebb_access access) {
    EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
        if (sched->is_open && sched->training && !sched->rest.is_on && !piece->stays_below) {
            ebb_tracer_begin_use(&sched->tracer, piece, access);
        }
    }
}

static void requeue_each_piece(ebb_sched *sched, ebb_block *block) {
    EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
        ebb_sched_requeue(sched, piece);
    }
}

/* To the trace, a block that loses its name is gone. */
static void drop_name(ebb_sched *sched, ebb_block *block) {
    if (block->name && block->movable) {
        trace_each_piece(sched, block, EBB_ACCESS_DISCARD);
    }
    ebb_map_remove(&sched->block_by_name, block->name);
    block->name = 0;
}

void ebb_name_block(ebb_sched *sched, ebb_block *block, uint64_t name) {
    name = name ? name : ebb_hash(++sched->unique_names, EBB_ROLE_UNKNOWN);
    ebb_block *elder = (ebb_block *)ebb_map_get(&sched->block_by_name, name);
    if (elder) {
        drop_name(sched, elder);
        elder->name = ebb_hash(name, ++sched->unique_names);
    }
    block->name = name;
    /* If this fails the plan cannot find the block, which only costs time. */
    (void)ebb_map_put(&sched->block_by_name, name, (uintptr_t)block);
}

static void make_movable(ebb_sched *sched, ebb_block *block) {
    block->movable = true;
    if (!block->name) {
        ebb_name_block(sched, block, 0);
    }
    sched->roles[block->role].total_bytes += block->size_bytes;
    sched->memory->count(sched, block);
    if (block->role == EBB_ROLE_ACTIVATION || block->role == EBB_ROLE_GRADIENT) {
        trace_each_piece(sched, block, EBB_ACCESS_CREATE);
    }
    requeue_each_piece(sched, block);
}

static void drop_role(ebb_sched *sched, ebb_block *block) {
    if (block->role != EBB_ROLE_UNKNOWN) {
        drop_name(sched, block);
        ebb_list_remove(&sched->by_role[block->role], &block->link);
        sched->state_placed &= block->role != EBB_ROLE_OPTIMIZER;
    }
}

void ebb_sched_declare(ebb_sched *sched, ebb_block *block, ebb_identity identity) {
    drop_role(sched, block);
    block->role = identity.role;
    ebb_list_append(&sched->by_role[block->role], &block->link);
    sched->state_placed &= block->role != EBB_ROLE_OPTIMIZER;
    if (ebb_is_live(block)) {
        block->key = identity.key;
        ebb_name_block(sched, block, ebb_hash(identity.key, identity.role));
        make_movable(sched, block);
    }
}

/* Never waits for a transfer: a block that has one under way is buried later. */
void ebb_sched_drop_reference(ebb_sched *sched, ebb_block *block) {
    if (--block->references > 0) {
        return;
    }
    drop_role(sched, block);
    requeue_each_piece(sched, block);
    if (!sched->memory->retire(sched, block)) {
        ebb_list_append(&sched->dying, &block->link);
    }
}

static void let_go(ebb_sched *sched, ebb_block *block) {
    if (block->role == EBB_ROLE_ACTIVATION && !block->movable) {
        make_movable(sched, block);
    }
}

void ebb_sched_disown(ebb_sched *sched, ebb_block *block) {
    if (block->references > 1) {
        let_go(sched, block);
    }
    ebb_sched_drop_reference(sched, block);
}

void ebb_hear_about_block(ebb_sched *sched, ebb_block *block, unsigned kinds) {
    if (kinds & EBB_CHANGED) {
        EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
            EBB_TELL_MEMORY(note_write, sched, piece);
            ebb_sched_requeue(sched, piece);
        }
    }
    if (kinds & EBB_DROP_BLOCK) {
        ebb_sched_disown(sched, block);
    } else if (kinds & EBB_LET_GO) {
        let_go(sched, block);
    }
}

bool ebb_sched_bury(ebb_sched *sched, bool wait) {
    ebb_list waiting = sched->dying;
    sched->dying = (ebb_list){0};
    bool buried = false;
    EBB_EACH (ebb_block, block, waiting, link) {
        if (sched->memory->destroy(sched, block, wait)) {
            buried = true;
        } else {
            ebb_list_append(&sched->dying, &block->link);
        }
    }
    return buried;
}

/* `offload_bytes` are still to leave by hand. */
static ebb_placement choose_placement(const ebb_policy *policy, const ebb_piece *piece,
                                      size_t *offload_bytes) {
    bool by_hand = policy->state_mode == EBB_STATE_VIRTUAL
                       ? piece->block->is_mappable
                       : policy->optimizer_offload_bytes != EBB_PLANNED;
    if (policy->state_mode == EBB_STATE_HOST) {
        return EBB_PLACE_OFFLOAD;
    }
    if (!by_hand) {
        return piece->block->size_bytes < policy->smallest_bytes ? EBB_PLACE_KEEP
                                                                 : EBB_PLACE_PLANNED;
    }
    bool leaves = *offload_bytes > 0;
    *offload_bytes = ebb_excess(*offload_bytes, piece->size_bytes);
    return leaves ? EBB_PLACE_OFFLOAD : EBB_PLACE_KEEP;
}

/* State that stays below has first call on RAM: the disk has least time during the update. The same
 * part stays there in every step, since taking turns would send all of it through the disk. */
static void place_below(ebb_sched *sched, ebb_piece *piece, size_t ram_bytes) {
    bool fits = sched->below_bytes + piece->size_bytes <= ram_bytes;
    sched->below_bytes += fits ? piece->size_bytes : 0;
    sched->memory->aim(sched, piece, fits ? EBB_IN_RAM : EBB_ON_DISK);
}

void ebb_sched_place_state(ebb_sched *sched) {
    if (sched->state_placed) {
        return;
    }
    bool is_planned = sched->policy.state_mode == EBB_STATE_PLANNED;
    size_t ram_bytes = is_planned ? 0 : sched->memory->describe(sched).tiers[1].capacity_bytes;
    size_t offload_bytes = sched->policy.optimizer_offload_bytes;
    sched->below_bytes = 0;
    EBB_EACH_BLOCK (block, &sched->by_role[EBB_ROLE_OPTIMIZER]) {
        EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
            ebb_placement placement = choose_placement(&sched->policy, piece, &offload_bytes);
            sched->offloads |= placement == EBB_PLACE_OFFLOAD;
            piece->stays_below = placement == EBB_PLACE_OFFLOAD && !is_planned;
            if (piece->stays_below) {
                place_below(sched, piece, ram_bytes);
            }
            if (placement != piece->placement) {
                piece->placement = placement;
                ebb_sched_requeue(sched, piece);
            }
        }
    }
    sched->state_placed = true;
}
