#include <stdlib.h>

#include "memory/device/internal.h"

#define EACH_HELD(held, hold) \
    for (struct ebb_held * (held) = (hold)->items; (held) < (hold)->items + (hold)->count; (held)++)

ebb_tier_hold *ebb_tier_create_hold(ebb_tier_runtime *runtime, size_t count) {
    ebb_tier_hold *hold = calloc(1, sizeof *hold + count * sizeof(struct ebb_held));
    if (hold) {
        ebb_list_append(&runtime->holds, &hold->link);
    } else {
        (void)ebb_tier_ok(runtime, ebb_out_of_memory("a hold"));
    }
    return hold;
}

/* To the plan, a tensor that was within the user's reach has changed: it has lost its copy. */
static void record_use(ebb_tier_runtime *runtime, ebb_tier_piece *piece, bool write) {
    bool was_exposed = ebb_tier_is_reachable(piece->block) && piece->state == EBB_PIECE_RESIDENT &&
                       piece->user_turn != runtime->user_turn;
    piece->user_turn = runtime->user_turn;
    if (piece->block->movable && ebb_tier_is_recording(runtime)) {
        ebb_recorder_begin_use(&runtime->recorder, ebb_tier_subject(piece),
                               write || was_exposed ? EBB_ACCESS_WRITE : EBB_ACCESS_READ);
    }
}

void ebb_tier_add_to_hold(ebb_tier_runtime *runtime, ebb_tier_hold *hold, ebb_tier_piece *piece,
                          bool write) {
    hold->items[hold->count++] = (struct ebb_held){piece, write};
    piece->block->references++;
    piece->pins++;
    piece->writers += write;
    record_use(runtime, piece, write);
    ebb_tier_restand(runtime, piece);
}

/* The allocator may have less than the budget says: its memory fragments, and others take some. */
static void fetch_now(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    ebb_tier_clear(runtime, piece->size_bytes);
    ebb_tier_reserve(runtime, piece->size_bytes);
    if (ebb_tier_has_failed(runtime)) {
        return;
    }
    ebb_status status = ebb_tier_start_fetch(runtime, piece);
    if (status == EBB_NO_MEMORY) {
        runtime->pages_on = runtime->closed;
        ebb_tier_clear(runtime, runtime->budget.total_bytes);
        status = ebb_tier_has_failed(runtime) ? EBB_OK : ebb_tier_start_fetch(runtime, piece);
    }
    (void)ebb_tier_ok(runtime, status);
}

bool ebb_tier_request(ebb_tier_runtime *runtime, ebb_tier_hold *hold) {
    bool missed = false;
    EACH_HELD (held, hold) {
        ebb_tier_piece *piece = held->piece;
        if (piece->state == EBB_PIECE_ABSENT) {
            bool unforeseen = !piece->called && !ebb_piece_is_blank(piece);
            runtime->report.missed_bytes += unforeseen ? piece->size_bytes : 0;
            missed |= unforeseen;
            fetch_now(runtime, piece);
        }
        piece->called = false;
    }
    return !runtime->closed && ebb_tier_is_inside(runtime) &&
           (missed || !runtime->course.on_course);
}

static void make_usable(ebb_tier_runtime *runtime, ebb_tier_piece *piece, bool write) {
    if (piece->state == EBB_PIECE_ARRIVING) {
        (void)ebb_tier_arrive(runtime, piece);
    } else {
        ebb_tier_use(runtime, piece);
    }
    if (write && !ebb_tier_has_failed(runtime)) {
        ebb_tier_invalidate(runtime, piece);
        ebb_tier_finish_downloads(runtime, piece);
    }
}

/* What the use needs goes first on the inward stream, and the fetches ahead follow it. Those are
 * ordered after the current stream, so they start before that is made to wait. */
void ebb_tier_await(ebb_tier_runtime *runtime, ebb_tier_hold *hold) {
    EACH_HELD (held, hold) {
        ebb_tier_piece *piece = held->piece;
        if (piece->state == EBB_PIECE_ARRIVING && !ebb_tier_has_failed(runtime)) {
            (void)ebb_tier_advance(runtime, piece, true);
        }
    }
    ebb_tier_clear(runtime, 0);
    ebb_tier_keep_moving(runtime);
    EACH_HELD (held, hold) {
        if (!ebb_tier_has_failed(runtime)) {
            make_usable(runtime, held->piece, held->write);
        }
    }
}

void ebb_tier_end_hold(ebb_tier_runtime *runtime, ebb_tier_hold *hold) {
    if (!hold) {
        return;
    }
    EACH_HELD (held, hold) {
        ebb_tier_piece *piece = held->piece;
        piece->writers -= held->write;
        /* A copy may have been taken in the meantime, by a read. */
        if (held->write && piece->state == EBB_PIECE_RESIDENT) {
            ebb_tier_invalidate(runtime, piece);
        }
        if (--piece->pins == 0) {
            ebb_recorder_end_use(&runtime->recorder, &piece->open_use);
            ebb_tier_restand(runtime, piece);
        }
        ebb_tier_drop_reference(runtime, piece->block);
    }
    ebb_list_remove(&runtime->holds, &hold->link);
    free(hold);
}
