#include <stdlib.h>

#include "base/interrupt.h"
#include "memory/ram/internal.h"

#define EACH_HELD_CHUNK(chunk, hold)                                                   \
    for (ebb_span *span = (hold)->spans; span < (hold)->spans + (hold)->count; span++) \
        for (ebb_chunk * (chunk) = span->first; (chunk) < span->end; (chunk)++)

ebb_status ebb_hold_create(size_t count, ebb_hold **hold) {
    *hold = calloc(1, sizeof **hold + count * sizeof(ebb_span));
    return *hold ? EBB_OK : ebb_out_of_memory("a hold");
}

void ebb_hold_add(ebb_runtime *runtime, ebb_hold *hold, ebb_span span, bool write) {
    if (!span.block) {
        return;
    }
    span.write = write;
    hold->spans[hold->count++] = span;
    span.block->references++;
    bool recorded = span.block->movable && ebb_is_driver(runtime) && ebb_is_recording(runtime);
    for (ebb_chunk *chunk = span.first; chunk < span.end; chunk++) {
        chunk->pins++;
        chunk->writers += write;
        ebb_chunk_note_held(chunk);
        if (recorded) {
            ebb_recorder_open_use(&runtime->session.recorder, chunk,
                                  write ? EBB_ACCESS_WRITE : EBB_ACCESS_READ);
        }
        ebb_reshelve(runtime, chunk);
    }
}

bool ebb_hold_request(ebb_runtime *runtime, ebb_hold *hold) {
    ebb_session *session = &runtime->session;
    bool missed = false;
    EACH_HELD_CHUNK (chunk, hold) {
        if (chunk->state == EBB_ABSENT && ebb_heed_interrupt(runtime) != EBB_OK) {
            return false; /* waiting for the hold will say so */
        }
        if (chunk->state == EBB_ABSENT && chunk->block->movable) {
            (void)ebb_make_room(runtime, chunk->size_bytes, EBB_REACH_ALL);
            ebb_defer(runtime, ebb_store_start_fetch(&runtime->store, chunk));
            session->missed_bytes += chunk->called ? 0 : chunk->size_bytes;
            missed |= !chunk->called;
        }
        chunk->called = false;
    }
    return ebb_is_driver(runtime) && (missed || !session->guide.on_course);
}

static ebb_status bring_in(ebb_runtime *runtime, ebb_chunk *chunk, bool write) {
    ebb_store *store = &runtime->store;
    if (chunk->state == EBB_BLANK) {
        (void)ebb_make_room(runtime, chunk->size_bytes, EBB_REACH_ALL);
        ebb_store_populate(store, chunk);
    }
    if (chunk->state == EBB_ABSENT) {
        EBB_TRY(ebb_store_start_fetch(store, chunk));
    }
    if (chunk->state == EBB_FETCHING) {
        EBB_TRY(ebb_store_finish_fetch(store, chunk));
    }
    if (write && chunk->state == EBB_WRITING) {
        ebb_finish_write(runtime, chunk);
    }
    if (chunk->state == EBB_RESIDENT) {
        ebb_os_trap_clear(&chunk->trap);
    }
    if (write) {
        ebb_chunk_note_changed(chunk);
    }
    return EBB_OK;
}

static ebb_status bring_all_in(ebb_runtime *runtime, ebb_hold *hold) {
    bool drives = ebb_is_driver(runtime) && ebb_is_inside(runtime);
    if (drives) {
        ebb_keep_moving(runtime);
    }
    EACH_HELD_CHUNK (chunk, hold) {
        if (!ebb_chunk_is_resident(chunk)) {
            EBB_TRY(ebb_heed_interrupt(runtime));
        }
        bool awaited = chunk->state == EBB_FETCHING;
        if (chunk->block->movable) {
            EBB_TRY(bring_in(runtime, chunk, span->write));
        }
        if (drives && awaited) {
            ebb_keep_moving(runtime);
        }
    }
    ebb_note_usage(runtime);
    return ebb_is_driver(runtime) ? ebb_raise_deferred(runtime) : EBB_OK;
}

ebb_status ebb_hold_await(ebb_runtime *runtime, ebb_hold **hold) {
    ebb_status status = ebb_watch_status();
    if (status == EBB_OK && ebb_is_open(runtime)) {
        status = bring_all_in(runtime, *hold);
    }
    if (status != EBB_OK || (*hold)->count == 0) {
        ebb_hold_release(runtime, *hold);
        *hold = NULL;
    }
    return status;
}

void ebb_hold_release(ebb_runtime *runtime, ebb_hold *hold) {
    if (!hold) {
        return;
    }
    EACH_HELD_CHUNK (chunk, hold) {
        chunk->writers -= span->write;
        if (--chunk->pins == 0) {
            ebb_recorder_close_use(&runtime->session.recorder, chunk);
            ebb_reshelve(runtime, chunk);
        }
    }
    for (size_t i = 0; i < hold->count; i++) {
        ebb_drop_reference(runtime, hold->spans[i].block);
    }
    free(hold);
}

void ebb_runtime_release(ebb_runtime *runtime, ebb_hold *hold) {
    ebb_lock(runtime);
    ebb_hold_release(runtime, hold);
    (void)ebb_unlock(runtime, EBB_OK);
}

bool ebb_runtime_is_crowded(ebb_runtime *runtime) {
    ebb_lock(runtime);
    size_t held_bytes = runtime->session.shelf_bytes[EBB_SHELF_FIXED];
    size_t share_bytes = runtime->store.pages.limit_bytes / 4;
    bool crowded = ebb_is_pressed(runtime) && held_bytes > share_bytes;
    (void)ebb_unlock(runtime, EBB_OK);
    return crowded;
}
