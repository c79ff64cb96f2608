/* What RAM does for the scheduler: its side of sched/memory.h. */
#include "memory/ram/internal.h"

static ebb_chunk *chunk_of(const ebb_piece *piece) {
    return (ebb_chunk *)piece;
}

static ebb_piece_state state(const ebb_piece *piece) {
    static const ebb_piece_state STATES[] = {[EBB_BLANK] = EBB_PIECE_BLANK,
                                             [EBB_RESIDENT] = EBB_PIECE_CHANGED,
                                             [EBB_WRITING] = EBB_PIECE_COPYING,
                                             [EBB_ABSENT] = EBB_PIECE_ABSENT,
                                             [EBB_FETCHING] = EBB_PIECE_ARRIVING};
    const ebb_chunk *chunk = chunk_of(piece);
    return ebb_chunk_is_clean(chunk) ? EBB_PIECE_COPIED : STATES[chunk->state];
}

static void start_copy(ebb_sched *sched, ebb_piece *piece) {
    ebb_ram *ram = ebb_ram_of(sched);
    if (ebb_sched_ok(sched, ebb_store_start_write(&ram->store, chunk_of(piece)))) {
        ebb_sum_before_writing(ram, chunk_of(piece)); /* under the trap, so of the same contents */
    }
}

static void finish_copy(ebb_sched *sched, ebb_piece *piece) {
    ebb_ram *ram = ebb_ram_of(sched);
    ebb_defer(ram, ebb_store_finish_write(&ram->store, chunk_of(piece)));
}

static void release(ebb_sched *sched, ebb_piece *piece) {
    ebb_ram *ram = ebb_ram_of(sched);
    ebb_defer(ram, ebb_store_release(&ram->store, chunk_of(piece)));
}

static ebb_status take_memory(ebb_store *store, ebb_chunk *chunk) {
    if (chunk->state == EBB_BLANK) {
        ebb_store_populate(store, chunk);
    }
    return chunk->state == EBB_ABSENT ? ebb_store_start_fetch(store, chunk) : EBB_OK;
}

static bool start_fetch(ebb_sched *sched, ebb_piece *piece, bool needed) {
    (void)needed; /* the disk queue is first in, first out */
    ebb_ram *ram = ebb_ram_of(sched);
    ebb_defer(ram, take_memory(&ram->store, chunk_of(piece)));
    return true;
}

/* A fetch that could not start is tried again, so that any thread hears of the failure. */
static ebb_status finish_fetch(ebb_sched *sched, ebb_piece *piece, bool write) {
    ebb_store *store = &ebb_ram_of(sched)->store;
    ebb_chunk *chunk = chunk_of(piece);
    if (!piece->block->movable) {
        return EBB_OK;
    }
    EBB_TRY(take_memory(store, chunk));
    bool is_awaited = chunk->state == EBB_FETCHING;
    EBB_TRY(is_awaited ? ebb_store_finish_fetch(store, chunk) : EBB_OK);
    if (write && chunk->state == EBB_WRITING) {
        finish_copy(sched, piece);
    }
    if (chunk->state == EBB_RESIDENT) {
        ebb_os_trap_clear(&chunk->trap);
    }
    ebb_chunk_note_held(chunk);
    if (write) {
        ebb_chunk_note_changed(chunk);
    }
    ebb_sched_requeue(sched, piece);
    if (is_awaited && ebb_sched_on_model_thread(sched) && ebb_sched_is_inside(sched)) {
        ebb_sched_keep_moving(sched);
    }
    return EBB_OK;
}

static void cancel_fetch(ebb_sched *sched, ebb_piece *piece, bool wait) {
    ebb_store *store = &ebb_ram_of(sched)->store;
    if (wait || ebb_queue_done(store->queue, chunk_of(piece)->ticket)) {
        ebb_store_abort_transfer(store, chunk_of(piece));
    }
}

static void collect(ebb_sched *sched) {
    const ebb_store *store = &ebb_ram_of(sched)->store;
    ebb_chunk *chunk = NULL;
    while ((chunk = EBB_ITEM(store->writes.first, ebb_chunk, write_link)) &&
           ebb_queue_done(store->queue, chunk->ticket)) {
        finish_copy(sched, &chunk->base);
    }
}

/* Waits for the writes of live chunks, and clears their traps. */
void ebb_ram_settle(ebb_sched *sched) {
    ebb_ram *ram = ebb_ram_of(sched);
    EBB_EACH (ebb_chunk, chunk, ram->store.writes, write_link) {
        if (ebb_is_live(chunk->base.block) && chunk->base.queue != EBB_QUEUE_NONE) {
            finish_copy(sched, &chunk->base);
        }
    }
    ebb_os_trap_clear_all();
    ebb_wake_sweeper(ram);
}

static void before_unlock(ebb_sched *sched) {
    ebb_store_dispatch(&ebb_ram_of(sched)->store);
}

static void observe(ebb_sched *sched) {
    ebb_observe(ebb_ram_of(sched), 0);
}

static void leave(ebb_sched *sched) {
    ebb_note_usage(ebb_ram_of(sched));
}

/* With no budget, a batch spares the kernel's threads a meeting after each small task. */
static size_t batch_bytes(const ebb_sched *sched) {
    return sched->is_open ? 0 : 32 * EBB_MIB;
}

/* Other threads may allocate while the kernel runs. */
static bool finish_batch(ebb_sched *sched, ebb_slice *batch, bool held, ebb_error *error) {
    if (!held) {
        return false;
    }
    EBB_EACH_SLICE (slice, batch) {
        for (size_t i = 0; i < EBB_MOST_OPERANDS; i++) {
            slice->at[i] = ebb_slice_address(slice, i);
        }
    }
    leave(sched);
    (void)ebb_sched_unlock(sched, EBB_OK);
    ebb_error_keep(error, batch->job->task.apply(batch));
    ebb_sched_lock(sched);
    return error->status == EBB_OK;
}

const ebb_memory ebb_ram_table = {.level = EBB_IN_RAM,
                                  .has_model_thread = true,
                                  .leave = leave,
                                  .settle = ebb_ram_settle,
                                  .before_unlock = before_unlock,
                                  .explain = ebb_ram_explain,
                                  .observe = observe,
                                  .occupancy = ebb_ram_occupancy,
                                  .check_budget = ebb_ram_check_budget,
                                  .time_point = ebb_ram_time_point,
                                  .end_step = ebb_ram_end_step,
                                  .describe = ebb_ram_describe,
                                  .report = ebb_ram_report,
                                  .find = ebb_ram_find,
                                  .check_saved = ebb_ram_check_saved,
                                  .count = ebb_ram_count,
                                  .retire = ebb_ram_retire,
                                  .destroy = ebb_ram_destroy_block,
                                  .state = state,
                                  .start_copy = start_copy,
                                  .finish_copy = finish_copy,
                                  .release = release,
                                  .start_fetch = start_fetch,
                                  .finish_fetch = finish_fetch,
                                  .cancel_fetch = cancel_fetch,
                                  .collect = collect,
                                  .batch_bytes = batch_bytes,
                                  .finish_batch = finish_batch};
