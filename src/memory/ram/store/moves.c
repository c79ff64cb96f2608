#include "base/crc32c.h"
#include "base/error.h"
#include "io/queue_files.h"
#include "memory/ram/store/store.h"
#include "os/clock.h"
#include "os/memory.h"

void ebb_store_count(ebb_store *store, const ebb_chunk *chunk, bool add) {
    const ebb_block *block = chunk->base.block;
    if (block->movable && chunk->state != EBB_BLANK) {
        ebb_count_bytes(&store->roles[block->role],
                        chunk->state == EBB_ABSENT ? EBB_ON_DISK : EBB_IN_RAM,
                        chunk->base.size_bytes, add);
    }
}

static void set_state(ebb_store *store, ebb_chunk *chunk, ebb_chunk_state state) {
    ebb_store_count(store, chunk, false);
    chunk->state = state;
    if (state == EBB_ABSENT && chunk->copy == EBB_COPY_EXPOSED) {
        chunk->copy = EBB_COPY_CURRENT; /* it was compared as it left */
    }
    ebb_store_count(store, chunk, true);
}

static size_t stored_bytes(const ebb_chunk *chunk) {
    return ebb_min(chunk->base.size_bytes, chunk->block->stored_bytes - ebb_chunk_offset(chunk));
}

static uint32_t checksum(const ebb_chunk *chunk, const void *bytes) {
    return ebb_crc32c_threaded(0, bytes, stored_bytes(chunk));
}

/* Books the time since `start_ns` as moving, and passes the status on. */
static ebb_status timed(ebb_store *store, uint64_t start_ns, ebb_status status) {
    store->moving_ns += ebb_os_now_ns() - start_ns;
    return status;
}

static ebb_status submit(ebb_store *store, ebb_chunk *chunk, ebb_direction direction,
                         void *buffer) {
    /* On NFS a direct transfer passes dirty pages: a read misses them, and a write is undone. */
    if (store->cache_dirty) {
        EBB_TRY(ebb_store_drop_cache(store));
        store->cache_dirty = false;
    }
    ebb_request request = {direction, buffer, stored_bytes(chunk), ebb_chunk_disk_offset(chunk)};
    EBB_TRY(ebb_queue_gather(store->queue, &request, &chunk->ticket));
    if (chunk->block->base.movable) {
        ebb_role_counts *counts = &store->roles[chunk->block->base.role];
        *(direction == EBB_READ ? &counts->read_bytes : &counts->written_bytes) +=
            request.size_bytes;
    }
    return EBB_OK;
}

void ebb_store_dispatch(ebb_store *store) {
    if (store->queue) {
        ebb_queue_start_gathered(store->queue);
    }
}

static ebb_status await(ebb_store *store, ebb_chunk *chunk) {
    uint64_t start_ns = ebb_os_now_ns();
    if (!ebb_queue_done(store->queue, chunk->ticket)) {
        ebb_store_dispatch(store);
    }
    ebb_status status = ebb_queue_wait(store->queue, chunk->ticket);
    store->stall_ns += ebb_os_now_ns() - start_ns;
    chunk->ticket = 0;
    return status;
}

/* Points the chunk at a place that may be written. */
static ebb_status claim_extent(ebb_store *store, ebb_chunk *chunk) {
    ebb_ram_block *block = chunk->block;
    if (!block->extent || ebb_space_is_shared(&store->space, block->extent)) {
        ebb_extent *fresh = NULL;
        EBB_TRY(ebb_space_take(&store->space, block->base.size_bytes, &fresh));
        ebb_space_drop(&store->space, block->extent);
        block->extent = fresh;
    }
    block->extent->references++;
    ebb_space_drop(&store->space, chunk->extent);
    chunk->extent = block->extent;
    return EBB_OK;
}

void ebb_store_set_mapping(ebb_store *store, ebb_chunk *chunk, ebb_mapping mapping) {
    store->mapped_count -= chunk->mapping != EBB_UNMAPPED;
    store->mapped_count += mapping != EBB_UNMAPPED;
    store->cache_suspect |= chunk->request_era != 0;
    if (chunk->mapping == EBB_MAPPED_SHARED && !chunk->block->stranded) {
        store->shared_bytes -= chunk->base.size_bytes;
        store->cache_dirty = true;
    }
    store->shared_bytes += mapping == EBB_MAPPED_SHARED ? chunk->base.size_bytes : 0;
    chunk->mapping = mapping;
    chunk->request_era = 0;
    ebb_store_forget_strays(store, chunk);
}

