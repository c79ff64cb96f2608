/* The lock, and the notices that get past it. A notice is pushed on a stack, and heard by whoever
 * has the lock: so a finalizer may give one on any thread, even inside one of our callbacks. */
#include <stdlib.h>

#include "memory/device/internal.h"

static void hear_about_block(ebb_tier_runtime *runtime, ebb_tier_block *block, unsigned kinds) {
    if ((kinds & EBB_NOTICE_CHANGED) && block->pieces->state == EBB_PIECE_RESIDENT) {
        ebb_tier_invalidate(runtime, block->pieces);
        ebb_tier_restand(runtime, block->pieces);
    }
    bool lives_on = !(kinds & EBB_NOTICE_DROP) || block->references > 1;
    if ((kinds & (EBB_NOTICE_LET_GO | EBB_NOTICE_DROP)) && lives_on && !block->movable) {
        ebb_tier_make_movable(runtime, block);
    }
    if (kinds & EBB_NOTICE_DROP) {
        ebb_tier_drop_reference(runtime, block);
    }
}

static void forget_saved(ebb_tier_runtime *runtime, ebb_tier_saved *saved) {
    ebb_list_remove(&runtime->saved, &saved->link);
    ebb_tier_drop_reference(runtime, saved->block);
    free(saved);
}

static void forget_update(ebb_tier_runtime *runtime, ebb_tier_update *update) {
    ebb_list_remove(&runtime->updates, &update->link);
    for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        if (update->task.arrays[array]) {
            ebb_tier_drop_reference(runtime, update->task.arrays[array]);
        }
    }
    free(update);
}

static void hear(ebb_tier_runtime *runtime, ebb_notice *notice) {
    unsigned kinds = atomic_exchange(&notice->kinds, 0);
    if (kinds == EBB_NOTICE_RELEASE) {
        ebb_tier_end_hold(runtime, (ebb_tier_hold *)notice);
    } else if (kinds == EBB_NOTICE_FORGET) {
        forget_saved(runtime, (ebb_tier_saved *)notice);
    } else if (kinds == EBB_NOTICE_DROP_UPDATE) {
        forget_update(runtime, (ebb_tier_update *)notice);
    } else {
        hear_about_block(runtime, (ebb_tier_block *)notice, kinds);
    }
}

static void hear_all(ebb_tier_runtime *runtime) {
    ebb_notice *oldest = NULL;
    for (ebb_notice *notice = atomic_exchange(&runtime->inbox, NULL), *next = NULL; notice;
         notice = next) {
        next = notice->next;
        notice->next = oldest;
        oldest = notice;
    }
    for (ebb_notice *next = NULL; oldest; oldest = next) {
        next = oldest->next;
        hear(runtime, oldest);
    }
}

/* Within a step, memory goes back only inside our calls. Whether a copy still used it would differ
 * from step to step, and so would the room that the next operator finds. */
void ebb_tier_unlock_quietly(ebb_tier_runtime *runtime) {
    do {
        hear_all(runtime);
        if (runtime->activity == EBB_IDLE || runtime->closed) {
            (void)ebb_tier_bury(runtime, false);
        }
        pthread_mutex_unlock(&runtime->lock);
    } while (atomic_load(&runtime->inbox) && pthread_mutex_trylock(&runtime->lock) == 0);
}

static void give_notice(ebb_tier_runtime *runtime, void *subject, ebb_notice_kind kind) {
    ebb_notice *notice = subject;
    if (!notice) {
        return;
    }
    if (atomic_fetch_or(&notice->kinds, kind) == 0) {
        notice->next = atomic_load(&runtime->inbox);
        while (!atomic_compare_exchange_weak(&runtime->inbox, &notice->next, notice)) {
        }
    }
    if (pthread_mutex_trylock(&runtime->lock) == 0) {
        ebb_tier_unlock_quietly(runtime);
    }
}

void ebb_tier_let_go(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    give_notice(runtime, block, EBB_NOTICE_LET_GO);
}

void ebb_tier_changed(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    give_notice(runtime, block, EBB_NOTICE_CHANGED);
}

void ebb_tier_release(ebb_tier_runtime *runtime, ebb_tier_hold *hold) {
    give_notice(runtime, hold, EBB_NOTICE_RELEASE);
}

void ebb_tier_forget(ebb_tier_runtime *runtime, ebb_tier_saved *saved) {
    give_notice(runtime, saved, EBB_NOTICE_FORGET);
}

void ebb_tier_drop_update(ebb_tier_runtime *runtime, ebb_tier_update *update) {
    give_notice(runtime, update, EBB_NOTICE_DROP_UPDATE);
}

void ebb_tier_drop(ebb_tier_runtime *runtime, ebb_tier_block *block) {
    give_notice(runtime, block, EBB_NOTICE_DROP);
}

bool ebb_tier_lock(ebb_tier_runtime *runtime) {
    pthread_mutex_lock(&runtime->lock);
    hear_all(runtime);
    return !ebb_tier_has_failed(runtime);
}

ebb_status ebb_tier_unlock(ebb_tier_runtime *runtime) {
    /* Raised last, since a callback may set a message of its own. */
    ebb_error error;
    error.status = EBB_OK;
    if (ebb_tier_has_failed(runtime)) {
        error = ebb_tier_is_broken(runtime) ? runtime->driver_error : runtime->error;
        runtime->error.status = EBB_OK;
    }
    ebb_tier_unlock_quietly(runtime);
    return ebb_error_raise(&error);
}

bool ebb_tier_enter(ebb_tier_runtime *runtime, ebb_device_stream stream) {
    if (!ebb_tier_lock(runtime)) {
        return false;
    }
    runtime->stream = stream;
    ebb_tier_end_stretch(runtime);
    if (!ebb_tier_is_inside(runtime)) {
        ebb_tier_distrust_copies(runtime);
    }
    ebb_tier_collect(runtime);
    (void)ebb_tier_bury(runtime, false);
    return !ebb_tier_has_failed(runtime);
}

/* A fetch that cannot end, as from a damaged disk, would hold its memory and fail every call. */
static void give_up_fetches(ebb_tier_runtime *runtime) {
    for (ebb_link *link = runtime->receiving.first, *next = NULL; link; link = next) {
        next = link->next;
        ebb_tier_give_up_fetch(runtime, EBB_ITEM(link, ebb_tier_piece, queue_link));
    }
}

void ebb_tier_conclude(ebb_tier_runtime *runtime) {
    if (runtime->error.status != EBB_OK) {
        give_up_fetches(runtime);
    }
    if (!ebb_tier_is_inside(runtime)) {
        ebb_tier_settle(runtime);
    }
    ebb_tier_reserve(runtime, runtime->budget.headroom_bytes);
    ebb_tier_begin_stretch(runtime);
}

ebb_status ebb_tier_leave(ebb_tier_runtime *runtime) {
    ebb_tier_conclude(runtime);
    return ebb_tier_unlock(runtime);
}
