#include "memory/ram/sharing.h"

#include "memory/ram/internal.h"

static ebb_share share(ebb_ram *ram, size_t held_bytes, size_t coming_bytes) {
    const ebb_budget *budget = &ram->budget;
    ebb_pages *pages = &ram->store.pages;
    ebb_observe(ram, ebb_max(coming_bytes, 1));
    size_t fixed_bytes = ebb_fixed_bytes(ram);
    size_t need_bytes = ebb_excess(budget->other_bytes, held_bytes) + fixed_bytes;
    size_t room_bytes = ebb_excess(budget->total_bytes, need_bytes + budget->margin_bytes);
    /* Tensors of the host that can move keep a part. */
    size_t movable_bytes = ebb_excess(ebb_pages_used_bytes(pages), fixed_bytes);
    size_t kept_bytes = ebb_sched_on_model_thread(&ram->sched)
                            ? ebb_min(movable_bytes, room_bytes / 4)
                            : movable_bytes;
    size_t share_bytes = ebb_excess(room_bytes, kept_bytes);
    if (coming_bytes > 0 && held_bytes + coming_bytes <= share_bytes) {
        (void)ebb_sched_make_room(&ram->sched, coming_bytes, ebb_thread_reach(ram));
        ebb_pages_trim(pages, ebb_excess(pages->limit_bytes, coming_bytes));
    }
    return (ebb_share){share_bytes, ebb_workable_budget(budget, need_bytes), budget->total_bytes};
}

ebb_share ebb_ram_share(ebb_ram *ram, size_t held_bytes, size_t coming_bytes, size_t least_bytes) {
    ebb_share found = {.most_bytes = SIZE_MAX};
    ebb_sched_lock(&ram->sched);
    if (ram->sched.is_open) {
        found = share(ram, held_bytes, coming_bytes);
    }
    if (ram->sched.is_open && least_bytes > 0) {
        ebb_note_need(ram, ebb_excess(held_bytes, least_bytes));
    }
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return found;
}

ebb_status ebb_ram_check_watched(ebb_ram *ram) {
    ebb_sched_lock(&ram->sched);
    return ebb_sched_unlock(&ram->sched,
                            ram->sched.is_open ? ebb_ram_check_budget(&ram->sched) : EBB_OK);
}
