/* RAM as a memory: it serves large allocations, moves their chunks to disk and back without
 * changing their address, and keeps the whole process within the budget.
 *
 * Any thread may call, and may read or write a live tensor at any time.
 *
 * It outlives its sessions, as its blocks do. While it is closed, nothing new is served or moved,
 * and whatever was handed out earlier keeps working. */
#ifndef EBB_RAM_RAM_H
#define EBB_RAM_RAM_H

#include "ebbtide/dtype.h"
#include "ebbtide/queue.h"
#include "sched/sched.h"

typedef struct ebb_ram ebb_ram;

/* Smaller allocations are left to the C heap, and never move. */
#define EBB_SMALLEST_BLOCK_BYTES ((size_t)32 << 10)

/* A storage may start this far into its block, to keep the alignment that it had elsewhere. */
#define EBB_SKEW_BYTES 64

/* ---- Sessions ---- */

typedef struct ebb_ram_options {
    size_t budget_bytes;
    size_t margin_bytes; /* kept free for what grows between two hooks; SIZE_MAX: the default */
    ebb_queue_options disk;
} ebb_ram_options;

/* What this process holds that is no file's, and its part of what the machine or its container
 * could still give to so many ranks. */
ebb_status ebb_ram_available_bytes(size_t rank_count, size_t *size_bytes);

ebb_status ebb_ram_create(ebb_ram **ram);

/* It is closed, and all that it handed out has been given back. */
void ebb_ram_destroy(ebb_ram *ram);

static inline ebb_sched *ebb_ram_sched(ebb_ram *ram) {
    return (ebb_sched *)ram;
}

/* The calling thread becomes the model thread. */
ebb_status ebb_ram_open(ebb_ram *ram, const ebb_ram_options *options);

/* Brings tensors back to memory. Closes even if that fails, is interrupted or runs out of memory:
 * the rest then stay mappings of the swap space. */
ebb_status ebb_ram_close(ebb_ram *ram);

/* The three handlers of pthread_atfork(). The child finds it closed. */
void ebb_ram_before_fork(ebb_ram *ram);
void ebb_ram_after_fork(ebb_ram *ram);
void ebb_ram_in_forked_child(ebb_ram *ram);

/* ---- Blocks ---- */

/* Page-aligned memory within the budget, or NULL if the caller should use the C heap. */
void *ebb_ram_allocate(ebb_ram *ram, size_t size_bytes);

/* An operator is about to fill so much of the C heap. What is too large for the margin gets room
 * of its own: now as far as that is safe, and in full from the next hook on. */
void ebb_ram_expect_scratch(ebb_ram *ram, size_t size_bytes);

/* False if the address is not ours. A saved activation may move from now on. */
bool ebb_ram_free(ebb_ram *ram, void *address);

/* Makes a storage a live block, which may be evicted in place. False if it is not one of ours. */
bool ebb_ram_declare(ebb_ram *ram, const void *storage, ebb_identity identity);

/* A new block of zeros that takes no memory until it is held, or with `source` a copy of that,
 * made within the budget. Give it back with ebb_ram_free(). `identity` may be NULL. */
ebb_status ebb_ram_make(ebb_ram *ram, size_t size_bytes, const void *source,
                        const ebb_identity *identity, void **storage);

/* For code that will allocate without hooks: gives this much of the budget back to the system, or
 * all that can leave. With 0 it frees a share, but only between passes and where memory is short.
 */
ebb_status ebb_ram_vacate(ebb_ram *ram, size_t size_bytes);

/* Whether memory is short, and holds take so much of it that further ones should wait. */
bool ebb_ram_is_crowded(ebb_ram *ram);

/* The range is about to be overwritten, so what of it is on disk need not come back, and may be
 * damaged. Its contents are undefined. */
ebb_status ebb_ram_discard(ebb_ram *ram, ebb_range range);

/* Whether part of a storage is known to be damaged. It stays so after the session. */
bool ebb_ram_is_damaged(ebb_ram *ram, const void *storage);

/* ---- Gradients ---- */

/* A point: backward has finished `count` elements at the start of `storage`, for the parameter
 * `key`. */
ebb_status ebb_ram_gradient_ready(ebb_ram *ram, const void *storage, uint64_t key, ebb_dtype dtype,
                                  size_t count);

/* The sum of squares of a range, the same bits wherever it is. */
ebb_status ebb_ram_sum_squares(ebb_ram *ram, ebb_range range, ebb_dtype dtype, double *sum);

#endif
