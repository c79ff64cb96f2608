/* The hooks of forward and backward. Each is one point of the step, and goes the same way: pin what
 * it uses, follow the plan, start the fetches, look ahead if the plan was no help, and wait. */
#include <stdlib.h>

#include "memory/ram/internal.h"

typedef enum event_kind {
    EVENT_HOLD = 1,
    EVENT_SAVE,
    EVENT_RESTORE,
    EVENT_GRADIENT
} event_kind;

static ebb_status hold_ranges(ebb_runtime *runtime, uint64_t key, const ebb_range *ranges,
                              size_t count, bool write, ebb_hold **hold) {
    ebb_session *session = &runtime->session;
    EBB_TRY(ebb_hold_create(count, hold));
    uint64_t point = ebb_reach_point(runtime, ebb_hash(EVENT_HOLD, key), true);
    const ebb_block *parameter = NULL;
    for (size_t i = 0; i < count; i++) {
        ebb_span span = ebb_span_of(runtime, ranges[i]);
        ebb_hold_add(runtime, *hold, span, write);
        if (span.block && span.block->role == EBB_ROLE_PARAMETER) {
            parameter = parameter ? parameter : span.block;
            session->forward_parameter_bytes +=
                session->activity == EBB_FORWARD ? ranges[i].size_bytes : 0;
        }
    }
    ebb_guide_follow(runtime, point);
    if (ebb_hold_request(runtime, *hold) && parameter && ebb_is_inside(runtime)) {
        ebb_look_past_parameter(runtime, parameter);
    }
    return ebb_hold_await(runtime, hold);
}

ebb_status ebb_runtime_hold(ebb_runtime *runtime, uint64_t key, const ebb_range *ranges,
                            size_t count, bool write, ebb_hold **hold) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, hold_ranges(runtime, key, ranges, count, write, hold));
}

static void become_activation(ebb_runtime *runtime, ebb_block *block, uint64_t point,
                              bool offload) {
    block->role = EBB_ROLE_ACTIVATION;
    ebb_name_block(runtime, block, point ? point : ebb_hash(0, ++runtime->session.unique_names));
    EBB_EACH_CHUNK (chunk, block) {
        chunk->placement = offload ? EBB_PLACE_OFFLOAD : EBB_PLACE_PLANNED;
    }
    runtime->session.offloads |= offload;
}

static ebb_status save(ebb_runtime *runtime, ebb_range range, bool offload, size_t layer,
                       ebb_saved **saved) {
    ebb_span span = ebb_span_of(runtime, range);
    if (!ebb_is_open(runtime) || !span.block ||
        (span.block->role == EBB_ROLE_UNKNOWN &&
         !ebb_span_is_resident(ebb_whole_span(span.block)))) {
        return EBB_OK;
    }
    ebb_hold *hold = NULL;
    EBB_TRY(ebb_hold_create(1, &hold));
    uint64_t point = ebb_reach_point(runtime, ebb_hash(EVENT_SAVE, runtime->session.anchor), false);
    if (span.block->role == EBB_ROLE_UNKNOWN) {
        become_activation(runtime, span.block, point, offload);
    } else if (ebb_block_is_live(span.block) && point) {
        /* An operator saves its inputs just before it reads them: so this is a use, and the only
         * notice of a weight that is used outside its own module. */
        ebb_hold_add(runtime, hold, span, false);
    }
    ebb_guide_follow(runtime, point);
    (void)ebb_hold_request(runtime, hold);
    EBB_TRY(ebb_hold_await(runtime, &hold));
    if (hold) {
        ebb_hold_release(runtime, runtime->session.brief_hold);
        runtime->session.brief_hold = hold;
    }

    *saved = malloc(sizeof **saved);
    if (!*saved) {
        return ebb_out_of_memory("a saved tensor");
    }
    **saved = (ebb_saved){.span = span, .layer = layer};
    span.block->references++;
    ebb_list_append(&runtime->saved, &(*saved)->link);
    return EBB_OK;
}

ebb_status ebb_runtime_save(ebb_runtime *runtime, ebb_range range, bool offload, size_t layer,
                            ebb_saved **saved) {
    *saved = NULL;
    ebb_lock(runtime);
    return ebb_unlock(runtime, save(runtime, range, offload, layer, saved));
}

static bool is_lost(ebb_span span) {
    for (const ebb_chunk *chunk = span.first; span.block->stranded && chunk < span.end; chunk++) {
        if (chunk->state == EBB_ABSENT &&
            (chunk->mapping == EBB_UNMAPPED || ebb_chunk_is_damaged(chunk))) {
            return true;
        }
    }
    return false;
}

static ebb_status restore(ebb_runtime *runtime, ebb_saved *saved, ebb_hold **hold) {
    if (is_lost(saved->span)) {
        return ebb_fail(EBB_IO, "a tensor saved for backward is in swap space that this process no "
                                "longer has: it was forked, or its session failed to close");
    }
    EBB_TRY(ebb_hold_create(1, hold));
    uint64_t key = ebb_hash(EVENT_RESTORE, saved->span.block->name);
    uint64_t point = ebb_reach_point(runtime, key, true);
    ebb_hold_add(runtime, *hold, saved->span, false);
    ebb_guide_follow(runtime, point);
    if (ebb_hold_request(runtime, *hold)) {
        ebb_look_past_saved(runtime, saved);
    }
    if (point && runtime->session.policy.prefetch_layers != EBB_PLANNED) {
        ebb_look_layers_ahead(runtime, saved);
    }
    return ebb_hold_await(runtime, hold);
}

ebb_status ebb_runtime_restore(ebb_runtime *runtime, ebb_saved *saved, ebb_hold **hold) {
    *hold = NULL;
    ebb_lock(runtime);
    return ebb_unlock(runtime, restore(runtime, saved, hold));
}

void ebb_runtime_forget(ebb_runtime *runtime, ebb_saved *saved) {
    ebb_lock(runtime);
    ebb_list_remove(&runtime->saved, &saved->link);
    ebb_drop_reference(runtime, saved->span.block);
    (void)ebb_unlock(runtime, EBB_OK);
    free(saved);
}

ebb_status ebb_runtime_gradient_ready(ebb_runtime *runtime, const void *storage, uint64_t key,
                                      ebb_dtype dtype, size_t count) {
    ebb_lock(runtime);
    ebb_block *block = ebb_declare(runtime, storage, (ebb_identity){EBB_ROLE_GRADIENT, key});
    if (block && block->role == EBB_ROLE_GRADIENT && block->address == storage &&
        block->element_count == 0) {
        block->dtype = dtype;
        block->element_count = count;
    }
    uint64_t point = ebb_reach_point(runtime, ebb_hash(EVENT_GRADIENT, key), true);
    if (!point) {
        return ebb_unlock(runtime, EBB_OK);
    }
    ebb_guide_follow(runtime, point);
    ebb_keep_moving(runtime);
    return ebb_unlock(runtime, ebb_raise_deferred(runtime));
}
