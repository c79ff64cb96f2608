/* Fetches gradients and optimizer state ahead of a sweep, and evicts them again behind it.
 *
 * That is several times as fast as a way through the page cache. But it traps chunks that the sweep
 * has yet to reach, which would fail a system call that fills them. So weights, which loaders do
 * fill in that way, are left out. */
#include "memory/ram/internal.h"

#define WIDEST_WINDOW_BYTES (64 * EBB_MIB)

enum {
    SLACK_BLOCKS = 16, /* by which a sweep may overshoot the window, and still follow its order */
    MOST_CHUNKS = 256  /* in a window */
};

/* Sweeps mostly follow the order of the parameters. Backward has made gradients in the other. */
static ebb_ram_block *block_after(const ebb_ram_block *block) {
    const ebb_link *link = &block->base.link;
    return (ebb_ram_block *)EBB_ITEM(
        block->base.role == EBB_ROLE_GRADIENT ? link->previous : link->next, ebb_block, link);
}

bool ebb_may_escort(const ebb_ram *ram, const ebb_chunk *chunk) {
    ebb_role role = chunk->block->base.role;
    return (role == EBB_ROLE_GRADIENT || role == EBB_ROLE_OPTIMIZER) && ebb_may_write_back(chunk) &&
           ram->store.process.pagemap >= 0 && !ebb_sched_is_inside(&ram->sched) &&
           !ebb_sched_has_failed(&ram->sched);
}

static ebb_ram_block *start_of(const ebb_ram *ram, const ebb_escort *escort) {
    ebb_ram_block *block = ebb_store_find(&ram->store, escort->start);
    return block && block->base.references > 0 && ebb_is_live(&block->base) ? block : NULL;
}

/* Whether the sweep has come here by way of the last window. */
static bool has_followed(const ebb_ram *ram, const ebb_escort *escort, const ebb_ram_block *here) {
    const ebb_ram_block *block = start_of(ram, escort);
    for (size_t left = escort->block_count + SLACK_BLOCKS; block && block != here;) {
        left -= ebb_block_absent_bytes(block) > 0 || left > SLACK_BLOCKS;
        block = left > 0 ? block_after(block) : NULL;
    }
    return block != NULL;
}

static void send_back(ebb_ram *ram, const ebb_escort *escort, const ebb_chunk *here, bool written) {
    for (ebb_ram_block *block = start_of(ram, escort); block; block = block_after(block)) {
        EBB_EACH_CHUNK (chunk, block) {
            if (chunk == here) {
                return;
            }
            if (chunk->is_escorted && chunk->state == EBB_RESIDENT) {
                if (written) { /* or only its release would find out, too late to overlap */
                    ebb_chunk_note_changed(chunk);
                }
                ebb_sched_send_away(&ram->sched, &chunk->base);
            }
            chunk->is_escorted = false;
        }
    }
}

/* The chunks on disk from this one on, of which the first is always taken. Returns their number. */
static size_t gather(ebb_escort *escort, ebb_chunk *chunk, ebb_chunk **window, size_t *size_bytes) {
    size_t count = 0;
    *size_bytes = escort->block_count = 0;
    for (ebb_ram_block *block = chunk->block; block && escort->block_count < MOST_CHUNKS;) {
        escort->block_count++;
        for (; chunk < block->chunks + block->base.piece_count; chunk++) {
            if (count == MOST_CHUNKS || (count > 0 && *size_bytes >= escort->window_bytes)) {
                return count;
            }
            if (ebb_may_write_back(chunk)) {
                window[count++] = chunk;
                *size_bytes += chunk->state == EBB_ABSENT ? chunk->base.size_bytes : 0;
            }
        }
        block = block_after(block);
        chunk = block ? block->chunks : NULL;
    }
    return count;
}

bool ebb_escort_from(ebb_ram *ram, ebb_chunk *chunk) {
    ebb_escort *escort = &ram->sweeper.escorts[chunk->block->base.role == EBB_ROLE_GRADIENT];
    size_t most_bytes = ebb_min(ram->store.pages.limit_bytes / 8, WIDEST_WINDOW_BYTES);
    bool follows = has_followed(ram, escort, chunk->block);
    if (follows) {
        send_back(ram, escort, chunk, chunk->strays.own_bytes > 0);
    }
    escort->window_bytes =
        ebb_min(most_bytes, follows ? 2 * escort->window_bytes : 0) + chunk->base.size_bytes;
    escort->start = chunk->block->address;

    ebb_chunk *window[MOST_CHUNKS];
    size_t size_bytes = 0;
    size_t count = gather(escort, chunk, window, &size_bytes);
    bool fits = ebb_sched_make_room(&ram->sched, size_bytes, EBB_REACH_ALL);
    if (fits) {
        ebb_fetch_mapped(ram, window, count);
        for (size_t i = 0; i < count; i++) {
            window[i]->is_escorted = true;
            ebb_sched_requeue(&ram->sched, &window[i]->base);
        }
        /* For the next window, while the sweep works on this one. */
        (void)ebb_sched_make_room(&ram->sched, follows ? size_bytes : 0, EBB_REACH_ALL);
    }
    ebb_ram_settle(&ram->sched);
    return fits;
}
