/* Pinning pieces, and fetching them on demand. */
#include <stdlib.h>

#include "base/interrupt.h"
#include "sched/internal.h"

#define EACH_HELD_PIECE(piece, hold)                                                          \
    for (struct ebb_held *held = (hold)->items; held < (hold)->items + (hold)->count; held++) \
        EBB_EACH_PIECE (piece, held->span)

ebb_status ebb_hold_create(ebb_sched *sched, size_t count, ebb_hold **hold) {
    *hold = calloc(1, sizeof **hold + count * sizeof(struct ebb_held));
    if (!*hold) {
        return ebb_out_of_memory("a hold");
    }
    ebb_list_append(&sched->holds, &(*hold)->link);
    return EBB_OK;
}

void ebb_hold_add(ebb_sched *sched, ebb_hold *hold, ebb_span span, bool write) {
    if (!span.block) {
        return;
    }
    hold->items[hold->count++] = (struct ebb_held){span, write};
    span.block->references++;
    bool traced = span.block->movable && ebb_is_tracing(sched);
    EBB_EACH_PIECE (piece, span) {
        piece->pins++;
        piece->writers += write;
        /* To the plan, a piece that may have been written to has lost its copy. */
        bool exposed = sched->memory->was_exposed && sched->memory->was_exposed(sched, piece);
        if (traced) {
            ebb_tracer_begin_use(&sched->tracer, piece,
                                 write || exposed ? EBB_ACCESS_WRITE : EBB_ACCESS_READ);
        }
        ebb_sched_requeue(sched, piece);
    }
}

/* True if nothing had foreseen that it would be needed. */
static bool request(ebb_sched *sched, ebb_piece *piece) {
    ebb_piece_state state = sched->memory->state(piece);
    bool missed = state == EBB_PIECE_ABSENT && !piece->called;
    sched->missed_bytes += missed ? piece->size_bytes : 0;
    piece->called = false;
    if (state < EBB_PIECE_ARRIVING) {
        (void)ebb_sched_make_room(sched, piece->size_bytes, EBB_REACH_ALL);
    }
    if (state <= EBB_PIECE_ARRIVING) {
        (void)sched->memory->start_fetch(sched, piece, true);
        ebb_sched_requeue(sched, piece);
    }
    return missed;
}

bool ebb_hold_request(ebb_sched *sched, ebb_hold *hold, uint64_t point) {
    ebb_follow_plan(sched, point);
    bool missed = false;
    EACH_HELD_PIECE (piece, hold) {
        if (sched->memory->state(piece) == EBB_PIECE_ABSENT &&
            ebb_sched_heed_interrupt(sched) != EBB_OK) {
            return false; /* waiting for the hold will say so */
        }
        missed |= piece->block->movable && request(sched, piece);
    }
    return point && ebb_sched_is_inside(sched) && (missed || !sched->progress.on_plan);
}

/* The fetches ahead start before those at hand are waited for. */
ebb_status ebb_hold_await(ebb_sched *sched, ebb_hold *hold) {
    EBB_TRY(ebb_watch_status());
    if (ebb_sched_on_model_thread(sched)) {
        /* Live blocks cannot leave while another thread allocates: this catches up on that. */
        (void)ebb_sched_make_room(sched, 0, EBB_REACH_ALL);
    }
    if (ebb_has_points(sched)) {
        ebb_sched_keep_moving(sched);
    }
    EACH_HELD_PIECE (piece, hold) {
        if (sched->memory->state(piece) < EBB_PIECE_CHANGED) {
            EBB_TRY(ebb_sched_heed_interrupt(sched));
        }
        EBB_TRY(sched->memory->finish_fetch(sched, piece, held->write));
    }
    return EBB_OK;
}

ebb_status ebb_sched_fetch(ebb_sched *sched, ebb_span span, ebb_hold **hold) {
    EBB_TRY(ebb_hold_create(sched, 1, hold));
    ebb_hold_add(sched, *hold, span, false);
    (void)ebb_hold_request(sched, *hold, 0);
    return ebb_hold_await(sched, *hold);
}

void ebb_sched_end_hold(ebb_sched *sched, ebb_hold *hold) {
    if (!hold) {
        return;
    }
    EACH_HELD_PIECE (piece, hold) {
        piece->writers -= held->write;
        if (held->write) {
            EBB_TELL_MEMORY(note_write, sched, piece); /* a read may have taken a copy meanwhile */
        }
        if (--piece->pins == 0) {
            ebb_tracer_end_use(&sched->tracer, piece);
            ebb_sched_requeue(sched, piece);
        }
    }
    for (size_t i = 0; i < hold->count; i++) {
        ebb_sched_drop_reference(sched, hold->items[i].span.block);
    }
    ebb_list_remove(&sched->holds, &hold->link);
    free(hold);
}

void ebb_keep_briefly(ebb_sched *sched, ebb_hold *hold) {
    ebb_sched_end_hold(sched, sched->brief_hold);
    sched->brief_hold = hold;
}
