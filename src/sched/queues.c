/* Which piece leaves or comes back next. A copy is waited for only when its room is wanted. */
#include "sched/internal.h"

/* When room must be made at once, this many slices more are copied, to keep the way out busy. */
enum {
    BATCH_SLICES = 8,
    LEAST_LOAN_SLICES = 2 * BATCH_SLICES
};

static ebb_piece_state state_of(const ebb_sched *sched, const ebb_piece *piece) {
    return sched->memory->state(piece);
}

static size_t limit_bytes(const ebb_sched *sched) {
    return sched->memory->occupancy(sched).limit_bytes;
}

static size_t lacking_bytes(const ebb_sched *sched, size_t size_bytes) {
    ebb_occupancy now = sched->memory->occupancy(sched);
    return ebb_excess(now.used_bytes + size_bytes, now.limit_bytes);
}

/* The first piece from `link` on that may move. */
static ebb_piece *in_reach(ebb_link *link, ebb_reach reach) {
    while (link && reach != EBB_REACH_ALL && ebb_is_live(ebb_queued_piece(link)->block)) {
        link = link->next;
    }
    return ebb_queued_piece(link);
}

static void enqueue(ebb_sched *sched, ebb_piece *piece, ebb_piece_queue queue) {
    if (piece->queue != EBB_QUEUE_NONE) {
        ebb_list_remove(&sched->queues[piece->queue], &piece->link);
        sched->queue_bytes[piece->queue] -= piece->size_bytes;
    }
    piece->queue = queue;
    if (queue != EBB_QUEUE_NONE) {
        ebb_list_append(&sched->queues[queue], &piece->link);
        sched->queue_bytes[queue] += piece->size_bytes;
    }
}

void ebb_sched_requeue(ebb_sched *sched, ebb_piece *piece) {
    ebb_piece_state state = state_of(sched, piece);
    ebb_piece_queue queue = EBB_QUEUE_ARRIVING;
    if (!piece->block->movable || piece->block->references == 0 || state < EBB_PIECE_ARRIVING) {
        queue = EBB_QUEUE_NONE;
    } else if (piece->pins > 0 || piece->placement == EBB_PLACE_KEEP) {
        queue = EBB_QUEUE_FIXED;
    } else if (state != EBB_PIECE_ARRIVING) {
        queue = piece->placement == EBB_PLACE_OFFLOAD ? EBB_QUEUE_DUE : EBB_QUEUE_IDLE;
    }
    enqueue(sched, piece, queue);
}

void ebb_copy_out(ebb_sched *sched, ebb_piece *piece) {
    if (piece->queue != EBB_QUEUE_NONE && piece->writers == 0 && !ebb_sched_has_failed(sched) &&
        state_of(sched, piece) == EBB_PIECE_CHANGED) {
        sched->memory->start_copy(sched, piece);
    }
}

/* Moves on a piece that is to leave, as far as its copy has got. */
static void follow_copy(ebb_sched *sched, ebb_piece *piece) {
    ebb_piece_state state = state_of(sched, piece);
    if (state == EBB_PIECE_COPIED) {
        enqueue(sched, piece, EBB_QUEUE_SPARE);
    } else if (state == EBB_PIECE_COPYING && piece->queue != EBB_QUEUE_LEAVING) {
        enqueue(sched, piece, EBB_QUEUE_LEAVING);
    } else if (state != EBB_PIECE_COPYING && piece->queue == EBB_QUEUE_LEAVING) {
        sched->spoiled_bytes += piece->size_bytes;
        ebb_sched_requeue(sched, piece);
    }
}

void ebb_sched_send_away(ebb_sched *sched, ebb_piece *piece) {
    piece->called = false;
    if (piece->queue == EBB_QUEUE_IDLE || piece->queue == EBB_QUEUE_DUE) {
        ebb_copy_out(sched, piece);
        follow_copy(sched, piece);
    } else if (piece->queue == EBB_QUEUE_WANTED) {
        enqueue(sched, piece, EBB_QUEUE_NONE);
    } else if (piece->queue == EBB_QUEUE_ARRIVING) {
        sched->memory->cancel_fetch(sched, piece, false);
        ebb_sched_requeue(sched, piece);
    }
}

