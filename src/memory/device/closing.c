/* Closing: everything comes back to the device, or else nothing does. A device that is filled to
 * the brim would leave no room to use what did not fit. */
#include "memory/device/internal.h"

/* Once nothing is running, whatever the failure left unordered no longer matters. If the driver
 * still works, what is off the device can come back. */
static void recover(ebb_tier_runtime *runtime, ebb_device_stream stream) {
    runtime->driver_error.status = EBB_OK;
    ebb_tier_quiesce(runtime);
    ebb_tier_drain(runtime, stream);
}

static void lift_budgets(ebb_tier_runtime *runtime) {
    runtime->pool.cap_bytes = EBB_UNLIMITED_BYTES;
    ebb_tier_learn_share(runtime, 0);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH_TIER_BLOCK (block, &runtime->by_role[role]) {
            EBB_EACH_PIECE (piece, block) {
                piece->placement = block->owner ? EBB_PLACE_KEEP : piece->placement;
                piece->to_disk = false;
                ebb_tier_rerack_piece(runtime, piece);
                ebb_tier_restand(runtime, piece);
            }
        }
    }
}

/* False if the allocator has no room. */
static bool start_fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    ebb_status status =
        piece->state == EBB_PIECE_ABSENT ? ebb_tier_start_fetch(runtime, piece) : EBB_OK;
    (void)ebb_tier_ok(runtime, status == EBB_NO_MEMORY ? EBB_OK : status);
    return status != EBB_NO_MEMORY;
}

static bool give_up_fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->state == EBB_PIECE_ARRIVING) {
        ebb_tier_give_up_fetch(runtime, piece);
    }
    return true;
}

static bool bring_back(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (start_fetch(runtime, piece) && piece->state == EBB_PIECE_ARRIVING) {
        (void)ebb_tier_arrive(runtime, piece);
    }
    if (piece->state == EBB_PIECE_RESIDENT) {
        ebb_tier_invalidate(runtime, piece);
        ebb_tier_finish_transfers(runtime, piece);
    }
    return true;
}

/* Until `act` says no. One damaged block must not keep the others away, so failures go to `first`.
 */
static bool for_each(ebb_tier_runtime *runtime, ebb_role role,
                     bool (*act)(ebb_tier_runtime *, ebb_tier_piece *), ebb_error *first) {
    bool goes_on = true;
    EBB_EACH_TIER_BLOCK (block, &runtime->by_role[role]) {
        goes_on = goes_on && (ebb_tier_is_broken(runtime) || act(runtime, block->pieces));
        ebb_error_keep(first, ebb_error_raise(&runtime->error));
    }
    return goes_on;
}

static bool has_room_to_compute(ebb_tier_runtime *runtime) {
    const ebb_tier_callbacks *callbacks = &runtime->callbacks;
    size_t size_bytes = runtime->budget.largest_growth_bytes;
    ebb_device_address address = 0;
    ebb_status status =
        size_bytes ? callbacks->obtain(callbacks->context, NULL, size_bytes, &address) : EBB_OK;
    if (status == EBB_OK && size_bytes) {
        status = callbacks->give_back(callbacks->context, NULL, address);
    }
    (void)ebb_tier_ok(runtime, status == EBB_NO_MEMORY ? EBB_OK : status);
    return status != EBB_NO_MEMORY;
}

/* Takes the memory for all that is away, and so finds out. */
static bool all_will_fit(ebb_tier_runtime *runtime, ebb_error *first) {
    size_t resident_bytes = runtime->budget.resident_bytes;
    bool fits = for_each(runtime, EBB_ROLE_PARAMETER, start_fetch, first) &&
                for_each(runtime, EBB_ROLE_GRADIENT, start_fetch, first) &&
                (runtime->budget.resident_bytes == resident_bytes || has_room_to_compute(runtime));
    ebb_error_keep(first, ebb_error_raise(&runtime->error));
    return fits;
}

static void bring_all_or_nothing_back(ebb_tier_runtime *runtime) {
    static const ebb_role ORDER[] = {EBB_ROLE_PARAMETER, EBB_ROLE_GRADIENT, EBB_ROLE_ACTIVATION};
    ebb_error first = {0};
    ebb_error_keep(&first, ebb_error_raise(&runtime->error));
    runtime->pages_on = !all_will_fit(runtime, &first);
    if (!runtime->pages_on) {
        lift_budgets(runtime);
    }
    for (size_t i = 0; i < sizeof ORDER / sizeof *ORDER; i++) {
        (void)for_each(runtime, ORDER[i], runtime->pages_on ? give_up_fetch : bring_back, &first);
    }
    if (first.status != EBB_OK) {
        runtime->error = first;
    }
}

ebb_status ebb_tier_close(ebb_tier_runtime *runtime, ebb_device_stream stream) {
    (void)ebb_tier_lock(runtime);
    runtime->stream = stream;
    if (ebb_tier_is_broken(runtime)) {
        recover(runtime, stream);
    }
    runtime->closed = true;
    runtime->host = NULL;
    runtime->pool.cap_bytes = runtime->pool.limit_bytes;
    runtime->course.on_course = false;
    runtime->activity = EBB_IDLE;
    runtime->budget.headroom_bytes = 0;
    ebb_tier_learn_share(runtime, 0);
    ebb_tier_keep_briefly(runtime, NULL);
    ebb_tier_free_marks(runtime);
    (void)ebb_tier_bury(runtime, true);
    bring_all_or_nothing_back(runtime);
    while (ebb_tier_remove_empty_slab(runtime)) {
    }
    return ebb_tier_unlock(runtime);
}

bool ebb_tier_is_paging(ebb_tier_runtime *runtime) {
    (void)ebb_tier_lock(runtime);
    bool is_paging = ebb_tier_has_budget(runtime);
    ebb_tier_unlock_quietly(runtime);
    return is_paging;
}
