#include <string.h>

#include "io/queue_files.h"
#include "memory/ram/internal.h"
#include "os/memory.h"
#include "os/source.h"
#include "os/thread.h"

#define VACATING_STAGE_BYTES (256 * EBB_MIB)

/* An operator allocates before it computes, so on the model thread nothing is being
 * written and live blocks may leave. Not so while a model is being loaded, perhaps by other
 * threads' system calls. */
static ebb_reach allocator_reach(const ebb_ram *ram) {
    return ram->sched.training && !omp_in_parallel() ? ebb_thread_reach(ram)
                                                     : EBB_REACH_ACTIVATIONS;
}

/* What is allocated between steps may stay for good, and cannot be moved later. Where memory is
 * short, it gets a part of the budget, and beyond that lives on disk from the start. */
static bool has_room_for_loose(ebb_ram *ram, size_t size_bytes) {
    size_t share_bytes = ram->store.pages.limit_bytes / 4;
    if (ebb_sched_is_pressed(&ram->sched) && ram->budget.loose_bytes + size_bytes > share_bytes) {
        return false;
    }
    return ebb_sched_make_room(&ram->sched, size_bytes, allocator_reach(ram));
}

/* A write to its mapping that found the disk full would be a SIGBUS. */
static ebb_status create_on_disk(ebb_store *store, size_t size_bytes, ebb_ram_block **block) {
    EBB_TRY(ebb_queue_check_room(store->queue, store->shared_bytes + size_bytes));
    return ebb_store_create(store, size_bytes, EBB_BORN_ON_DISK, block);
}

static ebb_ram_block *allocate(ebb_ram *ram, size_t size_bytes) {
    ebb_store *store = &ram->store;
    size_t padded_bytes = ebb_store_padded_bytes(store, size_bytes);
    bool loose = ram->sched.activity == EBB_IDLE;
    ebb_reach reach = allocator_reach(ram);
    ebb_ram_block *block = NULL;
    ebb_observe(ram, padded_bytes);
    if (!loose) {
        (void)ebb_sched_make_room(&ram->sched, padded_bytes, reach);
    } else if (!has_room_for_loose(ram, padded_bytes)) {
        ebb_defer(ram, create_on_disk(store, size_bytes, &block));
        loose = !block;
    }
    if (!block && ebb_store_create(store, size_bytes, EBB_BORN_RESIDENT, &block) != EBB_OK) {
        return NULL;
    }
    block->owned = true;
    block->loose = loose;
    ebb_note_origin(ram, block);
    ram->budget.loose_bytes += loose ? block->base.size_bytes : 0;
    ebb_note_usage(ram);
    if (reach == EBB_REACH_ALL && ebb_sched_is_inside(&ram->sched)) {
        ebb_sched_keep_moving(&ram->sched);
    }
    return block;
}

/* Each run is a mapping, and the kernel allows only so many: the last are for large blocks. */
static bool is_worth_a_block(const ebb_ram *ram, size_t size_bytes) {
    return size_bytes >= ram->store.chunk_bytes ||
           ram->store.pages.run_count < ram->budget.most_runs;
}

void *ebb_ram_allocate(ebb_ram *ram, size_t size_bytes) {
    if (size_bytes < EBB_SMALLEST_BLOCK_BYTES || size_bytes > EBB_LARGEST_BLOCK_BYTES) {
        return NULL;
    }
    ebb_sched_lock(&ram->sched);
    ebb_ram_block *block =
        ram->sched.is_open && is_worth_a_block(ram, size_bytes) ? allocate(ram, size_bytes) : NULL;
    void *address = block ? block->address : NULL;
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return address;
}

static void expect_scratch(ebb_ram *ram, size_t size_bytes) {
    ebb_budget *budget = &ram->budget;
    ebb_pages *pages = &ram->store.pages;
    budget->scratch_bytes = ebb_max(budget->scratch_bytes, size_bytes);
    ebb_observe(ram, size_bytes);
    /* The operator has begun to compute, and so live blocks must stay until the next hook. */
    (void)ebb_sched_make_room(&ram->sched, 0, EBB_REACH_ACTIVATIONS);
    ebb_pages_trim(pages, pages->limit_bytes);
    budget->other_bytes += size_bytes;
    ebb_note_usage(ram);
}

void ebb_ram_expect_scratch(ebb_ram *ram, size_t size_bytes) {
    ebb_sched_lock(&ram->sched);
    if (ram->sched.is_open && ebb_sched_is_inside(&ram->sched) &&
        size_bytes > ram->budget.margin_bytes / 2) {
        expect_scratch(ram, size_bytes);
    }
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
}

static ebb_status make_blank(ebb_ram *ram, size_t size_bytes, const ebb_identity *identity,
                             ebb_ram_block **block) {
    if (!ram->sched.is_open) {
        return ebb_fail(EBB_INVALID, "no session is open");
    }
    EBB_TRY(ebb_store_create(&ram->store, size_bytes, EBB_BORN_BLANK, block));
    (*block)->owned = true;
    if (identity) {
        (void)ebb_declare(ram, (*block)->address, *identity);
    }
    return EBB_OK;
}