void ebb_call_back(ebb_sched *sched, ebb_piece *piece) {
    piece->called = piece->block->movable && state_of(sched, piece) == EBB_PIECE_ABSENT;
    if (piece->called && piece->queue == EBB_QUEUE_NONE && piece->pins == 0) {
        enqueue(sched, piece, EBB_QUEUE_WANTED);
    } else if (piece->queue >= EBB_QUEUE_IDLE && piece->queue <= EBB_QUEUE_SPARE) {
        enqueue(sched, piece, EBB_QUEUE_IDLE);
    }
}

static void collect(ebb_sched *sched) {
    sched->memory->collect(sched);
    EBB_EACH (ebb_piece, piece, sched->queues[EBB_QUEUE_LEAVING], link) {
        follow_copy(sched, piece);
    }
    (void)ebb_sched_bury(sched, false);
}

static void release(ebb_sched *sched, ebb_piece *piece) {
    sched->memory->release(sched, piece);
    ebb_sched_requeue(sched, piece);
    ebb_piece_state state = state_of(sched, piece);
    if (state == EBB_PIECE_CHANGED) {
        sched->spoiled_bytes += piece->size_bytes;
        ebb_sched_send_away(sched, piece);
    } else if (state == EBB_PIECE_ABSENT && piece->called) {
        ebb_call_back(sched, piece);
    }
}

/* False if the copy cannot end. */
static bool finish_copy(ebb_sched *sched, ebb_piece *piece) {
    if (state_of(sched, piece) == EBB_PIECE_COPYING) {
        sched->memory->finish_copy(sched, piece);
    }
    follow_copy(sched, piece);
    return piece->queue != EBB_QUEUE_LEAVING;
}

void ebb_sched_see_off(ebb_sched *sched, ebb_piece *piece) {
    if (finish_copy(sched, piece) && piece->queue == EBB_QUEUE_SPARE) {
        release(sched, piece);
    }
}

static bool take_spare_room(ebb_sched *sched, size_t size_bytes, ebb_reach reach) {
    ebb_piece *piece = NULL;
    while (lacking_bytes(sched, size_bytes) > 0 &&
           (piece = in_reach(sched->queues[EBB_QUEUE_SPARE].first, reach))) {
        release(sched, piece);
    }
    return lacking_bytes(sched, size_bytes) == 0;
}

static size_t outbound_bytes(const ebb_sched *sched) {
    return sched->queue_bytes[EBB_QUEUE_LEAVING] + sched->queue_bytes[EBB_QUEUE_SPARE];
}

/* A piece that the plan counts on only lends its room, and comes back when there is some. But a
 * step that needs much more room than planned would evict and fetch the same pieces again and
 * again. */
static bool lend(ebb_sched *sched, const ebb_piece *piece) {
    ebb_progress *progress = &sched->progress;
    size_t most_bytes = ebb_max(limit_bytes(sched) / 16, LEAST_LOAN_SLICES * sched->slice_bytes);
    bool lends = progress->on_plan && progress->lent_bytes < most_bytes;
    progress->lent_bytes += lends ? piece->size_bytes : 0;
    return lends;
}

/* Sends away the pieces that have lain longest, until so much more is on its way. */
static bool send_oldest(ebb_sched *sched, ebb_piece_queue queue, size_t size_bytes,
                        ebb_reach reach) {
    size_t sent_bytes = 0;
    ebb_piece *piece = NULL;
    while (sent_bytes < size_bytes && !ebb_sched_has_failed(sched) &&
           (piece = in_reach(sched->queues[queue].first, reach))) {
        ebb_sched_send_away(sched, piece);
        piece->called = queue == EBB_QUEUE_IDLE && lend(sched, piece);
        sent_bytes += piece->size_bytes;
    }
    return sent_bytes > 0;
}

static bool give_up_a_fetch(ebb_sched *sched) {
    ebb_piece *piece = ebb_queued_piece(sched->queues[EBB_QUEUE_ARRIVING].last);
    if (!piece) {
        return false;
    }
    sched->memory->cancel_fetch(sched, piece, true);
    ebb_sched_requeue(sched, piece);
    if (lend(sched, piece)) {
        ebb_call_back(sched, piece);
    }
    return piece->queue != EBB_QUEUE_ARRIVING;
}

