/* Opening, closing and forking the runtime, and its report. */
#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/interrupt.h"
#include "memory/ram/internal.h"
#include "os/capacity.h"
#include "os/memory.h"

/* Each resident chunk is a mapping: chunks grow with the budget to stay within this many. */
enum {
    MOST_CHUNKS_IN_BUDGET = 8192
};

/* Closing fetches this much at a time. */
#define CLOSING_BATCH_BYTES (2 * EBB_STRIPE_BYTES)

static size_t chunk_bytes_for(size_t budget_bytes) {
    size_t chunk_bytes = EBB_HUGE_PAGE_BYTES;
    while (chunk_bytes < EBB_STRIPE_BYTES && budget_bytes / chunk_bytes > MOST_CHUNKS_IN_BUDGET) {
        chunk_bytes *= 2;
    }
    return chunk_bytes;
}

/* One operator may page in library code, and take a math library's scratch space on each thread.
 * On Intel's processors MKL takes more than this margin at first, and then keeps it. */
static void set_default_margins(ebb_budget *budget) {
    size_t threads = 1;
#ifdef _OPENMP
    threads = (size_t)omp_get_max_threads();
#endif
    budget->margin_bytes = (24 + 4 * threads) * EBB_MIB;
    budget->first_step_bytes = 12 * threads * EBB_MIB;
}

ebb_status ebb_runtime_create(ebb_runtime **runtime) {
    *runtime = calloc(1, sizeof **runtime);
    if (!*runtime) {
        return ebb_out_of_memory("the runtime");
    }
    pthread_mutex_init(&(*runtime)->lock, NULL);
    ebb_init_sweeper(*runtime);
    return EBB_OK;
}

void ebb_runtime_destroy(ebb_runtime *runtime) {
    ebb_map_free(&runtime->store.by_address);
    pthread_cond_destroy(&runtime->sweeper.wake);
    pthread_mutex_destroy(&runtime->lock);
    free(runtime);
}

static ebb_status open_session(ebb_runtime *runtime, const ebb_session_options *options) {
    if (ebb_is_open(runtime)) {
        return ebb_fail(EBB_BUSY, "a session is already open in this process: close it first");
    }
    EBB_TRY(ebb_store_open(&runtime->store, options->disk, chunk_bytes_for(options->budget_bytes)));
    ebb_status status = ebb_start_sweeper(runtime);
    if (status != EBB_OK) {
        (void)ebb_store_close(&runtime->store, 0);
        return status;
    }
    runtime->session = (ebb_session){.budget = {.total_bytes = options->budget_bytes,
                                                .margin_bytes = options->margin_bytes,
                                                .most_runs = ebb_os_mapping_limit() / 2},
                                     .policy = {EBB_PLANNED, EBB_PLANNED},
                                     .driver = pthread_self()};
    if (options->margin_bytes == SIZE_MAX) {
        set_default_margins(&runtime->session.budget);
    }
    ebb_observe(runtime, 0);
    return EBB_OK;
}

ebb_status ebb_runtime_open(ebb_runtime *runtime, const ebb_session_options *options) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, open_session(runtime, options));
}

static ebb_report current_report(const ebb_runtime *runtime) {
    const ebb_session *session = &runtime->session;
    const ebb_budget *budget = &session->budget;
    ebb_queue_info disk = {.struct_size = sizeof disk};
    (void)ebb_queue_describe(runtime->store.queue, &disk);
    ebb_report report = {.budget_bytes = budget->total_bytes,
                         .peak_bytes = budget->peak_bytes,
                         .needed_bytes = budget->need_peak_bytes
                                             ? ebb_workable_budget(budget, budget->need_peak_bytes)
                                             : 0,
                         .swap_bytes = runtime->store.space.reserved_bytes,
                         .steps = session->steps,
                         .stall_ns = runtime->store.stall_ns,
                         .missed_bytes = session->missed_bytes,
                         .stray_overshoots = budget->stray_overshoots,
                         .planned = session->guide.exists,
                         .swap_in_memory = disk.in_memory};
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        report.roles[role] = runtime->store.roles[role];
    }
    return report;
}

void ebb_runtime_report(ebb_runtime *runtime, ebb_report *report) {
    ebb_lock(runtime);
    *report = (ebb_report){0};
    if (ebb_is_open(runtime)) {
        ebb_observe(runtime, 0);
        *report = current_report(runtime);
    }
    (void)ebb_unlock(runtime, EBB_OK);
}