static ebb_status populate_within_budget(ebb_ram *ram, ebb_chunk *chunk) {
    EBB_TRY(ebb_sched_heed_interrupt(&ram->sched));
    ebb_observe(ram, 0);
    (void)ebb_sched_make_room(&ram->sched, chunk->base.size_bytes, ebb_thread_reach(ram));
    EBB_TRY(ebb_sched_raise(&ram->sched));
    ebb_store_populate(&ram->store, chunk);
    return EBB_OK;
}

/* Without page tables a source's mapping is looked up once, but that of a block can change. */
static bool may_shed(const ebb_store *store, const char *source) {
    if (store->process.pagemap >= 0) {
        return true;
    }
    EBB_EACH_STORED_BLOCK (block, store) {
        if ((uintptr_t)source - (uintptr_t)block->address < block->base.size_bytes) {
            return false;
        }
    }
    return true;
}

/* A chunk at a time, so that neither the copy nor a file that backs the source need fit. */
static ebb_status copy_in(ebb_ram *ram, ebb_ram_block *block, char *storage, const char *bytes,
                          size_t size_bytes) {
    ebb_source source = ebb_os_source_open(&ram->store.process, bytes);
    bool sheds = may_shed(&ram->store, bytes);
    ebb_status status = EBB_OK;
    EBB_EACH_CHUNK (chunk, block) {
        size_t start = ebb_excess((uintptr_t)chunk->address, (uintptr_t)storage);
        size_t end =
            ebb_min(size_bytes, (size_t)(chunk->address + chunk->base.size_bytes - storage));
        status = populate_within_budget(ram, chunk);
        if (status != EBB_OK) {
            break;
        }
        memcpy(storage + start, bytes + start, end - start);
        ebb_sched_requeue(&ram->sched, &chunk->base);
        if (sheds) {
            ebb_os_source_shed(&source, end);
        }
    }
    ebb_os_source_close(&source);
    return status;
}

ebb_status ebb_ram_make(ebb_ram *ram, size_t size_bytes, const void *source,
                        const ebb_identity *identity, void **storage) {
    /* Some kernels round differently at another alignment. */
    size_t skew_bytes = (uintptr_t)source % EBB_SKEW_BYTES;
    ebb_ram_block *block = NULL;
    ebb_sched_lock(&ram->sched);
    ebb_status status = make_blank(ram, size_bytes + skew_bytes, identity, &block);
    char *address = block ? block->address + skew_bytes : NULL;
    if (status == EBB_OK && source) {
        status = copy_in(ram, block, address, source, size_bytes);
    }
    (void)ebb_sched_unlock(&ram->sched, status);
    if (status != EBB_OK && address) {
        (void)ebb_ram_free(ram, address);
    }
    *storage = status == EBB_OK ? address : NULL;
    return status;
}

/* In stages, since a share of a large budget takes long to write. */
static ebb_status clear_room(ebb_ram *ram, size_t size_bytes) {
    ebb_pages *pages = &ram->store.pages;
    size_bytes = ebb_min(size_bytes, pages->limit_bytes);
    size_t wanted_bytes = ebb_excess(pages->limit_bytes, ebb_pages_used_bytes(pages));
    do {
        EBB_TRY(ebb_sched_heed_interrupt(&ram->sched));
        wanted_bytes = ebb_min(size_bytes, wanted_bytes + VACATING_STAGE_BYTES);
    } while (ebb_sched_make_room(&ram->sched, wanted_bytes, EBB_REACH_ALL) &&
             wanted_bytes < size_bytes);
    ebb_pages_trim(pages, ebb_excess(pages->limit_bytes, size_bytes));
    return EBB_OK;
}

static ebb_status vacate_a_share(ebb_ram *ram) {
    if (ebb_sched_is_inside(&ram->sched)) {
        return EBB_OK;
    }
    if (!ram->sched.training) {
        ebb_os_memory_trim_heap(); /* a tensor that has just moved in leaves a hole there */
    }
    ebb_observe(ram, 0);
    if (ebb_sched_is_pressed(&ram->sched) || !ram->sched.training) {
        EBB_TRY(clear_room(ram, ram->store.pages.limit_bytes / 4));
    }
    return ebb_sched_raise(&ram->sched);
}

static ebb_status vacate_bytes(ebb_ram *ram, size_t size_bytes) {
    ebb_observe(ram, 0);
    ebb_status status = clear_room(ram, size_bytes);
    ebb_ram_settle(&ram->sched);
    return status == EBB_OK ? ebb_sched_raise(&ram->sched) : status;
}

ebb_status ebb_ram_vacate(ebb_ram *ram, size_t size_bytes) {
    ebb_status status = EBB_OK;
    ebb_sched_lock(&ram->sched);
    if (ebb_sched_on_model_thread(&ram->sched)) {
        status = size_bytes ? vacate_bytes(ram, size_bytes) : vacate_a_share(ram);
    }
    return ebb_sched_unlock(&ram->sched, status);
}

bool ebb_ram_is_crowded(ebb_ram *ram) {
    ebb_sched_lock(&ram->sched);
    bool crowded = ebb_sched_is_pressed(&ram->sched) &&
                   ram->sched.queue_bytes[EBB_QUEUE_FIXED] > ram->store.pages.limit_bytes / 4;
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return crowded;
}