/* One move towards more room, the cheapest first. False when none is left. */
static bool work_for_room(ebb_sched *sched, size_t size_bytes, ebb_reach reach) {
    ebb_piece *leaving = in_reach(sched->queues[EBB_QUEUE_LEAVING].first, reach);
    size_t more_bytes = ebb_excess(lacking_bytes(sched, size_bytes),
                                   leaving ? sched->queue_bytes[EBB_QUEUE_LEAVING] : 0);
    size_t batch_bytes =
        more_bytes + ebb_min(BATCH_SLICES * sched->slice_bytes, limit_bytes(sched) / 16);
    if (more_bytes > 0 &&
        (ebb_sched_bury(sched, true) || send_oldest(sched, EBB_QUEUE_DUE, batch_bytes, reach) ||
         send_oldest(sched, EBB_QUEUE_IDLE, batch_bytes, reach))) {
        return true;
    }
    return leaving ? finish_copy(sched, leaving) : give_up_a_fetch(sched);
}

/* Another thread may never stop writing to the pieces that are left. Each gets a few tries. */
static bool is_in_vain(const ebb_sched *sched, uint64_t spoiled_bytes) {
    const size_t *bytes = sched->queue_bytes;
    return spoiled_bytes >
           3 * (bytes[EBB_QUEUE_IDLE] + bytes[EBB_QUEUE_DUE] + outbound_bytes(sched));
}

bool ebb_sched_make_room(ebb_sched *sched, size_t size_bytes, ebb_reach reach) {
    if (lacking_bytes(sched, size_bytes) == 0) {
        return true;
    }
    sched->pressed_until_step = sched->steps + 2;
    uint64_t spoiled_before = sched->spoiled_bytes;
    size_t least_lacking_bytes = SIZE_MAX;
    bool possible = true;
    for (collect(sched); possible && !take_spare_room(sched, size_bytes, reach); collect(sched)) {
        if (lacking_bytes(sched, size_bytes) < least_lacking_bytes) {
            least_lacking_bytes = lacking_bytes(sched, size_bytes);
            spoiled_before = sched->spoiled_bytes;
        }
        possible = !is_in_vain(sched, sched->spoiled_bytes - spoiled_before) &&
                   work_for_room(sched, size_bytes, reach);
    }
    if (!ebb_sched_is_inside(sched)) {
        sched->memory->settle(sched);
    }
    return possible;
}

/* What leaves by policy leaves for real, even if nobody wants its room. */
static void release_offloaded(ebb_sched *sched) {
    EBB_EACH (ebb_piece, piece, sched->queues[EBB_QUEUE_SPARE], link) {
        if (piece->placement == EBB_PLACE_OFFLOAD) {
            release(sched, piece);
        }
    }
}

/* With no plan, a quarter of the room is kept free or on its way to being so. */
static void write_behind(ebb_sched *sched) {
    size_t short_bytes = lacking_bytes(sched, limit_bytes(sched) / 4);
    (void)send_oldest(sched, EBB_QUEUE_IDLE, ebb_excess(short_bytes, outbound_bytes(sched)),
                      EBB_REACH_ALL);
}

static void start_wanted_fetches(ebb_sched *sched) {
    ebb_piece *piece = NULL;
    while (!ebb_sched_has_failed(sched) &&
           (piece = ebb_queued_piece(sched->queues[EBB_QUEUE_WANTED].first)) &&
           take_spare_room(sched, piece->size_bytes, EBB_REACH_ALL) &&
           sched->memory->start_fetch(sched, piece, false)) {
        ebb_sched_requeue(sched, piece);
    }
}

void ebb_sched_keep_moving(ebb_sched *sched) {
    do {
        collect(sched);
        if (sched->offloads) {
            (void)send_oldest(sched, EBB_QUEUE_DUE, SIZE_MAX, EBB_REACH_ALL);
            release_offloaded(sched);
        }
        if (!sched->progress.on_plan && !sched->rest.is_on && ebb_sched_is_pressed(sched) &&
            ebb_sched_is_inside(sched)) {
            write_behind(sched);
        }
        start_wanted_fetches(sched);
    } while (sched->memory->progress && sched->memory->progress(sched));
}
