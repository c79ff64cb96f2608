#include "memory/ram/internal.h"

/* When room must be made at once, this much more is written, to keep the disk busy. */
#define WRITE_BATCH_BYTES (16 * EBB_MIB)
#define LEAST_LOAN_BYTES (2 * WRITE_BATCH_BYTES)

static ebb_chunk *shelved(ebb_link *link) {
    return EBB_ITEM(link, ebb_chunk, shelf_link);
}

static ebb_chunk *oldest_write(const ebb_runtime *runtime) {
    return EBB_ITEM(runtime->store.writes.first, ebb_chunk, write_link);
}

static void shelve(ebb_runtime *runtime, ebb_chunk *chunk, ebb_shelf shelf) {
    ebb_session *session = &runtime->session;
    if (chunk->shelf != EBB_SHELF_NONE) {
        ebb_list_remove(&session->shelves[chunk->shelf], &chunk->shelf_link);
        session->shelf_bytes[chunk->shelf] -= chunk->size_bytes;
    }
    chunk->shelf = shelf;
    if (shelf != EBB_SHELF_NONE) {
        ebb_list_append(&session->shelves[shelf], &chunk->shelf_link);
        session->shelf_bytes[shelf] += chunk->size_bytes;
    }
}

void ebb_reshelve(ebb_runtime *runtime, ebb_chunk *chunk) {
    const ebb_block *block = chunk->block;
    ebb_shelf shelf = EBB_SHELF_NONE;
    if (!block->movable || (!block->owned && block->references == 0)) {
        shelf = EBB_SHELF_NONE;
    } else if (chunk->pins > 0 || chunk->placement == EBB_PLACE_KEEP) {
        shelf = EBB_SHELF_FIXED;
    } else if (ebb_chunk_is_resident(chunk)) {
        shelf = chunk->placement == EBB_PLACE_OFFLOAD ? EBB_SHELF_DUE : EBB_SHELF_IDLE;
    } else if (chunk->state == EBB_FETCHING) {
        shelf = EBB_SHELF_ARRIVING;
    }
    shelve(runtime, chunk, shelf);
}

void ebb_write_out(ebb_runtime *runtime, ebb_chunk *chunk) {
    if (chunk->shelf != EBB_SHELF_NONE && ebb_chunk_is_dirty(chunk) && chunk->writers == 0 &&
        !ebb_has_failed(runtime)) {
        ebb_defer(runtime, ebb_store_start_write(&runtime->store, chunk));
        if (chunk->state == EBB_WRITING) {
            ebb_sum_before_writing(runtime, chunk); /* under the trap, so of the same contents */
        }
    }
}

void ebb_send_away(ebb_runtime *runtime, ebb_chunk *chunk) {
    if (chunk->shelf == EBB_SHELF_WANTED) {
        shelve(runtime, chunk, EBB_SHELF_NONE);
    }
    chunk->called = false;
    if (chunk->shelf != EBB_SHELF_IDLE && chunk->shelf != EBB_SHELF_DUE) {
        return;
    }
    ebb_write_out(runtime, chunk);
    if (chunk->state == EBB_WRITING) {
        shelve(runtime, chunk, EBB_SHELF_LEAVING);
    } else if (ebb_chunk_is_clean(chunk)) {
        shelve(runtime, chunk, EBB_SHELF_SPARE);
    }
}

void ebb_call_back(ebb_runtime *runtime, ebb_chunk *chunk) {
    if (!chunk->block->movable) {
        return;
    }
    chunk->called = chunk->state == EBB_ABSENT;
    if (chunk->shelf == EBB_SHELF_NONE && chunk->state == EBB_ABSENT) {
        shelve(runtime, chunk, EBB_SHELF_WANTED);
    } else if (chunk->shelf != EBB_SHELF_FIXED && ebb_chunk_is_resident(chunk)) {
        shelve(runtime, chunk, EBB_SHELF_IDLE);
    }
}

void ebb_finish_write(ebb_runtime *runtime, ebb_chunk *chunk) {
    ebb_defer(runtime, ebb_store_finish_write(&runtime->store, chunk));
    if (chunk->shelf == EBB_SHELF_LEAVING) {
        shelve(runtime, chunk, ebb_chunk_is_clean(chunk) ? EBB_SHELF_SPARE : EBB_SHELF_IDLE);
    }
}