ebb_status ebb_store_map_copy(ebb_store *store, ebb_chunk *chunk, ebb_mapping mapping) {
    ebb_file_place place = ebb_queue_locate(store->queue, ebb_chunk_disk_offset(chunk));
    EBB_TRY(ebb_os_memory_map_file(chunk->address, chunk->base.size_bytes, place.descriptor,
                                   place.offset, mapping == EBB_MAPPED_SHARED));
    chunk->extent->mapped = true;
    ebb_store_set_mapping(store, chunk, mapping);
    ebb_store_throttle(store, chunk);
    return EBB_OK;
}

ebb_status ebb_store_give_memory(ebb_store *store, ebb_chunk *chunk, ebb_birth birth) {
    if (birth == EBB_BORN_RESIDENT) {
        EBB_TRY(ebb_pages_fill(&store->pages, chunk->address, chunk->base.size_bytes));
        set_state(store, chunk, EBB_RESIDENT);
    } else if (birth == EBB_BORN_ON_DISK) {
        EBB_TRY(claim_extent(store, chunk));
        /* Shared, because whoever fills it gives no hook, and may do it in one system call. */
        EBB_TRY(ebb_store_map_copy(store, chunk, EBB_MAPPED_SHARED));
        chunk->copy = EBB_COPY_EMPTY;
        set_state(store, chunk, EBB_ABSENT);
    }
    return EBB_OK;
}

ebb_status ebb_store_seal(ebb_store *store, ebb_chunk *chunk) {
    ebb_store_request(store, chunk);
    EBB_TRY(ebb_chunk_freeze(chunk));
    /* On one thread: this also runs in the midst of a fork. */
    chunk->checksum = ebb_crc32c(0, chunk->address, stored_bytes(chunk));
    ebb_status status = ebb_store_map_copy(store, chunk, EBB_MAPPED_PRIVATELY);
    ebb_os_trap_thaw(&chunk->trap, status == EBB_OK);
    store->cache_suspect = true;
    EBB_TRY(status);
    chunk->copy = EBB_COPY_CURRENT;
    return EBB_OK;
}

void ebb_store_populate(ebb_store *store, ebb_chunk *chunk) {
    ebb_pages_populate(&store->pages, chunk->address, chunk->base.size_bytes);
    set_state(store, chunk, EBB_RESIDENT);
}

void ebb_chunk_note_held(ebb_chunk *chunk) {
    if (chunk->copy == EBB_COPY_CURRENT && ebb_chunk_is_resident(chunk)) {
        chunk->copy = EBB_COPY_EXPOSED;
    }
}

void ebb_chunk_note_changed(ebb_chunk *chunk) {
    chunk->copy = EBB_COPY_NONE;
}

void ebb_chunk_note_summed(ebb_chunk *chunk) {
    if (ebb_is_live(&chunk->block->base)) {
        chunk->copy = EBB_COPY_SUMMED;
    }
}

void ebb_chunk_note_filled(ebb_chunk *chunk) {
    chunk->copy = EBB_COPY_UNCHECKED;
}

void ebb_chunk_note_unreadable(ebb_chunk *chunk) {
    chunk->copy = EBB_COPY_DAMAGED;
}

void ebb_chunk_detach(ebb_chunk *chunk) {
    ebb_os_trap_clear(&chunk->trap);
    if (chunk->state != EBB_ABSENT) {
        chunk->copy = EBB_COPY_NONE;
    } else if (!ebb_chunk_is_damaged(chunk)) {
        chunk->copy = EBB_COPY_UNCHECKED;
    }
}

/* For a chunk that has just been found to match its checksum. */
static void become_resident(ebb_store *store, ebb_chunk *chunk, ebb_chunk_state state) {
    set_state(store, chunk, state);
    if (chunk->base.pins > 0) {
        ebb_chunk_note_held(chunk);
    }
}

/* Nobody but its holder can reach an activation. */
static bool is_reachable(const ebb_chunk *chunk) {
    return chunk->block->base.role != EBB_ROLE_ACTIVATION;
}

