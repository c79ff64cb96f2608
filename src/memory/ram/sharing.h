/* Shares the budget with another pool of the same process. That pool's pages must be resident, so
 * that RAM counts them as it does the rest of the process. */
#ifndef EBB_RAM_SHARING_H
#define EBB_RAM_SHARING_H

#include "memory/ram/ram.h"

typedef struct ebb_share {
    size_t most_bytes;  /* that the other pool may hold; SIZE_MAX while RAM is closed */
    size_t basis_bytes; /* a budget for all else */
    size_t budget_bytes;
} ebb_share;

/* The other pool holds `held_bytes`. Clears the way for it to grow by `coming_bytes`, if they fit.
 * At a point of a step, `least_bytes` is not 0: the process then counts towards the peak, and
 * towards the need as if the other pool had shrunk to that. */
ebb_share ebb_ram_share(ebb_ram *ram, size_t held_bytes, size_t coming_bytes, size_t least_bytes);

/* Fails with EBB_OVER_BUDGET if the need has been more than the budget since the last call. */
ebb_status ebb_ram_check_watched(ebb_ram *ram);

#endif
