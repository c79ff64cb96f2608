/* Which piece leaves or comes back next. The host waits for a copy only when it wants its room. */
#include "memory/device/internal.h"

/* While transfers wait for the host, it stays within this many points of the device: near enough to
 * start them in time, and far enough ahead for the device never to run out of work. */
enum {
    LEAD_POINTS = 8
};

static ebb_tier_piece *standing(ebb_link *link) {
    return EBB_ITEM(link, ebb_tier_piece, stand_link);
}

static ebb_tier_piece *first_on(const ebb_tier_runtime *runtime, ebb_stand stand) {
    return standing(runtime->stands[stand].first);
}

static void put_on(ebb_tier_runtime *runtime, ebb_tier_piece *piece, ebb_stand stand) {
    if (piece->stand != EBB_STAND_NONE) {
        ebb_list_remove(&runtime->stands[piece->stand], &piece->stand_link);
        runtime->stand_bytes[piece->stand] -= piece->size_bytes;
    }
    piece->stand = stand;
    if (stand != EBB_STAND_NONE) {
        ebb_list_append(&runtime->stands[stand], &piece->stand_link);
        runtime->stand_bytes[stand] += piece->size_bytes;
    }
}

void ebb_tier_restand(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    const ebb_tier_block *block = piece->block;
    ebb_stand stand = EBB_STAND_ARRIVING;
    if (!block->movable || block->references == 0 || piece->state == EBB_PIECE_ABSENT) {
        stand = EBB_STAND_NONE;
    } else if (piece->pins > 0 || piece->placement == EBB_PLACE_KEEP) {
        stand = EBB_STAND_FIXED;
    } else if (piece->state == EBB_PIECE_RESIDENT) {
        stand = piece->placement == EBB_PLACE_OFFLOAD ? EBB_STAND_DUE : EBB_STAND_IDLE;
    }
    put_on(runtime, piece, stand);
}

void ebb_tier_send_away(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->stand == EBB_STAND_WANTED) {
        put_on(runtime, piece, EBB_STAND_NONE);
        piece->called = false;
    } else if (piece->stand == EBB_STAND_ARRIVING && piece->transfers == 0) {
        (void)ebb_tier_give_back(runtime, piece);
        piece->called = false;
    } else if (piece->stand == EBB_STAND_IDLE || piece->stand == EBB_STAND_DUE) {
        ebb_tier_write_out(runtime, piece);
        if (piece->outbound) {
            put_on(runtime, piece, EBB_STAND_LEAVING);
        }
    }
}

void ebb_tier_call_back(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->segments->holds > 0) {
        return; /* it is about to be updated in mapped memory */
    }
    piece->called = piece->state == EBB_PIECE_ABSENT;
    if (piece->called && piece->stand == EBB_STAND_NONE && piece->pins == 0) {
        put_on(runtime, piece, EBB_STAND_WANTED);
    } else if (piece->stand >= EBB_STAND_IDLE && piece->stand <= EBB_STAND_LEAVING) {
        put_on(runtime, piece, EBB_STAND_IDLE);
    }
}

static bool is_ready_to_go(const ebb_tier_piece *piece) {
    return !piece->queue && piece->transfers == 0;
}

/* A gradient is summed on its way out, so that the norm need not fetch it. */
static void release(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    bool summed = piece->block->role == EBB_ROLE_GRADIENT && !runtime->norm_unused;
    if (!summed || ebb_tier_sum(runtime, piece)) {
        piece->summed = ebb_tier_give_back(runtime, piece) && summed;
    }
}

static void see_off(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (ebb_tier_advance(runtime, piece, true)) {
        ebb_tier_finish_transfers(runtime, piece);
    }
    if (!ebb_tier_has_failed(runtime)) {
        release(runtime, piece);
    }
}

static size_t lacking_bytes(const ebb_tier_runtime *runtime, size_t size_bytes) {
    return ebb_excess(runtime->budget.resident_bytes + size_bytes,
                      ebb_tier_allowance_bytes(runtime));
}

static bool take_spare_room(ebb_tier_runtime *runtime, size_t size_bytes) {
    for (ebb_tier_piece *piece = first_on(runtime, EBB_STAND_LEAVING), *next = NULL;
         piece && lacking_bytes(runtime, size_bytes) > 0 && !ebb_tier_has_failed(runtime);
         piece = next) {
        next = standing(piece->stand_link.next);
        if (is_ready_to_go(piece)) {
            release(runtime, piece);
        }
    }
    return lacking_bytes(runtime, size_bytes) == 0;
}

/* Sends away what has lain longest, until so much is on its way. */
static void send_oldest(ebb_tier_runtime *runtime, ebb_stand stand, size_t leaving_bytes) {
    ebb_tier_piece *piece = NULL;
    while (runtime->stand_bytes[EBB_STAND_LEAVING] < leaving_bytes &&
           !ebb_tier_has_failed(runtime) && (piece = first_on(runtime, stand))) {
        ebb_tier_send_away(runtime, piece);
    }
}

/* One move towards more room, the cheapest first. False when none is left. */
static bool work_for_room(ebb_tier_runtime *runtime, size_t size_bytes) {
    if (ebb_tier_bury(runtime, true)) {
        return true;
    }
    send_oldest(runtime, EBB_STAND_DUE, SIZE_MAX);
    send_oldest(runtime, EBB_STAND_IDLE, lacking_bytes(runtime, size_bytes));
    ebb_tier_piece *leaving = first_on(runtime, EBB_STAND_LEAVING);
    ebb_tier_piece *arriving = standing(runtime->stands[EBB_STAND_ARRIVING].last);
    if (leaving) {
        see_off(runtime, leaving);
    } else if (arriving) {
        ebb_tier_give_up_fetch(runtime, arriving);
    }
    return leaving || arriving;
}