static void collect_writes(ebb_runtime *runtime) {
    ebb_chunk *chunk = NULL;
    while ((chunk = oldest_write(runtime)) && ebb_queue_done(runtime->store.queue, chunk->ticket)) {
        ebb_finish_write(runtime, chunk);
    }
    (void)ebb_bury(runtime, false);
}

static ebb_chunk *first_in_reach(const ebb_runtime *runtime, ebb_shelf shelf, ebb_reach reach) {
    ebb_chunk *chunk = shelved(runtime->session.shelves[shelf].first);
    while (chunk && reach != EBB_REACH_ALL && ebb_block_is_live(chunk->block)) {
        chunk = shelved(chunk->shelf_link.next);
    }
    return chunk;
}

static void release(ebb_runtime *runtime, ebb_chunk *chunk) {
    ebb_status status = ebb_store_release(&runtime->store, chunk);
    ebb_defer(runtime, status);
    ebb_reshelve(runtime, chunk);
    if (chunk->called && chunk->state == EBB_ABSENT) {
        ebb_call_back(runtime, chunk);
    } else if (status == EBB_OK) {
        ebb_send_away(runtime, chunk); /* again, if it had changed */
    }
}

static bool fits(const ebb_runtime *runtime, size_t size_bytes) {
    const ebb_pages *pages = &runtime->store.pages;
    return ebb_pages_used_bytes(pages) + size_bytes <= pages->limit_bytes;
}

static bool take_spare_room(ebb_runtime *runtime, size_t size_bytes, ebb_reach reach) {
    ebb_chunk *chunk = NULL;
    while (!fits(runtime, size_bytes) &&
           (chunk = first_in_reach(runtime, EBB_SHELF_SPARE, reach))) {
        release(runtime, chunk);
    }
    return fits(runtime, size_bytes);
}

static size_t outbound_bytes(const ebb_runtime *runtime) {
    return runtime->session.shelf_bytes[EBB_SHELF_LEAVING] +
           runtime->session.shelf_bytes[EBB_SHELF_SPARE];
}

/* A chunk that the plan counts on only lends its room, and comes back when there is some. But a
 * step that needs much more room than planned would evict and fetch the same chunks again and
 * again. */
static bool lend(ebb_runtime *runtime, const ebb_chunk *chunk) {
    ebb_session *session = &runtime->session;
    size_t most_bytes = ebb_max(runtime->store.pages.limit_bytes / 16, LEAST_LOAN_BYTES);
    bool lends = session->guide.on_course && session->lent_bytes < most_bytes;
    session->lent_bytes += lends ? chunk->size_bytes : 0;
    return lends;
}

/* Sends away the chunks that have lain longest, until so much more is on its way. */
static bool send_oldest(ebb_runtime *runtime, ebb_shelf shelf, size_t size_bytes, ebb_reach reach) {
    size_t sent_bytes = 0;
    ebb_chunk *chunk = NULL;
    while (sent_bytes < size_bytes && !ebb_has_failed(runtime) &&
           (chunk = first_in_reach(runtime, shelf, reach))) {
        ebb_send_away(runtime, chunk);
        chunk->called = shelf == EBB_SHELF_IDLE && lend(runtime, chunk);
        sent_bytes += chunk->size_bytes;
    }
    return sent_bytes > 0;
}

static bool give_up_a_fetch(ebb_runtime *runtime) {
    ebb_chunk *chunk = shelved(runtime->session.shelves[EBB_SHELF_ARRIVING].last);
    if (chunk) {
        ebb_store_abort_transfer(&runtime->store, chunk);
        ebb_reshelve(runtime, chunk);
        if (lend(runtime, chunk)) {
            ebb_call_back(runtime, chunk);
        }
    }
    return chunk != NULL;
}

/* One move towards more room, the cheapest first. False when none is left. */
static bool work_for_room(ebb_runtime *runtime, size_t size_bytes, ebb_reach reach) {
    ebb_chunk *leaving = first_in_reach(runtime, EBB_SHELF_LEAVING, reach);
    if (leaving) {
        ebb_finish_write(runtime, leaving);
        return true;
    }
    const ebb_pages *pages = &runtime->store.pages;
    size_t lacking_bytes = ebb_pages_used_bytes(pages) + size_bytes - pages->limit_bytes;
    size_t batch_bytes = lacking_bytes + ebb_min(WRITE_BATCH_BYTES, pages->limit_bytes / 16);
    return ebb_bury(runtime, true) || send_oldest(runtime, EBB_SHELF_DUE, batch_bytes, reach) ||
           send_oldest(runtime, EBB_SHELF_IDLE, batch_bytes, reach) || give_up_a_fetch(runtime);
}