static ebb_status set_trap(ebb_chunk *chunk) {
    return ebb_os_trap_set(&chunk->trap, chunk->address, chunk->base.size_bytes);
}

static void spoil(ebb_chunk *chunk) {
    ebb_os_trap_clear(&chunk->trap);
    chunk->copy = EBB_COPY_NONE;
}

/* Without the trap, a chunk that is changed during its write and changed back afterwards would
 * match its checksum while its copy does not. */
ebb_status ebb_store_start_write(ebb_store *store, ebb_chunk *chunk) {
    uint64_t start_ns = ebb_os_now_ns();
    EBB_TRY(claim_extent(store, chunk));
    EBB_TRY(is_reachable(chunk) ? set_trap(chunk) : EBB_OK);
    chunk->checksum = checksum(chunk, chunk->address);
    chunk->copy = EBB_COPY_NONE;
    ebb_status status = submit(store, chunk, EBB_WRITE, chunk->address);
    if (status != EBB_OK) {
        ebb_os_trap_clear(&chunk->trap);
        return status;
    }
    ebb_list_append(&store->writes, &chunk->write_link);
    chunk->copy = EBB_COPY_CURRENT;
    become_resident(store, chunk, EBB_WRITING);
    return timed(store, start_ns, EBB_OK);
}

ebb_status ebb_store_finish_write(ebb_store *store, ebb_chunk *chunk) {
    uint64_t start_ns = ebb_os_now_ns();
    ebb_status status = await(store, chunk);
    ebb_list_remove(&store->writes, &chunk->write_link);
    if (status != EBB_OK || (is_reachable(chunk) && !chunk->trap.set)) {
        spoil(chunk);
    }
    set_state(store, chunk, EBB_RESIDENT);
    return timed(store, start_ns, status);
}

static void release_activation(ebb_store *store, ebb_chunk *chunk) {
    if (chunk->copy == EBB_COPY_EXPOSED && checksum(chunk, chunk->address) != chunk->checksum) {
        spoil(chunk);
        return;
    }
    void *run = ebb_pages_lift(&store->pages, chunk->address, chunk->base.size_bytes);
    if (run) {
        ebb_pages_give(&store->pages, run, chunk->base.size_bytes);
    } else {
        ebb_os_memory_drop(chunk->address, chunk->base.size_bytes);
        ebb_pages_forget(&store->pages, chunk->base.size_bytes);
    }
    set_state(store, chunk, EBB_ABSENT);
}

/* Its pages go back to the system: lifting them first would leave zeros for others to read. */
static ebb_status release_in_place(ebb_store *store, ebb_chunk *chunk) {
    bool unchanged = chunk->trap.set;
    if (!unchanged) {
        /* `.data`, NumPy and fused kernels write without a trace: only the contents can tell. */
        EBB_TRY(set_trap(chunk));
        unchanged = checksum(chunk, chunk->address) == chunk->checksum;
    }
    if (!unchanged || !ebb_os_trap_freeze_if_set(&chunk->trap)) {
        spoil(chunk);
        return EBB_OK;
    }
    ebb_status status = ebb_store_map_copy(store, chunk, EBB_MAPPED_PRIVATELY);
    ebb_os_trap_thaw(&chunk->trap, status == EBB_OK);
    EBB_TRY(status);
    ebb_pages_forget(&store->pages, chunk->base.size_bytes);
    set_state(store, chunk, EBB_ABSENT);
    return EBB_OK;
}

ebb_status ebb_store_release(ebb_store *store, ebb_chunk *chunk) {
    uint64_t start_ns = ebb_os_now_ns();
    ebb_status status = EBB_OK;
    if (ebb_chunk_is_clean(chunk) && is_reachable(chunk)) {
        status = release_in_place(store, chunk);
    } else if (ebb_chunk_is_clean(chunk)) {
        release_activation(store, chunk);
    }
    return timed(store, start_ns, status);
}

ebb_status ebb_store_start_fetch(ebb_store *store, ebb_chunk *chunk) {
    uint64_t start_ns = ebb_os_now_ns();
    if (chunk->mapping == EBB_MAPPED_SHARED) {
        EBB_TRY(ebb_store_seal(store, chunk));
    }
    EBB_TRY(ebb_pages_take(&store->pages, chunk->base.size_bytes, &chunk->landing));
    ebb_status status = submit(store, chunk, EBB_READ, chunk->landing);
    if (status != EBB_OK) {
        ebb_pages_give(&store->pages, chunk->landing, chunk->base.size_bytes);
        return status;
    }
    set_state(store, chunk, EBB_FETCHING);
    return timed(store, start_ns, EBB_OK);
}

