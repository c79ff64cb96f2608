/* Closing: everything comes back to the device, or else nothing does. A device that is filled to
 * the brim would leave no room to use what did not fit. */
#include "memory/device/internal.h"

/* Once nothing is running, whatever the failure left unordered no longer matters. If the driver
 * still works, what is off the device can come back. */
static void recover(ebb_device *device, ebb_device_stream stream) {
    device->sched.lasting_error.status = EBB_OK;
    ebb_device_quiesce(device);
    ebb_device_drain(device, stream);
}

static void lift_budgets(ebb_device *device) {
    device->pool.cap_bytes = EBB_UNLIMITED_BYTES;
    ebb_device_learn_share(device, 0);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        EBB_EACH_BLOCK (block, &device->sched.by_role[role]) {
            EBB_EACH_DEVICE_PIECE (piece, block) {
                piece->base.placement = piece->owner ? EBB_PLACE_KEEP : piece->base.placement;
                piece->to_disk = false;
                ebb_device_rerack_piece(device, piece);
                ebb_sched_requeue(&device->sched, &piece->base);
            }
        }
    }
}

/* False if the allocator has no room. */
static bool start_fetch(ebb_device *device, ebb_device_piece *piece) {
    ebb_status status =
        piece->residence == EBB_AWAY ? ebb_device_start_fetch(device, piece) : EBB_OK;
    (void)ebb_device_ok(device, status == EBB_NO_MEMORY ? EBB_OK : status);
    return status != EBB_NO_MEMORY;
}

static bool give_up_fetch(ebb_device *device, ebb_device_piece *piece) {
    if (piece->residence == EBB_ARRIVING) {
        ebb_device_give_up_fetch(device, piece);
    }
    return true;
}

static bool bring_back(ebb_device *device, ebb_device_piece *piece) {
    if (start_fetch(device, piece) && piece->residence == EBB_ARRIVING) {
        (void)ebb_device_arrive(device, piece);
    }
    if (piece->residence == EBB_USABLE) {
        ebb_device_invalidate(device, piece);
        ebb_device_finish_transfers(device, piece);
    }
    return true;
}

/* Until `act` says no. One damaged block must not keep the others away, so failures go to `first`.
 */
static bool for_each(ebb_device *device, ebb_role role,
                     bool (*act)(ebb_device *, ebb_device_piece *), ebb_error *first) {
    bool goes_on = true;
    EBB_EACH_BLOCK (block, &device->sched.by_role[role]) {
        goes_on =
            goes_on && (ebb_device_is_broken(device) || act(device, ebb_device_pieces(block)));
        ebb_error_keep(first, ebb_error_raise(&device->sched.error));
    }
    return goes_on;
}

static bool has_room_to_compute(ebb_device *device) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    size_t size_bytes = device->budget.largest_growth_bytes;
    ebb_device_address address = 0;
    ebb_status status =
        size_bytes ? callbacks->obtain(callbacks->context, NULL, size_bytes, &address) : EBB_OK;
    if (status == EBB_OK && size_bytes) {
        status = callbacks->give_back(callbacks->context, NULL, address);
    }
    (void)ebb_device_ok(device, status == EBB_NO_MEMORY ? EBB_OK : status);
    return status != EBB_NO_MEMORY;
}

/* Takes the memory for all that is away, and so finds out. */
static bool all_will_fit(ebb_device *device, ebb_error *first) {
    size_t resident_bytes = device->budget.resident_bytes;
    bool fits = for_each(device, EBB_ROLE_PARAMETER, start_fetch, first) &&
                for_each(device, EBB_ROLE_GRADIENT, start_fetch, first) &&
                (device->budget.resident_bytes == resident_bytes || has_room_to_compute(device));
    ebb_error_keep(first, ebb_error_raise(&device->sched.error));
    return fits;
}

static void bring_all_or_nothing_back(ebb_device *device) {
    static const ebb_role ORDER[] = {EBB_ROLE_PARAMETER, EBB_ROLE_GRADIENT, EBB_ROLE_ACTIVATION};
    ebb_error first = {0};
    ebb_error_keep(&first, ebb_error_raise(&device->sched.error));
    device->pages_on = !all_will_fit(device, &first);
    if (!device->pages_on) {
        lift_budgets(device);
    }
    for (size_t i = 0; i < sizeof ORDER / sizeof *ORDER; i++) {
        (void)for_each(device, ORDER[i], device->pages_on ? give_up_fetch : bring_back, &first);
    }
    if (first.status != EBB_OK) {
        device->sched.error = first;
    }
}

ebb_status ebb_device_close(ebb_device *device, ebb_device_stream stream) {
    (void)ebb_device_lock(device);
    device->sched.stream = stream;
    if (ebb_device_is_broken(device)) {
        recover(device, stream);
    }
    ebb_sched_close(&device->sched);
    device->host = NULL;
    device->pool.cap_bytes = device->pool.limit_bytes;
    device->budget.headroom_bytes = 0;
    ebb_device_learn_share(device, 0);
    ebb_device_free_marks(device);
    (void)ebb_sched_bury(&device->sched, true);
    bring_all_or_nothing_back(device);
    while (ebb_device_remove_empty_slab(device)) {
    }
    return ebb_device_unlock(device);
}

bool ebb_device_is_paging(ebb_device *device) {
    (void)ebb_device_lock(device);
    bool is_paging = ebb_device_has_budget(device);
    (void)ebb_sched_unlock(&device->sched, EBB_OK);
    return is_paging;
}
