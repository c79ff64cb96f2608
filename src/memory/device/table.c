/* What a device does for the scheduler: its side of sched/memory.h. */
#include "memory/device/internal.h"

/* While transfers wait for the host, it stays within this many points of the device: near enough to
 * start them in time, and far enough ahead for the device never to run out of work. */
enum {
    LEAD_POINTS = 8
};

static ebb_device_piece *own(const ebb_piece *piece) {
    return (ebb_device_piece *)piece;
}

static bool is_blank(const ebb_device_piece *piece) {
    return piece->residence == EBB_AWAY && ebb_device_is_all_zeros(piece);
}

static ebb_piece_state state(const ebb_piece *base) {
    const ebb_device_piece *piece = own(base);
    if (piece->residence != EBB_USABLE) {
        ebb_piece_state away = is_blank(piece) ? EBB_PIECE_BLANK : EBB_PIECE_ABSENT;
        return piece->residence == EBB_ARRIVING ? EBB_PIECE_ARRIVING : away;
    }
    if (!piece->outbound) {
        return EBB_PIECE_CHANGED;
    }
    return piece->line || piece->transfers > 0 ? EBB_PIECE_COPYING : EBB_PIECE_COPIED;
}

static void aim(ebb_sched *sched, ebb_piece *piece, ebb_level level) {
    own(piece)->to_disk = level == EBB_ON_DISK;
    ebb_device_rerack_piece(ebb_device_of(sched), own(piece));
}

static void start_copy(ebb_sched *sched, ebb_piece *piece) {
    ebb_device_write_out(ebb_device_of(sched), own(piece));
}

static void finish_copy(ebb_sched *sched, ebb_piece *piece) {
    if (!ebb_sched_has_failed(sched) &&
        ebb_device_advance(ebb_device_of(sched), own(piece), true)) {
        ebb_device_finish_transfers(ebb_device_of(sched), own(piece));
    }
}

/* The host may have had a transfer started since the piece was found to be copied. A gradient is
 * summed on its way out, so that the norm need not fetch it. */
static void release(ebb_sched *sched, ebb_piece *piece) {
    ebb_device *device = ebb_device_of(sched);
    bool summed = piece->block->role == EBB_ROLE_GRADIENT && !sched->norm_unused;
    finish_copy(sched, piece);
    if (state(piece) == EBB_PIECE_COPIED && !ebb_sched_has_failed(sched) &&
        (!summed || ebb_device_sum(device, own(piece)))) {
        own(piece)->summed = ebb_device_give_back(device, own(piece)) && summed;
    }
}

/* If the allocator refuses, the use will ask again, and more firmly. */
static bool fetch_ahead(ebb_device *device, ebb_device_piece *piece) {
    if (piece->segments->holds > 0) {
        return true; /* a task is about to work on it in mapped memory */
    }
    if (!ebb_device_try_reserve(device, piece->base.size_bytes)) {
        return false;
    }
    ebb_status status = ebb_device_start_fetch(device, piece);
    ebb_sched_requeue(&device->sched, &piece->base);
    (void)ebb_device_ok(device, status == EBB_NO_MEMORY ? EBB_OK : status);
    return status == EBB_OK;
}

/* The allocator may have less than the budget says: its memory fragments, and others take some. */
static void fetch_now(ebb_device *device, ebb_device_piece *piece) {
    ebb_sched *sched = &device->sched;
    ebb_device_reserve(device, piece->base.size_bytes);
    ebb_status status =
        ebb_sched_has_failed(sched) ? EBB_OK : ebb_device_start_fetch(device, piece);
    if (status == EBB_NO_MEMORY) {
        device->pages_on = !sched->is_open;
        (void)ebb_sched_make_room(sched, device->budget.total_bytes, EBB_REACH_ALL);
        status = ebb_sched_has_failed(sched) ? EBB_OK : ebb_device_start_fetch(device, piece);
    }
    (void)ebb_device_ok(device, status);
}

/* What a use needs goes first on the inward stream, and the fetches ahead follow it. */
static bool start_fetch(ebb_sched *sched, ebb_piece *base, bool needed) {
    ebb_device *device = ebb_device_of(sched);
    ebb_device_piece *piece = own(base);
    if (!needed) {
        return fetch_ahead(device, piece);
    }
    if (piece->residence == EBB_AWAY) {
        fetch_now(device, piece);
    }
    return piece->residence == EBB_ARRIVING && !ebb_sched_has_failed(sched) &&
           ebb_device_advance(device, piece, true);
}

static ebb_status finish_fetch(ebb_sched *sched, ebb_piece *piece, bool write) {
    ebb_device *device = ebb_device_of(sched);
    (void)start_fetch(sched, piece, true);
    if (!ebb_sched_has_failed(sched) && ebb_device_finish_arriving(device, own(piece)) && write) {
        ebb_device_invalidate(device, own(piece));
        ebb_device_finish_downloads(device, own(piece));
    }
    return EBB_OK;
}

static void cancel_fetch(ebb_sched *sched, ebb_piece *piece, bool wait) {
    if (wait || own(piece)->transfers == 0) {
        ebb_device_give_up_fetch(ebb_device_of(sched), own(piece));
    }
}

static bool was_exposed(ebb_sched *sched, ebb_piece *piece) {
    uint64_t last_turn = own(piece)->user_turn;
    own(piece)->user_turn = ebb_device_of(sched)->user_turn;
    return ebb_device_is_reachable(piece->block) && own(piece)->residence == EBB_USABLE &&
           own(piece)->user_turn != last_turn;
}

