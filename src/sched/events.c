/* The hooks of forward and backward. Each is one point of the step. */
#include <stdlib.h>

#include "sched/internal.h"

/* Leaves, and gives the caller the hold only if it holds something and all went well. */
static ebb_status leave_with(ebb_sched *sched, ebb_status status, ebb_hold **hold) {
    status = ebb_end_call(sched, status);
    if (*hold && (status != EBB_OK || (*hold)->count == 0)) {
        ebb_sched_end_hold(sched, *hold);
        *hold = NULL;
    }
    return ebb_sched_unlock(sched, status);
}

static ebb_status hold_ranges(ebb_sched *sched, uint64_t key, const ebb_range *ranges, size_t count,
                              bool write, ebb_hold **hold) {
    EBB_TRY(ebb_hold_create(sched, count, hold));
    uint64_t point = ebb_reach_point(sched, EBB_POINT_HOLD, key);
    const ebb_block *parameter = NULL;
    if (point && (sched->activity == EBB_FORWARD || sched->activity == EBB_EVALUATING)) {
        sched->place = key;
    }
    for (size_t i = 0; i < count; i++) {
        ebb_span span = ebb_sched_span(sched, ranges[i]);
        ebb_hold_add(sched, *hold, span, write);
        if (span.block && span.block->role == EBB_ROLE_PARAMETER) {
            parameter = span.block;
            size_t size_bytes = ebb_min(ranges[i].size_bytes, parameter->size_bytes);
            sched->forward_parameter_bytes += sched->activity == EBB_FORWARD ? size_bytes : 0;
        }
    }
    if (ebb_hold_request(sched, *hold, point) && parameter) {
        ebb_look_past_parameter(sched, parameter);
    }
    return ebb_hold_await(sched, *hold);
}

ebb_status ebb_sched_hold(ebb_sched *sched, void *stream, uint64_t key, const ebb_range *ranges,
                          size_t count, bool write, ebb_hold **hold) {
    *hold = NULL;
    bool entered = ebb_sched_enter(sched, stream);
    return leave_with(sched, entered ? hold_ranges(sched, key, ranges, count, write, hold) : EBB_OK,
                      hold);
}

static bool may_be_saved(const ebb_sched *sched, ebb_block *block) {
    return block && (block->role != EBB_ROLE_UNKNOWN ||
                     (sched->is_open && ebb_sched_is_resident(sched, ebb_whole_span(block))));
}

static void become_saved(ebb_sched *sched, ebb_block *block, uint64_t point, bool offload) {
    if (block->role == EBB_ROLE_UNKNOWN) {
        ebb_sched_declare(sched, block, (ebb_identity){.role = EBB_ROLE_ACTIVATION});
    }
    ebb_name_block(sched, block, point);
    block->key = block->key ? block->key : sched->place;
    sched->offloads |= offload;
    EBB_EACH_PIECE (piece, ebb_whole_span(block)) {
        if (offload && piece->placement == EBB_PLACE_PLANNED) {
            piece->placement = EBB_PLACE_OFFLOAD;
        }
        const ebb_traced_piece *before = ebb_tracer_find(&sched->previous, piece);
        sched->saved_bytes += before ? piece->size_bytes : 0;
        sched->saved_before_bytes += before ? before->size_bytes : 0;
    }
}

static ebb_status save(ebb_sched *sched, ebb_span span, bool offload, ebb_hold **hold) {
    EBB_TRY(ebb_hold_create(sched, 1, hold));
    uint64_t point = ebb_reach_point(sched, EBB_POINT_SAVE, sched->anchor);
    if (!span.block->name) {
        become_saved(sched, span.block, point, offload);
    }
    /* An operator saves its inputs just before it reads them: so this is a use, and the only notice
     * of a weight that is used outside its own module. */
    if (sched->memory->needs_notice || (point && ebb_is_live(span.block))) {
        ebb_hold_add(sched, *hold, span, false);
    }
    (void)ebb_hold_request(sched, *hold, point);
    return ebb_hold_await(sched, *hold);
}

static ebb_status remember(ebb_sched *sched, ebb_span span, size_t layer, ebb_saved **saved) {
    *saved = malloc(sizeof **saved);
    if (!*saved) {
        return ebb_out_of_memory("a saved tensor");
    }
    **saved = (ebb_saved){.span = span, .layer = layer};
    span.block->references++;
    ebb_list_append(&sched->saved, &(*saved)->link);
    return EBB_OK;
}

ebb_status ebb_sched_save(ebb_sched *sched, void *stream, ebb_range range, bool offload,
                          size_t layer, ebb_saved **saved) {
    *saved = NULL;
    ebb_hold *hold = NULL;
    bool entered = ebb_sched_enter(sched, stream);
    ebb_span span = ebb_sched_span(sched, range);
    if (!entered || !may_be_saved(sched, span.block)) {
        return ebb_sched_leave(sched, EBB_OK);
    }
    ebb_status status = ebb_end_call(sched, save(sched, span, offload, &hold));
    if (status == EBB_OK && hold->count > 0) {
        ebb_keep_briefly(sched, hold);
    } else {
        ebb_sched_end_hold(sched, hold);
    }
    return ebb_sched_unlock(sched, status == EBB_OK ? remember(sched, span, layer, saved) : status);
}

static ebb_status restore(ebb_sched *sched, ebb_saved *saved, ebb_hold **hold) {
    EBB_TRY(sched->memory->check_saved ? sched->memory->check_saved(sched, saved->span) : EBB_OK);
    EBB_TRY(ebb_hold_create(sched, 1, hold));
    uint64_t point = sched->activity == EBB_FORWARD
                         ? 0
                         : ebb_reach_point(sched, EBB_POINT_RESTORE, saved->span.block->name);
    sched->place = point ? saved->span.block->key : sched->place;
    ebb_hold_add(sched, *hold, saved->span, false);
    if (ebb_hold_request(sched, *hold, point)) {
        ebb_look_past_saved(sched, saved);
    }
    if (point && sched->policy.prefetch_layers != EBB_PLANNED) {
        ebb_look_layers_ahead(sched, saved);
    }
    return ebb_hold_await(sched, *hold);
}

ebb_status ebb_sched_restore(ebb_sched *sched, void *stream, ebb_saved *saved, ebb_hold **hold) {
    *hold = NULL;
    bool entered = ebb_sched_enter(sched, stream);
    return leave_with(sched, entered ? restore(sched, saved, hold) : EBB_OK, hold);
}

void ebb_drop_saved(ebb_sched *sched, ebb_saved *saved) {
    ebb_list_remove(&sched->saved, &saved->link);
    ebb_sched_drop_reference(sched, saved->span.block);
    free(saved);
}