/* Puts the landing in place of the mapping, with the pages that were written there. */
static ebb_status replace_mapping(ebb_store *store, ebb_chunk *chunk) {
    EBB_TRY(ebb_chunk_freeze(chunk));
    if (ebb_os_process_copy_own_pages(&store->process, chunk->address, chunk->landing,
                                      stored_bytes(chunk), &store->cache_suspect)) {
        chunk->copy = EBB_COPY_NONE;
    }
    bool moved = ebb_os_memory_move(chunk->landing, chunk->address, chunk->base.size_bytes, false);
    ebb_os_trap_thaw(&chunk->trap, moved);
    if (!moved) {
        /* A fresh mapping would show zeros until it is filled. So this one gets its own pages. */
        ebb_pages_give(&store->pages, chunk->landing, chunk->base.size_bytes);
        ebb_store_request(store, chunk);
        ebb_pages_populate(&store->pages, chunk->address, chunk->base.size_bytes);
        store->cache_suspect = true;
    }
    ebb_store_set_mapping(store, chunk, EBB_UNMAPPED);
    return EBB_OK;
}

static ebb_status land(ebb_store *store, ebb_chunk *chunk) {
    EBB_TRY(await(store, chunk));
    if (checksum(chunk, chunk->landing) != chunk->checksum) {
        chunk->copy = EBB_COPY_DAMAGED;
        return ebb_fail(EBB_CORRUPT,
                        "%s was damaged on disk: %zu bytes at offset %llu of the swap space do "
                        "not match their checksum",
                        ebb_role_words(chunk->block->base.role), stored_bytes(chunk),
                        (unsigned long long)ebb_chunk_disk_offset(chunk));
    }
    if (ebb_chunk_is_damaged(chunk)) {
        chunk->copy = EBB_COPY_CURRENT; /* the fault was in the earlier read */
    }
    EBB_TRY(chunk->mapping == EBB_UNMAPPED
                ? ebb_pages_place(chunk->landing, chunk->address, chunk->base.size_bytes)
                : replace_mapping(store, chunk));
    become_resident(store, chunk, EBB_RESIDENT);
    return EBB_OK;
}

static void give_up_fetch(ebb_store *store, ebb_chunk *chunk) {
    ebb_pages_give(&store->pages, chunk->landing, chunk->base.size_bytes);
    set_state(store, chunk, EBB_ABSENT);
}

ebb_status ebb_store_finish_fetch(ebb_store *store, ebb_chunk *chunk) {
    uint64_t start_ns = ebb_os_now_ns();
    ebb_status status = land(store, chunk);
    if (status != EBB_OK) {
        give_up_fetch(store, chunk);
    }
    return timed(store, start_ns, status);
}

void ebb_store_abort_transfer(ebb_store *store, ebb_chunk *chunk) {
    if (chunk->state == EBB_WRITING) {
        (void)ebb_store_finish_write(store, chunk);
    } else if (chunk->state == EBB_FETCHING) {
        uint64_t start_ns = ebb_os_now_ns();
        (void)timed(store, start_ns, await(store, chunk));
        give_up_fetch(store, chunk);
    }
}

ebb_status ebb_store_blank(ebb_store *store, ebb_chunk *chunk) {
    ebb_store_abort_transfer(store, chunk);
    ebb_os_trap_clear(&chunk->trap);
    EBB_TRY(ebb_os_memory_map_zeros(chunk->address, chunk->base.size_bytes));
    if (chunk->state == EBB_RESIDENT) {
        ebb_pages_forget(&store->pages, chunk->base.size_bytes);
    }
    store->cache_suspect |= chunk->mapping != EBB_UNMAPPED;
    ebb_store_set_mapping(store, chunk, EBB_UNMAPPED);
    ebb_store_drop_kept_file(store, chunk);
    set_state(store, chunk, EBB_BLANK);
    chunk->copy = EBB_COPY_NONE;
    chunk->base.called = false;
    return EBB_OK;
}