void ebb_tier_clear(ebb_tier_runtime *runtime, size_t size_bytes) {
    if (lacking_bytes(runtime, size_bytes) > 0) {
        runtime->budget.pressed_until_step = runtime->report.steps + 2;
    }
    while (!take_spare_room(runtime, size_bytes) && !ebb_tier_has_failed(runtime) &&
           work_for_room(runtime, size_bytes)) {
        ebb_tier_collect(runtime);
        ebb_tier_tend_pool(runtime);
    }
}

/* What leaves by policy leaves for real, even if nobody wants its room. */
static void release_offloaded(ebb_tier_runtime *runtime) {
    for (ebb_tier_piece *piece = first_on(runtime, EBB_STAND_LEAVING), *next = NULL;
         piece && !ebb_tier_has_failed(runtime); piece = next) {
        next = standing(piece->stand_link.next);
        if (piece->placement == EBB_PLACE_OFFLOAD && is_ready_to_go(piece)) {
            release(runtime, piece);
        }
    }
}

static void advance_queue(ebb_tier_runtime *runtime, const ebb_list *queue) {
    ebb_tier_piece *piece = NULL;
    while (!ebb_tier_has_failed(runtime) &&
           (piece = EBB_ITEM(queue->first, ebb_tier_piece, queue_link)) &&
           ebb_tier_advance(runtime, piece, false)) {
    }
}

/* If the allocator refuses, the use will ask again, and more firmly. */
static void start_wanted_fetches(ebb_tier_runtime *runtime) {
    ebb_tier_piece *piece = NULL;
    while (!ebb_tier_has_failed(runtime) && (piece = first_on(runtime, EBB_STAND_WANTED)) &&
           take_spare_room(runtime, piece->size_bytes) &&
           ebb_tier_try_reserve(runtime, piece->size_bytes)) {
        ebb_status status = ebb_tier_start_fetch(runtime, piece);
        if (status != EBB_OK) {
            put_on(runtime, piece, EBB_STAND_NONE);
            (void)ebb_tier_ok(runtime, status == EBB_NO_MEMORY ? EBB_OK : status);
            return;
        }
    }
}

static void stage_stand(ebb_tier_runtime *runtime, ebb_stand stand) {
    ebb_tier_piece *piece = first_on(runtime, stand);
    while (piece &&
           ebb_tier_stage_piece(runtime, piece,
                                piece->state == EBB_PIECE_ARRIVING ? piece->next_segment : 0)) {
        piece = standing(piece->stand_link.next);
    }
}

static void move_what_can(ebb_tier_runtime *runtime) {
    (void)ebb_tier_bury(runtime, false);
    ebb_tier_tend_pool(runtime);
    release_offloaded(runtime);
    advance_queue(runtime, &runtime->receiving);
    start_wanted_fetches(runtime);
    advance_queue(runtime, &runtime->sending);
    if (ebb_tier_bytes_in(runtime, EBB_ON_DISK) > 0) {
        stage_stand(runtime, EBB_STAND_ARRIVING);
        stage_stand(runtime, EBB_STAND_WANTED);
        ebb_tier_stage_plan(runtime);
    }
}

static bool has_backlog(const ebb_tier_runtime *runtime) {
    bool awaits_room = runtime->stands[EBB_STAND_WANTED].first &&
                       (runtime->stands[EBB_STAND_LEAVING].first || runtime->dying.first);
    return awaits_room || runtime->sending.first || runtime->receiving.first;
}

void ebb_tier_keep_moving(ebb_tier_runtime *runtime) {
    send_oldest(runtime, EBB_STAND_DUE, SIZE_MAX);
    if (!runtime->course.on_course && ebb_tier_is_pressed(runtime) && ebb_tier_is_inside(runtime)) {
        size_t at_hand_bytes = ebb_tier_allowance_bytes(runtime) / 4;
        send_oldest(runtime, EBB_STAND_IDLE, lacking_bytes(runtime, at_hand_bytes));
    }
    move_what_can(runtime);
    while (has_backlog(runtime) && !ebb_tier_has_failed(runtime) &&
           ebb_tier_catch_up(runtime, LEAD_POINTS)) {
        ebb_tier_collect(runtime);
        move_what_can(runtime);
    }
}

/* What stayed would have to be copied again. */
void ebb_tier_settle(ebb_tier_runtime *runtime) {
    for (ebb_tier_piece *piece = first_on(runtime, EBB_STAND_LEAVING), *next = NULL;
         piece && !ebb_tier_has_failed(runtime); piece = next) {
        next = standing(piece->stand_link.next);
        if (ebb_tier_is_reachable(piece->block)) {
            see_off(runtime, piece);
        }
    }
}

/* `.data` and fused kernels write without a trace, and comparing would cost as much as copying. */
void ebb_tier_distrust_copies(ebb_tier_runtime *runtime) {
    runtime->user_turn++;
    for (int role = EBB_ROLE_PARAMETER; runtime->usable_copies && role <= EBB_ROLE_GRADIENT;
         role++) {
        EBB_EACH_TIER_BLOCK (block, &runtime->by_role[role]) {
            ebb_tier_piece *piece = block->pieces;
            if (piece->state == EBB_PIECE_RESIDENT) {
                ebb_tier_invalidate(runtime, piece);
            }
            if (piece->stand == EBB_STAND_LEAVING) {
                ebb_tier_restand(runtime, piece);
            }
        }
    }
    runtime->usable_copies = false;
}
