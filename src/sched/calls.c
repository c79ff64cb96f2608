/* The lock, and the notices that get past it. A notice is pushed on a stack, and heard by whoever
 * has the lock. */
#include "base/interrupt.h"
#include "sched/internal.h"

static void hear(ebb_sched *sched, ebb_notice *notice) {
    unsigned kinds = atomic_exchange(&notice->kinds, 0);
    if (kinds == EBB_END_HOLD) {
        ebb_sched_end_hold(sched, (ebb_hold *)notice);
    } else if (kinds == EBB_DROP_SAVED) {
        ebb_drop_saved(sched, (ebb_saved *)notice);
    } else if (kinds == EBB_DROP_JOB) {
        ebb_drop_job(sched, (ebb_job *)notice);
    } else {
        ebb_hear_about_block(sched, (ebb_block *)notice, kinds);
    }
}

static void hear_all(ebb_sched *sched) {
    ebb_notice *oldest = NULL;
    for (ebb_notice *notice = atomic_exchange(&sched->inbox, NULL), *next = NULL; notice;
         notice = next) {
        next = notice->next;
        notice->next = oldest;
        oldest = notice;
    }
    for (ebb_notice *next = NULL; oldest; oldest = next) {
        next = oldest->next;
        hear(sched, oldest);
    }
}

void ebb_sched_notify(ebb_sched *sched, ebb_notice_kind kind, void *subject) {
    ebb_notice *notice = subject;
    if (!notice) {
        return;
    }
    if (atomic_fetch_or(&notice->kinds, kind) == 0) {
        notice->next = atomic_load(&sched->inbox);
        while (!atomic_compare_exchange_weak(&sched->inbox, &notice->next, notice)) {
        }
    }
    if (pthread_mutex_trylock(&sched->lock) == 0) {
        (void)ebb_sched_unlock(sched, EBB_OK);
    }
}

void ebb_sched_lock(ebb_sched *sched) {
    pthread_mutex_lock(&sched->lock);
    hear_all(sched);
}

/* The message is put aside, since a callback may set one of its own. */
ebb_status ebb_sched_unlock(ebb_sched *sched, ebb_status status) {
    ebb_error error;
    error.status = EBB_OK;
    ebb_error_keep(&error, status);
    do {
        hear_all(sched);
        sched->memory->before_unlock(sched);
        pthread_mutex_unlock(&sched->lock);
    } while (atomic_load(&sched->inbox) && pthread_mutex_trylock(&sched->lock) == 0);
    return ebb_error_raise(&error);
}

ebb_status ebb_sched_raise(ebb_sched *sched) {
    if (sched->lasting_error.status != EBB_OK) {
        sched->error = sched->lasting_error;
    }
    ebb_status status = ebb_error_raise(&sched->error);
    EBB_TELL_MEMORY(explain, sched, status);
    return status;
}

bool ebb_begin_call(ebb_sched *sched, void *stream) {
    sched->stream = stream;
    if (!ebb_must_stop(sched)) {
        EBB_TELL_MEMORY(enter, sched);
    }
    return !ebb_must_stop(sched);
}

static void conclude(ebb_sched *sched) {
    if (!ebb_sched_is_inside(sched)) {
        sched->memory->settle(sched);
    }
    EBB_TELL_MEMORY(leave, sched);
}

ebb_status ebb_end_call(ebb_sched *sched, ebb_status status) {
    ebb_error own;
    own.status = EBB_OK;
    ebb_error_keep(&own, status);
    conclude(sched);
    return status == EBB_OK && ebb_must_stop(sched) ? ebb_sched_raise(sched)
                                                    : ebb_error_raise(&own);
}

bool ebb_sched_enter(ebb_sched *sched, void *stream) {
    ebb_sched_lock(sched);
    return ebb_begin_call(sched, stream);
}

ebb_status ebb_sched_leave(ebb_sched *sched, ebb_status status) {
    return ebb_sched_unlock(sched, ebb_end_call(sched, status));
}

/* Not with a failure in hand, which a signal handler's own call would take for its own. */
ebb_status ebb_sched_heed_interrupt(ebb_sched *sched) {
    if (ebb_must_stop(sched) || !ebb_watch_is_due()) {
        return EBB_OK;
    }
    uint64_t era = sched->era;
    void *stream = sched->stream;
    conclude(sched);
    (void)ebb_sched_unlock(sched, EBB_OK);
    ebb_status status = ebb_watch_ask();
    (void)ebb_sched_enter(sched, stream);
    if (status == EBB_OK && sched->era != era) {
        return ebb_fail(EBB_BUSY, "a session was opened or closed in the middle of this call");
    }
    return status;
}
