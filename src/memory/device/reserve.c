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
static bool widen_margin(ebb_device *device) {
    ebb_device_budget *budget = &device->budget;
    ebb_device_usage usage;
    if (!ebb_device_ask_usage(device, &usage)) {
        return false;
    }
    size_t waste_bytes = ebb_excess(usage.reserved_bytes, usage.current_bytes) + budget->page_bytes;
    waste_bytes = ebb_min(waste_bytes, budget->total_bytes / 2);
    bool widens = waste_bytes > budget->waste_bytes;
    budget->waste_bytes = ebb_max(budget->waste_bytes, waste_bytes);
    return widens;
}

bool ebb_device_try_reserve(ebb_device *device, size_t size_bytes) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    ebb_device_budget *budget = &device->budget;
    size_t used_bytes = budget->unmovable_bytes + budget->resident_bytes;
    size_t growth_bytes = size_bytes ? size_bytes + budget->page_bytes : 0;
    if (!budget->page_bytes || !device->sched.is_open || ebb_sched_has_failed(&device->sched) ||
        budget->reserved_bytes + growth_bytes <= limit_bytes(budget)) {
        return true;
    }
    /* Where the budget is overshot anyway, the cache is given back only once it has grown. */
    if (used_bytes + size_bytes > limit_bytes(budget)) {
        size_t cached_bytes = ebb_excess(budget->reserved_bytes, used_bytes + size_bytes);
        if (cached_bytes <= ebb_device_margin_bytes(device)) {
            return true;
        }
        size_bytes = 0;
    }
    ebb_status status = callbacks->reserve(callbacks->context, size_bytes, limit_bytes(budget));
    budget->stirred = true;
    if (status == EBB_NO_MEMORY) {
        return !widen_margin(device);
    }
    (void)ebb_device_ok(device, status);
    return true;
}

void ebb_device_reserve(ebb_device *device, size_t size_bytes) {
    ebb_device_budget *budget = &device->budget;
    size_t resident_bytes = SIZE_MAX;
    while (budget->resident_bytes < resident_bytes && !ebb_device_try_reserve(device, size_bytes)) {
        resident_bytes = budget->resident_bytes;
        (void)ebb_sched_make_room(&device->sched, ebb_excess(size_bytes, budget->headroom_bytes),
                                  EBB_REACH_ALL);
    }
}

/* The headroom is there for just such allocations, unless the plan knew nothing of them. */
ebb_status ebb_device_make_room(ebb_device *device, ebb_device_stream stream, size_t size_bytes) {
    if (ebb_sched_enter(&device->sched, stream)) {
        size_t wanted_bytes = ebb_min(size_bytes, device->budget.total_bytes) +
                              (device->sched.choice.is_new ? device->budget.headroom_bytes : 0);
        ebb_device_learn_share(device, 0);
        (void)ebb_sched_make_room(
            &device->sched, ebb_excess(wanted_bytes, device->budget.headroom_bytes), EBB_REACH_ALL);
        ebb_device_reserve(device, wanted_bytes);
        ebb_device_tend_pool(device);
    }
    return ebb_sched_leave(&device->sched, EBB_OK);
}