/* Leaves the blocks with no trace of the session. No transfer is under way. */
static void forget_session(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    ebb_hold_release(runtime, session->brief_hold);
    EBB_EACH_BLOCK (block, &runtime->store) {
        block->name = 0;
        block->loose = false;
        EBB_EACH_CHUNK (chunk, block) {
            chunk->shelf = EBB_SHELF_NONE;
            chunk->open_use = 0;
        }
    }
    ebb_map_free(&session->block_by_name);
    ebb_recorder_free(&session->recorder);
    ebb_recorder_free(&session->previous);
    ebb_plan_free(&session->guide.plan);
    *session = (ebb_session){0};
}

/* What fails here is tried once more when the store closes, which reports it. */
static ebb_status fetch_in_batches(ebb_runtime *runtime, ebb_block *block) {
    size_t batch = CLOSING_BATCH_BYTES / block->chunk_bytes;
    for (size_t first = 0; first < block->chunk_count; first += batch) {
        EBB_TRY(ebb_heed_interrupt(runtime));
        (void)ebb_store_fetch_now(&runtime->store, block->chunks + first,
                                  ebb_min(batch, block->chunk_count - first));
    }
    return EBB_OK;
}

/* The long part of closing, which can be interrupted. Other threads may then make and free blocks,
 * so a reference keeps the one at hand in the list. */
static ebb_status fetch_what_fits(ebb_runtime *runtime, size_t *spare_bytes) {
    ebb_status status = EBB_OK;
    for (ebb_link *link = runtime->store.blocks.first; link && status == EBB_OK;) {
        ebb_block *block = EBB_ITEM(link, ebb_block, link);
        size_t absent_bytes = ebb_block_absent_bytes(block);
        bool in_use = !block->stranded && (block->owned || block->references > 0);
        if (!in_use || absent_bytes == 0 || absent_bytes > *spare_bytes) {
            link = link->next;
            continue;
        }
        block->references++;
        status = fetch_in_batches(runtime, block);
        *spare_bytes -= ebb_excess(absent_bytes, ebb_block_absent_bytes(block));
        link = link->next;
        ebb_drop_reference(runtime, block);
    }
    return status;
}

static ebb_status close_session(ebb_runtime *runtime) {
    size_t spare_bytes = ebb_os_capacity("").available_bytes / 2;
    ebb_error error = {0};
    ebb_stop_traffic(runtime);
    ebb_error_keep(&error, fetch_what_fits(runtime, &spare_bytes));
    if (ebb_is_open(runtime)) {
        ebb_stop_traffic(runtime);
        forget_session(runtime);
        spare_bytes = error.status == EBB_OK ? spare_bytes : 0;
        ebb_error_keep(&error, ebb_store_close(&runtime->store, spare_bytes));
        ebb_stop_sweeper(runtime);
    }
    return ebb_error_raise(&error);
}

ebb_status ebb_runtime_close(ebb_runtime *runtime) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, ebb_is_open(runtime) ? close_session(runtime) : EBB_OK);
}

ebb_status ebb_heed_interrupt(ebb_runtime *runtime) {
    if (!ebb_watch_is_due()) {
        return EBB_OK;
    }
    const ebb_queue *queue = runtime->store.queue;
    (void)ebb_unlock(runtime, EBB_OK);
    ebb_status status = ebb_watch_ask();
    ebb_lock(runtime);
    if (status == EBB_OK && runtime->store.queue != queue) {
        return ebb_fail(EBB_BUSY, "a session was opened or closed in the middle of this call");
    }
    return status;
}

void ebb_runtime_set_policy(ebb_runtime *runtime, ebb_policy policy) {
    ebb_lock(runtime);
    runtime->session.policy = policy;
    runtime->session.state_placed = false;
    (void)ebb_unlock(runtime, EBB_OK);
}

void ebb_runtime_before_fork(ebb_runtime *runtime) {
    ebb_lock(runtime);
    if (ebb_is_open(runtime)) {
        ebb_stop_traffic(runtime);
    }
    ebb_defer(runtime, ebb_store_before_fork(&runtime->store));
}

void ebb_runtime_after_fork(ebb_runtime *runtime) {
    ebb_store_after_fork(&runtime->store);
    ebb_wake_sweeper(runtime);
    (void)ebb_unlock(runtime, EBB_OK);
}

void ebb_runtime_in_forked_child(ebb_runtime *runtime) {
    ebb_init_sweeper(runtime);
    if (ebb_is_open(runtime)) {
        forget_session(runtime);
    }
    ebb_store_in_forked_child(&runtime->store);
    (void)ebb_unlock(runtime, EBB_OK);
}
