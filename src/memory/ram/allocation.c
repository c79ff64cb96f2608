#include <string.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "memory/ram/internal.h"
#include "os/memory.h"

#define VACATING_STAGE_BYTES (256 * EBB_MIB)

static bool in_parallel_region(void) {
#ifdef _OPENMP
    return omp_in_parallel();
#else
    return false;
#endif
}

/* An operator allocates before it computes, so on the driver's thread nothing is being written and
 * live blocks may leave. Not so while a model is being loaded, perhaps by other threads' system
 * calls. */
static ebb_reach allocator_reach(const ebb_runtime *runtime) {
    bool safe = runtime->session.training && ebb_is_driver(runtime) && !in_parallel_region();
    return safe ? EBB_REACH_ALL : EBB_REACH_ACTIVATIONS;
}

/* What is allocated between steps may stay for good, and cannot be moved later. Where memory is
 * short, it gets a part of the budget, and beyond that lives on disk from the start. */
static bool has_room_for_loose(ebb_runtime *runtime, size_t size_bytes) {
    size_t share_bytes = runtime->store.pages.limit_bytes / 4;
    if (ebb_is_pressed(runtime) && runtime->session.budget.loose_bytes + size_bytes > share_bytes) {
        return false;
    }
    return ebb_make_room(runtime, size_bytes, allocator_reach(runtime));
}

static ebb_block *allocate(ebb_runtime *runtime, size_t size_bytes) {
    ebb_session *session = &runtime->session;
    ebb_store *store = &runtime->store;
    size_t padded_bytes = ebb_store_padded_bytes(store, size_bytes);
    bool loose = session->activity == EBB_IDLE;
    ebb_reach reach = allocator_reach(runtime);
    ebb_block *block = NULL;
    ebb_observe(runtime, padded_bytes);
    if (!loose) {
        (void)ebb_make_room(runtime, padded_bytes, reach);
    } else if (!has_room_for_loose(runtime, padded_bytes)) {
        ebb_defer(runtime, ebb_store_create(store, size_bytes, EBB_BORN_ON_DISK, &block));
        loose = !block;
    }
    if (!block && ebb_store_create(store, size_bytes, EBB_BORN_RESIDENT, &block) != EBB_OK) {
        return NULL;
    }
    block->owned = true;
    block->loose = loose;
    session->budget.loose_bytes += loose ? block->size_bytes : 0;
    ebb_note_usage(runtime);
    if (reach == EBB_REACH_ALL && ebb_is_inside(runtime)) {
        ebb_keep_moving(runtime);
    }
    return block;
}

/* Each run is a mapping, and the kernel allows only so many: the last are for large blocks. */
static bool is_worth_a_block(const ebb_runtime *runtime, size_t size_bytes) {
    return size_bytes >= runtime->store.chunk_bytes ||
           runtime->store.pages.run_count < runtime->session.budget.most_runs;
}

void *ebb_runtime_allocate(ebb_runtime *runtime, size_t size_bytes) {
    if (size_bytes < EBB_SMALLEST_BLOCK_BYTES || size_bytes > EBB_LARGEST_BLOCK_BYTES) {
        return NULL;
    }
    ebb_lock(runtime);
    ebb_block *block = ebb_is_open(runtime) && is_worth_a_block(runtime, size_bytes)
                           ? allocate(runtime, size_bytes)
                           : NULL;
    void *address = block ? block->address : NULL;
    (void)ebb_unlock(runtime, EBB_OK);
    return address;
}

static void expect_scratch(ebb_runtime *runtime, size_t size_bytes) {
    ebb_budget *budget = &runtime->session.budget;
    ebb_pages *pages = &runtime->store.pages;
    budget->scratch_bytes = ebb_max(budget->scratch_bytes, size_bytes);
    ebb_observe(runtime, size_bytes);
    /* The operator has begun to compute, and so live blocks must stay until the next hook. */
    (void)ebb_make_room(runtime, 0, EBB_REACH_ACTIVATIONS);
    ebb_pages_trim(pages, pages->limit_bytes);
    budget->other_bytes += size_bytes;
    ebb_note_usage(runtime);
}

void ebb_runtime_expect_scratch(ebb_runtime *runtime, size_t size_bytes) {
    ebb_lock(runtime);
    if (ebb_is_open(runtime) && ebb_is_inside(runtime) &&
        size_bytes > runtime->session.budget.margin_bytes / 2) {
        expect_scratch(runtime, size_bytes);
    }
    (void)ebb_unlock(runtime, EBB_OK);
}

