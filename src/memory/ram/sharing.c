#include "memory/ram/sharing.h"

#include "memory/ram/internal.h"

static size_t fixed_pool_bytes(const ebb_runtime *runtime) {
    return ebb_unmovable_bytes(runtime) + runtime->session.shelf_bytes[EBB_SHELF_FIXED];
}

static ebb_share share(ebb_runtime *runtime, size_t held_bytes, size_t coming_bytes) {
    const ebb_budget *budget = &runtime->session.budget;
    ebb_pages *pages = &runtime->store.pages;
    ebb_observe(runtime, ebb_max(coming_bytes, 1));
    size_t fixed_bytes = fixed_pool_bytes(runtime);
    size_t need_bytes = ebb_excess(budget->other_bytes, held_bytes) + fixed_bytes;
    size_t room_bytes = ebb_excess(budget->total_bytes, need_bytes + budget->margin_bytes);
    /* Tensors of the host that can move keep a part. Only the driver can send live ones away. */
    size_t movable_bytes = ebb_excess(ebb_pages_used_bytes(pages), fixed_bytes);
    size_t kept_bytes =
        ebb_is_driver(runtime) ? ebb_min(movable_bytes, room_bytes / 4) : movable_bytes;
    size_t share_bytes = ebb_excess(room_bytes, kept_bytes);
    if (coming_bytes > 0 && held_bytes + coming_bytes <= share_bytes) {
        (void)ebb_make_room(runtime, coming_bytes,
                            ebb_is_driver(runtime) ? EBB_REACH_ALL : EBB_REACH_ACTIVATIONS);
        ebb_pages_trim(pages, ebb_excess(pages->limit_bytes, coming_bytes));
    }
    return (ebb_share){share_bytes, ebb_workable_budget(budget, need_bytes), budget->total_bytes};
}

ebb_share ebb_runtime_share(ebb_runtime *runtime, size_t held_bytes, size_t coming_bytes) {
    ebb_lock(runtime);
    ebb_share found = ebb_is_open(runtime) ? share(runtime, held_bytes, coming_bytes)
                                           : (ebb_share){.most_bytes = SIZE_MAX};
    (void)ebb_unlock(runtime, EBB_OK);
    return found;
}

static void note_need(ebb_runtime *runtime, size_t spare_bytes) {
    ebb_budget *budget = &runtime->session.budget;
    size_t need_bytes = ebb_excess(budget->other_bytes, spare_bytes) + fixed_pool_bytes(runtime);
    budget->need_bytes = ebb_max(budget->need_bytes, need_bytes);
    budget->need_peak_bytes = ebb_max(budget->need_peak_bytes, need_bytes);
    budget->peak_bytes =
        ebb_max(budget->peak_bytes, budget->other_bytes + runtime->store.pages.held_bytes);
}

ebb_share ebb_runtime_watch(ebb_runtime *runtime, size_t held_bytes, size_t least_bytes) {
    ebb_share found = {.most_bytes = SIZE_MAX};
    ebb_lock(runtime);
    if (ebb_is_open(runtime)) {
        found = share(runtime, held_bytes, 0);
        note_need(runtime, ebb_excess(held_bytes, least_bytes));
    }
    (void)ebb_unlock(runtime, EBB_OK);
    return found;
}

ebb_status ebb_runtime_check_watched(ebb_runtime *runtime) {
    ebb_lock(runtime);
    return ebb_unlock(runtime, ebb_is_open(runtime) ? ebb_check_budget(runtime) : EBB_OK);
}
