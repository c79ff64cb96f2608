#include "memory/ram/internal.h"

ebb_span ebb_span_of(const ebb_runtime *runtime, ebb_range range) {
    size_t skew_bytes = (uintptr_t)range.storage % EBB_SKEW_BYTES;
    ebb_block *block = ebb_store_find(&runtime->store, (const char *)range.storage - skew_bytes);
    size_t start = skew_bytes + range.offset_bytes;
    if (!block || range.size_bytes == 0 || start >= block->size_bytes) {
        return (ebb_span){0};
    }
    size_t end = start + ebb_min(range.size_bytes, block->size_bytes - start);
    return (ebb_span){.block = block,
                      .first = block->chunks + start / block->chunk_bytes,
                      .end = block->chunks + ebb_divide_up(end, block->chunk_bytes)};
}

static void record_each_chunk(ebb_runtime *runtime, ebb_block *block, ebb_access access) {
    EBB_EACH_CHUNK (chunk, block) {
        ebb_recorder_open_use(&runtime->session.recorder, chunk, access);
    }
}

/* To the trace, a block that loses its name is gone. */
static void drop_name(ebb_runtime *runtime, ebb_block *block) {
    ebb_session *session = &runtime->session;
    if (block->name && block->movable && session->training) {
        record_each_chunk(runtime, block, EBB_ACCESS_DISCARD);
    }
    ebb_map_remove(&session->block_by_name, block->name);
    session->state_placed &= block->role != EBB_ROLE_OPTIMIZER;
    block->name = 0;
}

void ebb_name_block(ebb_runtime *runtime, ebb_block *block, uint64_t name) {
    ebb_session *session = &runtime->session;
    ebb_block *elder = (ebb_block *)ebb_map_get(&session->block_by_name, name);
    if (elder) {
        drop_name(runtime, elder);
        elder->name = ebb_hash(name, ++session->unique_names);
    }
    block->name = name;
    /* If this fails the plan cannot find the block, which only costs time. */
    (void)ebb_map_put(&session->block_by_name, name, (uintptr_t)block);
}

static void tighten(ebb_runtime *runtime, ebb_block *block) {
    runtime->session.budget.loose_bytes -= block->loose ? block->size_bytes : 0;
    block->loose = false;
}

static void make_movable(ebb_runtime *runtime, ebb_block *block) {
    tighten(runtime, block);
    ebb_store_make_movable(&runtime->store, block);
    ebb_list_append(&runtime->session.by_role[block->role], &block->role_link);
    if (block->role == EBB_ROLE_ACTIVATION || block->role == EBB_ROLE_GRADIENT) {
        record_each_chunk(runtime, block, EBB_ACCESS_CREATE);
    }
    EBB_EACH_CHUNK (chunk, block) {
        ebb_reshelve(runtime, chunk);
    }
}

ebb_block *ebb_declare(ebb_runtime *runtime, const void *storage, ebb_identity identity) {
    ebb_block *block = ebb_span_of(runtime, (ebb_range){storage, 0, 1}).block;
    if (!ebb_is_open(runtime) || !block || !block->owned || block->stranded) {
        return NULL;
    }
    if (!block->movable) {
        drop_name(runtime, block);
        block->role = identity.role;
        EBB_EACH_CHUNK (chunk, block) {
            chunk->placement = EBB_PLACE_PLANNED;
            runtime->session.strays_left |= chunk->copy == EBB_COPY_UNCHECKED;
        }
        ebb_name_block(runtime, block, ebb_hash(identity.key, identity.role));
        runtime->session.state_placed &= identity.role != EBB_ROLE_OPTIMIZER;
        make_movable(runtime, block);
    }
    return block;
}

bool ebb_runtime_declare(ebb_runtime *runtime, const void *storage, ebb_identity identity) {
    ebb_lock(runtime);
    bool ours = ebb_declare(runtime, storage, identity) != NULL;
    (void)ebb_unlock(runtime, EBB_OK);
    return ours;
}

void ebb_place_optimizer_state(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    size_t left_bytes = session->policy.optimizer_offload_bytes;
    bool by_hand = left_bytes != EBB_PLANNED;
    if (session->state_placed) {
        return;
    }
    for (ebb_link *link = session->by_role[EBB_ROLE_OPTIMIZER].first; link; link = link->next) {
        ebb_block *block = EBB_ITEM(link, ebb_block, role_link);
        EBB_EACH_CHUNK (chunk, block) {
            ebb_placement placement = EBB_PLACE_PLANNED;
            if (by_hand) {
                placement = left_bytes > 0 ? EBB_PLACE_OFFLOAD : EBB_PLACE_KEEP;
                left_bytes = ebb_excess(left_bytes, chunk->size_bytes);
            }
            if (placement != chunk->placement) {
                chunk->placement = placement;
                ebb_reshelve(runtime, chunk);
            }
        }
    }
    session->offloads |= by_hand;
    session->state_placed = true;
}

static bool is_in_transfer(const ebb_runtime *runtime, ebb_block *block) {
    EBB_EACH_CHUNK (chunk, block) {
        if (chunk->ticket && !ebb_queue_done(runtime->store.queue, chunk->ticket)) {
            return true;
        }
    }
    return false;
}

static void destroy(ebb_runtime *runtime, ebb_block *block) {
    EBB_EACH_CHUNK (chunk, block) {
        ebb_store_abort_transfer(&runtime->store, chunk);
    }
    ebb_store_destroy(&runtime->store, block);
}

bool ebb_bury(ebb_runtime *runtime, bool wait) {
    ebb_list *dying = &runtime->session.dying;
    bool buried = false;
    for (ebb_link *link = dying->first, *next = NULL; link; link = next) {
        next = link->next;
        ebb_block *block = EBB_ITEM(link, ebb_block, role_link);
        if (wait || !is_in_transfer(runtime, block)) {
            ebb_list_remove(dying, link);
            destroy(runtime, block);
            buried = true;
        }
    }
    return buried;
}

/* Freeing never waits for the disk: a block with a transfer under way is buried later. */
static void retire(ebb_runtime *runtime, ebb_block *block) {
    tighten(runtime, block);
    drop_name(runtime, block);
    if (block->movable) {
        ebb_list_remove(&runtime->session.by_role[block->role], &block->role_link);
        EBB_EACH_CHUNK (chunk, block) {
            ebb_reshelve(runtime, chunk);
        }
    }
    if (is_in_transfer(runtime, block)) {
        ebb_list_append(&runtime->session.dying, &block->role_link);
    } else {
        destroy(runtime, block);
    }
}

void ebb_drop_reference(ebb_runtime *runtime, ebb_block *block) {
    if (--block->references == 0 && !block->owned) {
        retire(runtime, block);
    }
}

bool ebb_runtime_free(ebb_runtime *runtime, void *address) {
    ebb_lock(runtime);
    ebb_block *block = ebb_span_of(runtime, (ebb_range){address, 0, 1}).block;
    if (block) {
        block->owned = false;
        if (block->references == 0) {
            retire(runtime, block);
        } else if (block->role == EBB_ROLE_ACTIVATION) {
            make_movable(runtime, block);
        }
    }
    (void)ebb_unlock(runtime, EBB_OK);
    return block != NULL;
}