static ebb_status make_blank(ebb_runtime *runtime, size_t size_bytes, const ebb_identity *identity,
                             ebb_block **block) {
    if (!ebb_is_open(runtime)) {
        return ebb_fail(EBB_INVALID, "no session is open");
    }
    EBB_TRY(ebb_store_create(&runtime->store, size_bytes, EBB_BORN_BLANK, block));
    (*block)->owned = true;
    if (identity) {
        (void)ebb_declare(runtime, (*block)->address, *identity);
    }
    return EBB_OK;
}

/* A chunk at a time, so that neither the copy nor a file that backs the source need fit. */
static ebb_status copy_in(ebb_runtime *runtime, ebb_block *block, char *storage, const char *source,
                          size_t size_bytes) {
    EBB_EACH_CHUNK (chunk, block) {
        size_t start = ebb_excess((uintptr_t)chunk->address, (uintptr_t)storage);
        size_t end = ebb_min(size_bytes, (size_t)(chunk->address + chunk->size_bytes - storage));
        EBB_TRY(ebb_heed_interrupt(runtime));
        ebb_observe(runtime, 0);
        (void)ebb_make_room(runtime, chunk->size_bytes,
                            ebb_is_driver(runtime) ? EBB_REACH_ALL : EBB_REACH_ACTIVATIONS);
        EBB_TRY(ebb_raise_deferred(runtime));
        ebb_store_populate(&runtime->store, chunk);
        memcpy(storage + start, source + start, end - start);
        ebb_reshelve(runtime, chunk);
        if (ebb_os_process_is_file_page(&runtime->store.process, source + start)) {
            /* From a little way back: the kernel keeps a folio that the range only cuts. */
            size_t back = ebb_excess(start, EBB_HUGE_PAGE_BYTES);
            ebb_os_memory_page_out(source + back, end - back);
            ebb_os_process_shed_file_pages(&runtime->store.process, source + back, end - back);
        }
    }
    return EBB_OK;
}

ebb_status ebb_runtime_make(ebb_runtime *runtime, size_t size_bytes, const void *source,
                            const ebb_identity *identity, void **storage) {
    /* Some kernels round differently at another alignment. */
    size_t skew_bytes = (uintptr_t)source % EBB_SKEW_BYTES;
    ebb_block *block = NULL;
    ebb_lock(runtime);
    ebb_status status = make_blank(runtime, size_bytes + skew_bytes, identity, &block);
    char *address = block ? block->address + skew_bytes : NULL;
    if (status == EBB_OK && source) {
        status = copy_in(runtime, block, address, source, size_bytes);
    }
    (void)ebb_unlock(runtime, status);
    if (status != EBB_OK && address) {
        (void)ebb_runtime_free(runtime, address);
    }
    *storage = status == EBB_OK ? address : NULL;
    return status;
}

/* In stages, since a share of a large budget takes long to write. */
static ebb_status clear_room(ebb_runtime *runtime, size_t size_bytes) {
    ebb_pages *pages = &runtime->store.pages;
    size_bytes = ebb_min(size_bytes, pages->limit_bytes);
    size_t wanted_bytes = ebb_free_bytes(runtime);
    do {
        EBB_TRY(ebb_heed_interrupt(runtime));
        wanted_bytes = ebb_min(size_bytes, wanted_bytes + VACATING_STAGE_BYTES);
    } while (ebb_make_room(runtime, wanted_bytes, EBB_REACH_ALL) && wanted_bytes < size_bytes);
    ebb_pages_trim(pages, ebb_excess(pages->limit_bytes, size_bytes));
    return EBB_OK;
}

static ebb_status vacate(ebb_runtime *runtime) {
    if (!runtime->session.training) {
        ebb_os_memory_trim_heap(); /* a tensor that has just moved in leaves a hole there */
    }
    ebb_observe(runtime, 0);
    if (ebb_is_pressed(runtime) || !runtime->session.training) {
        EBB_TRY(clear_room(runtime, runtime->store.pages.limit_bytes / 4));
    }
    return ebb_raise_deferred(runtime);
}

ebb_status ebb_runtime_vacate(ebb_runtime *runtime) {
    ebb_lock(runtime);
    bool allowed = ebb_is_driver(runtime) && !ebb_is_inside(runtime);
    return ebb_unlock(runtime, allowed ? vacate(runtime) : EBB_OK);
}

static ebb_status vacate_bytes(ebb_runtime *runtime, size_t size_bytes) {
    ebb_observe(runtime, 0);
    ebb_status status = clear_room(runtime, size_bytes);
    ebb_settle(runtime);
    return status == EBB_OK ? ebb_raise_deferred(runtime) : status;
}

ebb_status ebb_runtime_vacate_bytes(ebb_runtime *runtime, size_t size_bytes) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, ebb_is_driver(runtime) ? vacate_bytes(runtime, size_bytes) : EBB_OK);
}
