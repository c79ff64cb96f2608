/* The allocator keeps what is freed, in gaps that the next request may not fit. Left alone, it
 * would reserve more and more from the driver. A hard limit would stop that, but would also fail
 * any operator that needs more than was foreseen. So each allocation that is known beforehand, the
 * headroom included, is tried under such a limit first, where a failure can be answered. */
#include "memory/device/internal.h"

/* The other half of the margin is for what the next operator needs beyond the headroom. */
static size_t limit_bytes(const ebb_device_budget *budget) {
    return budget->total_bytes - budget->margin_bytes / 2;
}

/* The cache has just gone back, so what is still free lies on pages that are partly in use. */
static bool widen_margin(ebb_tier_runtime *runtime) {
    ebb_device_budget *budget = &runtime->budget;
    ebb_tier_usage usage;
    if (!ebb_tier_ask_usage(runtime, &usage)) {
        return false;
    }
    size_t waste_bytes = ebb_excess(usage.reserved_bytes, usage.current_bytes) + budget->page_bytes;
    waste_bytes = ebb_min(waste_bytes, budget->total_bytes / 2);
    bool widens = waste_bytes > budget->waste_bytes;
    budget->waste_bytes = ebb_max(budget->waste_bytes, waste_bytes);
    return widens;
}

bool ebb_tier_try_reserve(ebb_tier_runtime *runtime, size_t size_bytes) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    ebb_device_budget *budget = &runtime->budget;
    size_t used_bytes = budget->unmovable_bytes + budget->resident_bytes;
    size_t growth_bytes = size_bytes ? size_bytes + budget->page_bytes : 0;
    if (!budget->page_bytes || runtime->closed || ebb_tier_has_failed(runtime) ||
        budget->reserved_bytes + growth_bytes <= limit_bytes(budget)) {
        return true;
    }
    /* Where the budget is overshot anyway, the cache is given back only once it has grown. */
    if (used_bytes + size_bytes > limit_bytes(budget)) {
        size_t cached_bytes = ebb_excess(budget->reserved_bytes, used_bytes + size_bytes);
        if (cached_bytes <= ebb_tier_margin_bytes(runtime)) {
            return true;
        }
        size_bytes = 0;
    }
    ebb_status status = callbacks->reserve(callbacks->context, size_bytes, limit_bytes(budget));
    budget->stirred = true;
    if (status == EBB_NO_MEMORY) {
        return !widen_margin(runtime);
    }
    (void)ebb_tier_ok(runtime, status);
    return true;
}

void ebb_tier_reserve(ebb_tier_runtime *runtime, size_t size_bytes) {
    ebb_device_budget *budget = &runtime->budget;
    size_t resident_bytes = SIZE_MAX;
    while (budget->resident_bytes < resident_bytes && !ebb_tier_try_reserve(runtime, size_bytes)) {
        resident_bytes = budget->resident_bytes;
        ebb_tier_clear(runtime, ebb_excess(size_bytes, budget->headroom_bytes));
    }
}
