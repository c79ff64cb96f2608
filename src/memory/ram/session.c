/* Opening, closing and forking RAM. */
#include <stdlib.h>

#include "memory/ram/internal.h"
#include "os/capacity.h"
#include "os/memory.h"
#include "os/thread.h"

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
    size_t threads = (size_t)omp_get_max_threads();
    budget->margin_bytes = (24 + 4 * threads) * EBB_MIB;
    budget->first_step_bytes = 12 * threads * EBB_MIB;
}

ebb_status ebb_ram_available_bytes(size_t rank_count, size_t *size_bytes) {
    ebb_process process;
    ebb_usage usage = {0};
    EBB_TRY(ebb_os_process_open(&process));
    ebb_status status = ebb_os_process_usage(&process, &usage);
    ebb_os_process_close(&process);
    ebb_capacity capacity = ebb_os_capacity("");
    size_t most_bytes = ebb_capacity_per_rank(capacity, rank_count);
    size_t sharers = most_bytes < capacity.total_bytes ? rank_count : 1;
    size_t own_bytes = usage.resident_bytes - usage.file_bytes;
    *size_bytes = capacity.available_bytes == 0
                      ? most_bytes
                      : ebb_min(most_bytes, own_bytes + capacity.available_bytes / sharers);
    return status;
}

ebb_status ebb_ram_create(ebb_ram **ram) {
    *ram = calloc(1, sizeof **ram);
    if (!*ram) {
        return ebb_out_of_memory("the scheduler");
    }
    ebb_sched_init(&(*ram)->sched, &ebb_ram_table, (*ram)->store.roles);
    ebb_init_sweeper(*ram);
    return EBB_OK;
}

void ebb_ram_destroy(ebb_ram *ram) {
    ebb_map_free(&ram->store.by_address);
    pthread_cond_destroy(&ram->sweeper.wake);
    ebb_sched_destroy(&ram->sched);
    free(ram);
}

static ebb_status open_session(ebb_ram *ram, const ebb_ram_options *options) {
    if (ram->sched.is_open) {
        return ebb_fail(EBB_BUSY, "a session is already open in this process: close it first");
    }
    EBB_TRY(ebb_store_open(&ram->store, options->disk, chunk_bytes_for(options->budget_bytes)));
    ebb_status status = ebb_start_sweeper(ram);
    if (status != EBB_OK) {
        (void)ebb_store_close(&ram->store, 0);
        return status;
    }
    ram->budget = (ebb_budget){.total_bytes = options->budget_bytes,
                               .margin_bytes = options->margin_bytes,
                               .most_runs = ebb_os_mapping_limit() / 2};
    ram->stretch.traced = false;
    ram->sched.slice_bytes = ram->store.chunk_bytes;
    ebb_sched_open(&ram->sched);
    if (options->margin_bytes == SIZE_MAX) {
        set_default_margins(&ram->budget);
    }
    ebb_allow_for_lag(ram);
    ebb_observe(ram, 0);
    ram->budget.first_other_bytes = ram->budget.other_bytes;
    return EBB_OK;
}

ebb_status ebb_ram_open(ebb_ram *ram, const ebb_ram_options *options) {
    ebb_sched_lock(&ram->sched);
    return ebb_sched_unlock(&ram->sched, open_session(ram, options));
}

/* Waits for all transfers, and gives up the fetches. */
static void stop_traffic(ebb_ram *ram) {
    (void)ebb_sched_bury(&ram->sched, true);
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        EBB_EACH_CHUNK (chunk, block) {
            if (chunk->state == EBB_WRITING) {
                ebb_defer(ram, ebb_store_finish_write(&ram->store, chunk));
            } else if (chunk->state == EBB_FETCHING) {
                ebb_store_abort_transfer(&ram->store, chunk);
                ebb_sched_requeue(&ram->sched, &chunk->base);
            }
        }
    }
}

/* Leaves the blocks with no trace of the session. No transfer is under way. */
static void forget_session(ebb_ram *ram) {
    ebb_sched_forget(&ram->sched);
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        block->loose = false;
    }
}

/* What fails here is tried once more when the store closes, which reports it. */
static ebb_status fetch_in_batches(ebb_ram *ram, ebb_ram_block *block) {
    size_t batch = CLOSING_BATCH_BYTES / block->base.piece_bytes;
    for (size_t first = 0; first < block->base.piece_count; first += batch) {
        EBB_TRY(ebb_sched_heed_interrupt(&ram->sched));
        (void)ebb_store_fetch_now(&ram->store, block->chunks + first,
                                  ebb_min(batch, block->base.piece_count - first));
    }
    return EBB_OK;
}

/* The long part of closing, which can be interrupted. Other threads may then make and free blocks,
 * so a reference keeps the one at hand in the list. */
static ebb_status fetch_what_fits(ebb_ram *ram, size_t *spare_bytes) {
    ebb_status status = EBB_OK;
    for (ebb_link *link = ram->store.blocks.first; link && status == EBB_OK;) {
        ebb_ram_block *block = EBB_ITEM(link, ebb_ram_block, link);
        size_t absent_bytes = ebb_block_absent_bytes(block);
        bool in_use = !block->stranded && block->base.references > 0;
        if (!in_use || absent_bytes == 0 || absent_bytes > *spare_bytes) {
            link = link->next;
            continue;
        }
        block->base.references++;
        status = fetch_in_batches(ram, block);
        *spare_bytes -= ebb_excess(absent_bytes, ebb_block_absent_bytes(block));
        link = link->next;
        ebb_sched_drop_reference(&ram->sched, &block->base);
    }
    return status;
}

static ebb_status close_session(ebb_ram *ram) {
    size_t spare_bytes = ebb_os_capacity("").available_bytes / 2;
    ebb_error error = {0};
    stop_traffic(ram);
    ebb_error_keep(&error, fetch_what_fits(ram, &spare_bytes));
    if (ram->sched.is_open) {
        stop_traffic(ram);
        ebb_sched_close(&ram->sched);
        spare_bytes = error.status == EBB_OK ? spare_bytes : 0;
        ebb_error_keep(&error, ebb_store_close(&ram->store, spare_bytes));
        forget_session(ram);
        ebb_stop_sweeper(ram);
    }
    return ebb_error_raise(&error);
}

ebb_status ebb_ram_close(ebb_ram *ram) {
    ebb_sched_lock(&ram->sched);
    return ebb_sched_unlock(&ram->sched, ram->sched.is_open ? close_session(ram) : EBB_OK);
}

void ebb_ram_before_fork(ebb_ram *ram) {
    ebb_sched_lock(&ram->sched);
    if (ram->sched.is_open) {
        stop_traffic(ram);
    }
    ebb_defer(ram, ebb_store_before_fork(&ram->store));
}

void ebb_ram_after_fork(ebb_ram *ram) {
    ebb_store_after_fork(&ram->store);
    ebb_wake_sweeper(ram);
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
}

void ebb_ram_in_forked_child(ebb_ram *ram) {
    ebb_init_sweeper(ram);
    ebb_sched_close(&ram->sched);
    ebb_store_in_forked_child(&ram->store);
    forget_session(ram);
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
}
