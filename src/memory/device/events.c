/* The hooks of forward and backward. Each is one point of the step, and goes the same way: pin what
 * it uses, follow the plan, start the fetches, look ahead if the plan was no help, and wait. */
#include <stdlib.h>

#include "memory/device/internal.h"

typedef enum event_kind {
    EVENT_ACQUIRE = 1,
    EVENT_SAVE,
    EVENT_RESTORE
} event_kind;

static ebb_status leave_with(ebb_tier_runtime *runtime, ebb_tier_hold *made, ebb_tier_hold **hold) {
    ebb_tier_conclude(runtime);
    if (made && (made->count == 0 || ebb_tier_has_failed(runtime))) {
        ebb_tier_end_hold(runtime, made);
        made = NULL;
    }
    *hold = made;
    return ebb_tier_unlock(runtime);
}

static ebb_status check_adopted(const ebb_tier_block *block) {
    if (!block || !block->owner) {
        return ebb_fail(EBB_INVALID, "that is no adopted block");
    }
    return EBB_OK;
}

static void acquire(ebb_tier_runtime *runtime, uint64_t key, ebb_tier_block *const *blocks,
                    size_t count, bool write, ebb_tier_hold *hold) {
    uint64_t point = ebb_tier_reach_point(runtime, ebb_hash(EVENT_ACQUIRE, key), true);
    const ebb_tier_block *parameter = NULL;
    for (size_t i = 0; i < count; i++) {
        ebb_tier_add_to_hold(runtime, hold, blocks[i]->pieces, write);
        parameter = blocks[i]->role == EBB_ROLE_PARAMETER ? blocks[i] : parameter;
    }
    ebb_tier_follow(runtime, point);
    if (ebb_tier_request(runtime, hold) && parameter) {
        ebb_tier_look_past_parameter(runtime, parameter);
    }
    ebb_tier_await(runtime, hold);
}

ebb_status ebb_tier_acquire(ebb_tier_runtime *runtime, ebb_device_stream stream, uint64_t key,
                            ebb_tier_block *const *blocks, size_t count, bool write,
                            ebb_tier_hold **hold) {
    *hold = NULL;
    for (size_t i = 0; i < count; i++) {
        EBB_TRY(check_adopted(blocks[i]));
    }
    ebb_tier_hold *made = NULL;
    if (ebb_tier_enter(runtime, stream) && (made = ebb_tier_create_hold(runtime, count))) {
        acquire(runtime, key, blocks, count, write, made);
    }
    return leave_with(runtime, made, hold);
}

static void become_saved(ebb_tier_runtime *runtime, ebb_tier_block *block, uint64_t point,
                         bool offload) {
    ebb_tier_piece *piece = block->pieces;
    ebb_tier_name_block(runtime, block, point);
    if (offload && piece->placement == EBB_PLACE_PLANNED) {
        piece->placement = EBB_PLACE_OFFLOAD;
    }
    const ebb_traced_piece *before =
        ebb_recorder_find(&runtime->previous, ebb_tier_subject(piece).name);
    if (before) {
        runtime->budget.saved_bytes += piece->size_bytes;
        runtime->budget.saved_before_bytes += before->size_bytes;
    }
}

static void save(ebb_tier_runtime *runtime, ebb_tier_block *block, bool offload,
                 ebb_tier_hold *hold) {
    uint64_t point = ebb_tier_reach_point(runtime, ebb_hash(EVENT_SAVE, runtime->anchor), false);
    if (block && !block->name) {
        become_saved(runtime, block, point, offload);
    }
    /* An operator saves its inputs just before it reads them: so this is a use, and the only notice
     * of a weight that is used outside its own module. */
    if (block && (block->movable || block->pieces->user != runtime->stream)) {
        ebb_tier_add_to_hold(runtime, hold, block->pieces, false);
    }
    ebb_tier_follow(runtime, point);
    (void)ebb_tier_request(runtime, hold);
    ebb_tier_await(runtime, hold);
    ebb_tier_keep_briefly(runtime, hold);
}

