/* Makes the plan from the last step, and follows it. Points and blocks are matched by name, so a
 * step that differs loses only the part that differs; making room on demand covers that. */
#include "memory/ram/internal.h"

static ebb_chunk *chunk_of_piece(const ebb_session *session, size_t piece) {
    ebb_piece_name name = ((const ebb_piece_name *)session->previous.piece_names.items)[piece];
    ebb_block *block = (ebb_block *)ebb_map_get(&session->block_by_name, name.block);
    return block && name.chunk < block->chunk_count ? &block->chunks[name.chunk] : NULL;
}

static void fetch(ebb_runtime *runtime, ebb_chunk *chunk) {
    if (ebb_block_is_live(chunk->block) || runtime->session.policy.prefetch_layers == EBB_PLANNED) {
        ebb_call_back(runtime, chunk);
    }
}

/* Waiting is left until it cannot be put off: for a write until its room is wanted, and for a
 * fetch until its use. */
static void perform(ebb_runtime *runtime, const ebb_action *action) {
    ebb_chunk *chunk = chunk_of_piece(&runtime->session, action->piece);
    if (!chunk) {
        return;
    }
    switch (action->kind) {
    case EBB_START_EVICTION:
        ebb_write_out(runtime, chunk);
        break;
    case EBB_RELEASE:
        ebb_send_away(runtime, chunk);
        break;
    case EBB_START_FETCH:
        fetch(runtime, chunk);
        break;
    case EBB_AWAIT_FETCH:
        break;
    }
}

static bool is_leaving_for_room(const ebb_chunk *chunk) {
    return chunk->placement != EBB_PLACE_OFFLOAD &&
           (chunk->shelf == EBB_SHELF_LEAVING || chunk->shelf == EBB_SHELF_SPARE);
}

/* A new plan, or an evaluation, leaves chunks elsewhere than the plan starts with. */
static void head_for_start(ebb_runtime *runtime) {
    const ebb_session *session = &runtime->session;
    for (size_t piece = 0; piece < session->previous.pieces.count; piece++) {
        ebb_chunk *chunk = chunk_of_piece(session, piece);
        unsigned tier = session->guide.plan.start_tiers[piece];
        if (tier == EBB_NOWHERE && !ebb_is_pressed(runtime)) {
            continue; /* the plan did not expect it, but there is room */
        }
        if (chunk && tier != 0) {
            ebb_send_away(runtime, chunk);
        } else if (chunk && (chunk->state == EBB_ABSENT || is_leaving_for_room(chunk))) {
            fetch(runtime, chunk);
        }
    }
}

void ebb_guide_follow(ebb_runtime *runtime, uint64_t point_name) {
    ebb_session *session = &runtime->session;
    if (!point_name) {
        return;
    }
    if (ebb_course_reach(&session->guide, &session->previous, point_name)) {
        head_for_start(runtime);
    }
    for (const ebb_action *action = NULL; (action = ebb_course_take_action(&session->guide));) {
        perform(runtime, action);
    }
}

void ebb_guide_renew(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    ebb_course *guide = &session->guide;
    session->lent_bytes = 0;
    if (ebb_course_rewind(guide, &session->previous, runtime->store.pages.limit_bytes / 64)) {
        ebb_defer(runtime, ebb_course_plan(guide, &session->previous, &session->last_step.options));
    }
}