/* Another thread may never stop writing to the chunks that are left. Each gets a few tries. */
static bool is_in_vain(const ebb_runtime *runtime, uint64_t spoiled_bytes) {
    const size_t *shelf_bytes = runtime->session.shelf_bytes;
    return spoiled_bytes >
           3 * (shelf_bytes[EBB_SHELF_IDLE] + shelf_bytes[EBB_SHELF_DUE] + outbound_bytes(runtime));
}

bool ebb_make_room(ebb_runtime *runtime, size_t size_bytes, ebb_reach reach) {
    if (fits(runtime, size_bytes)) {
        return true;
    }
    runtime->session.budget.pressed_until_step = runtime->session.steps + 2;
    collect_writes(runtime);
    uint64_t spoiled_before = runtime->store.spoiled_bytes;
    size_t used_bytes = SIZE_MAX;
    bool possible = true;
    while (possible && !take_spare_room(runtime, size_bytes, reach)) {
        if (ebb_pages_used_bytes(&runtime->store.pages) < used_bytes) {
            used_bytes = ebb_pages_used_bytes(&runtime->store.pages);
            spoiled_before = runtime->store.spoiled_bytes;
        }
        possible = !is_in_vain(runtime, runtime->store.spoiled_bytes - spoiled_before) &&
                   work_for_room(runtime, size_bytes, reach);
    }
    if (!ebb_is_inside(runtime)) {
        ebb_settle(runtime);
    }
    return possible;
}

/* What leaves by policy leaves for real, even if nobody wants its room. */
static void release_offloaded(ebb_runtime *runtime) {
    ebb_chunk *chunk = shelved(runtime->session.shelves[EBB_SHELF_SPARE].first);
    for (ebb_chunk *next = NULL; chunk; chunk = next) {
        next = shelved(chunk->shelf_link.next);
        if (chunk->placement == EBB_PLACE_OFFLOAD) {
            release(runtime, chunk);
        }
    }
}

static void start_wanted_fetches(ebb_runtime *runtime) {
    ebb_chunk *chunk = NULL;
    while (!ebb_has_failed(runtime) &&
           (chunk = shelved(runtime->session.shelves[EBB_SHELF_WANTED].first)) &&
           take_spare_room(runtime, chunk->size_bytes, EBB_REACH_ALL)) {
        ebb_defer(runtime, ebb_store_start_fetch(&runtime->store, chunk));
        ebb_reshelve(runtime, chunk);
    }
}

void ebb_keep_moving(ebb_runtime *runtime) {
    const ebb_session *session = &runtime->session;
    collect_writes(runtime);
    if (session->offloads) {
        (void)send_oldest(runtime, EBB_SHELF_DUE, SIZE_MAX, EBB_REACH_ALL);
        release_offloaded(runtime);
    }
    if (!session->guide.on_course && ebb_is_pressed(runtime)) {
        size_t headroom_bytes = runtime->store.pages.limit_bytes / 4;
        size_t at_hand_bytes = ebb_free_bytes(runtime) + outbound_bytes(runtime);
        (void)send_oldest(runtime, EBB_SHELF_IDLE, ebb_excess(headroom_bytes, at_hand_bytes),
                          EBB_REACH_ALL);
    }
    start_wanted_fetches(runtime);
}

void ebb_settle(ebb_runtime *runtime) {
    for (ebb_chunk *chunk = oldest_write(runtime), *next = NULL; chunk; chunk = next) {
        next = EBB_ITEM(chunk->write_link.next, ebb_chunk, write_link);
        if (ebb_block_is_live(chunk->block) && chunk->shelf != EBB_SHELF_NONE) {
            ebb_finish_write(runtime, chunk);
        }
    }
    ebb_os_trap_clear_all();
    ebb_wake_sweeper(runtime);
}

void ebb_stop_traffic(ebb_runtime *runtime) {
    (void)ebb_bury(runtime, true);
    while (oldest_write(runtime)) {
        ebb_finish_write(runtime, oldest_write(runtime));
    }
    EBB_EACH_BLOCK (block, &runtime->store) {
        EBB_EACH_CHUNK (chunk, block) {
            if (chunk->state == EBB_FETCHING) {
                ebb_store_abort_transfer(&runtime->store, chunk);
                ebb_reshelve(runtime, chunk);
            }
        }
    }
}