static ebb_tier_saved *remember(ebb_tier_runtime *runtime, ebb_tier_block *block, size_t layer) {
    ebb_tier_saved *saved = calloc(1, sizeof *saved);
    if (!saved) {
        (void)ebb_tier_ok(runtime, ebb_out_of_memory("a saved tensor"));
        return NULL;
    }
    saved->block = block;
    saved->layer = layer;
    block->references++;
    ebb_list_append(&runtime->saved, &saved->link);
    return saved;
}

ebb_status ebb_tier_save(ebb_tier_runtime *runtime, ebb_device_stream stream, ebb_tier_block *block,
                         bool offload, size_t layer, ebb_tier_saved **saved) {
    *saved = NULL;
    if (block) {
        EBB_TRY(check_adopted(block));
    }
    ebb_tier_hold *hold = NULL;
    if (ebb_tier_enter(runtime, stream) && (hold = ebb_tier_create_hold(runtime, 1))) {
        save(runtime, block, offload, hold);
    }
    ebb_tier_conclude(runtime);
    if (block && !ebb_tier_has_failed(runtime)) {
        *saved = remember(runtime, block, layer);
    }
    return ebb_tier_unlock(runtime);
}

static void restore(ebb_tier_runtime *runtime, const ebb_tier_saved *saved, ebb_tier_hold *hold) {
    uint64_t point =
        ebb_tier_reach_point(runtime, ebb_hash(EVENT_RESTORE, saved->block->name), true);
    ebb_tier_add_to_hold(runtime, hold, saved->block->pieces, false);
    ebb_tier_follow(runtime, point);
    if (ebb_tier_request(runtime, hold)) {
        ebb_tier_look_past_saved(runtime, saved);
    }
    if (point && runtime->policy.prefetch_layers != EBB_PLANNED) {
        ebb_tier_look_layers_ahead(runtime, saved);
    }
    ebb_tier_await(runtime, hold);
}

ebb_status ebb_tier_restore(ebb_tier_runtime *runtime, ebb_device_stream stream,
                            ebb_tier_saved *saved, ebb_tier_hold **hold) {
    ebb_tier_hold *made = NULL;
    if (ebb_tier_enter(runtime, stream) && (made = ebb_tier_create_hold(runtime, 1))) {
        restore(runtime, saved, made);
    }
    return leave_with(runtime, made, hold);
}

ebb_status ebb_tier_make_room(ebb_tier_runtime *runtime, ebb_device_stream stream,
                              size_t size_bytes) {
    if (ebb_tier_enter(runtime, stream)) {
        /* The headroom is there for just such allocations. */
        size_t wanted_bytes = ebb_min(size_bytes, runtime->budget.total_bytes);
        ebb_tier_learn_share(runtime, 0);
        ebb_tier_clear(runtime, ebb_excess(wanted_bytes, runtime->budget.headroom_bytes));
        ebb_tier_reserve(runtime, wanted_bytes);
        ebb_tier_tend_pool(runtime);
    }
    return ebb_tier_leave(runtime);
}

bool ebb_tier_sum(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    ebb_tier_use(runtime, piece);
    return !ebb_tier_has_failed(runtime) &&
           ebb_tier_ok(runtime, callbacks->sum_squares(callbacks->context, piece->block->owner,
                                                       runtime->stream));
}

/* No point of the step: whether the norm needs a gradient depends on where the plan has put it. */
static void fetch_and_sum(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    ebb_tier_hold *hold = NULL;
    if (piece->state != EBB_PIECE_RESIDENT && (hold = ebb_tier_create_hold(runtime, 1))) {
        ebb_tier_add_to_hold(runtime, hold, piece, false);
        (void)ebb_tier_request(runtime, hold);
        ebb_tier_await(runtime, hold);
    }
    if (!ebb_tier_has_failed(runtime)) {
        (void)ebb_tier_sum(runtime, piece);
    }
    ebb_tier_end_hold(runtime, hold);
}

ebb_status ebb_tier_sum_squares(ebb_tier_runtime *runtime, ebb_device_stream stream,
                                ebb_tier_block *gradient) {
    EBB_TRY(check_adopted(gradient));
    if (ebb_tier_enter(runtime, stream)) {
        runtime->norm_asked = true;
        if (!gradient->pieces->summed) {
            fetch_and_sum(runtime, gradient->pieces);
        }
    }
    return ebb_tier_leave(runtime);
}