static void note_write(ebb_sched *sched, ebb_piece *piece) {
    if (own(piece)->residence == EBB_USABLE) {
        ebb_device_invalidate(ebb_device_of(sched), own(piece));
    }
}

static void advance_line(ebb_device *device, const ebb_list *line) {
    ebb_device_piece *piece = NULL;
    while (!ebb_sched_has_failed(&device->sched) &&
           (piece = EBB_ITEM(line->first, ebb_device_piece, line_link)) &&
           ebb_device_advance(device, piece, false)) {
    }
}

static void collect(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    ebb_device_collect(device);
    ebb_device_tend_pool(device);
    advance_line(device, &device->receiving);
}

/* Fetches have had first call on the buffers. */
static bool progress(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    advance_line(device, &device->sending);
    ebb_device_stage_fetches(device);
    bool awaits_room = sched->queues[EBB_QUEUE_WANTED].first &&
                       (sched->queues[EBB_QUEUE_LEAVING].first || sched->dying.first);
    return (awaits_room || device->sending.first || device->receiving.first) &&
           !ebb_sched_has_failed(sched) && ebb_device_catch_up(device, LEAD_POINTS);
}

/* What stayed would have to be copied again. */
static void settle(ebb_sched *sched) {
    for (ebb_piece_queue queue = EBB_QUEUE_LEAVING; queue <= EBB_QUEUE_SPARE; queue++) {
        EBB_EACH (ebb_piece, piece, sched->queues[queue], link) {
            if (!ebb_sched_has_failed(sched) && ebb_device_is_reachable(piece->block)) {
                ebb_sched_see_off(sched, piece);
            }
        }
    }
}

/* `.data` and fused kernels write without a trace, and comparing would cost as much as copying. */
static void distrust_copies(ebb_device *device) {
    ebb_sched *sched = &device->sched;
    device->user_turn++;
    for (int role = EBB_ROLE_PARAMETER; device->usable_copies && role <= EBB_ROLE_GRADIENT;
         role++) {
        EBB_EACH_BLOCK (block, &sched->by_role[role]) {
            ebb_piece *piece = block->pieces;
            note_write(sched, piece);
            if (piece->queue == EBB_QUEUE_LEAVING || piece->queue == EBB_QUEUE_SPARE) {
                ebb_sched_requeue(sched, piece);
            }
        }
    }
    device->usable_copies = false;
}

static void enter(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    ebb_device_end_stretch(device);
    if (!ebb_sched_is_inside(sched)) {
        distrust_copies(device);
    }
    ebb_device_collect(device);
    (void)ebb_sched_bury(sched, false);
}

/* A fetch that cannot end, as from a damaged disk, would hold its memory and fail every call. */
static void leave(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    if (sched->error.status != EBB_OK) {
        EBB_EACH (ebb_device_piece, piece, device->receiving, line_link) {
            ebb_device_give_up_fetch(device, piece);
        }
    }
    if (sched->rest.is_on) {
        ebb_device_set_headroom(sched); /* some of it has been taken since the check-in */
    }
    ebb_device_reserve(device, device->budget.headroom_bytes);
    ebb_device_begin_stretch(device);
}

/* Within a step, memory goes back only inside our calls. Whether a copy still used it would differ
 * from step to step, and so would the room that the next operator finds. */
static void before_unlock(ebb_sched *sched) {
    if (sched->activity == EBB_IDLE || !sched->is_open) {
        (void)ebb_sched_bury(sched, false);
    }
}

static void end_step(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    if (sched->choice.is_new) {
        device->budget.waste_bytes = 0; /* later steps will not move what this one did */
    }
    ebb_device_age_marks(device);
    ebb_device_forget_wants(device);
    device->last_load = device->load;
    device->load = (ebb_update_load){0};
    ebb_space_tidy(&device->space);
}

static ebb_status check_mode(ebb_sched *sched, ebb_state_mode mode) {
    const ebb_device_facts *facts = &ebb_device_of(sched)->driver->facts;
    if (mode == EBB_STATE_VIRTUAL && !facts->maps_host_memory) {
        return ebb_fail(EBB_UNSUPPORTED,
                        "%s cannot address host memory, which virtual optimizer state needs",
                        facts->name);
    }
    return EBB_OK;
}

const ebb_memory ebb_device_table = {.level = EBB_ON_DEVICE,
                                     .needs_notice = true,
                                     .enter = enter,
                                     .leave = leave,
                                     .settle = settle,
                                     .before_unlock = before_unlock,
                                     .observe = ebb_device_watch_host,
                                     .foresee = ebb_device_set_headroom,
                                     .occupancy = ebb_device_occupancy,
                                     .check_budget = ebb_device_check_budgets,
                                     .time_point = ebb_device_open_mark,
                                     .catch_up = ebb_device_take_all_times,
                                     .end_step = end_step,
                                     .describe = ebb_device_describe,
                                     .report = ebb_device_report,
                                     .check_mode = check_mode,
                                     .count = ebb_device_count_block,
                                     .retire = ebb_device_retire,
                                     .destroy = ebb_device_destroy_block,
                                     .state = state,
                                     .aim = aim,
                                     .start_copy = start_copy,
                                     .finish_copy = finish_copy,
                                     .release = release,
                                     .start_fetch = start_fetch,
                                     .finish_fetch = finish_fetch,
                                     .cancel_fetch = cancel_fetch,
                                     .was_exposed = was_exposed,
                                     .note_write = note_write,
                                     .collect = collect,
                                     .progress = progress,
                                     .batch_bytes = ebb_device_batch_bytes,
                                     .begin_slice = ebb_device_begin_slice,
                                     .finish_batch = ebb_device_finish_batch};
