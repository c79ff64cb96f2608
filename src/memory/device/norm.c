/* The gradient norm. The caller's kernel takes each gradient's share, mostly as that leaves. */
#include "memory/device/internal.h"

bool ebb_device_sum(ebb_device *device, ebb_device_piece *piece) {
    const ebb_device_callbacks *callbacks = &device->callbacks;
    ebb_device_use(device, piece);
    return !ebb_sched_has_failed(&device->sched) &&
           ebb_device_ok(device, callbacks->sum_squares(callbacks->context, piece->owner,
                                                        device->sched.stream));
}

/* No point of the step: whether the norm needs a gradient depends on where the plan has put it. */
static ebb_status fetch_and_sum(ebb_device *device, ebb_block *gradient) {
    ebb_device_piece *piece = ebb_device_pieces(gradient);
    ebb_hold *hold = NULL;
    ebb_status status = piece->residence == EBB_USABLE
                            ? EBB_OK
                            : ebb_sched_fetch(&device->sched, ebb_whole_span(gradient), &hold);
    if (status == EBB_OK && !ebb_sched_has_failed(&device->sched)) {
        (void)ebb_device_sum(device, piece);
    }
    ebb_sched_end_hold(&device->sched, hold);
    return status;
}

ebb_status ebb_device_sum_squares(ebb_device *device, ebb_device_stream stream,
                                  ebb_block *gradient) {
    if (!gradient || !ebb_device_pieces(gradient)->owner) {
        return ebb_fail(EBB_INVALID, "that is no adopted block");
    }
    bool is_due = ebb_sched_enter(&device->sched, stream) && !ebb_device_pieces(gradient)->summed;
    device->sched.norm_asked = true;
    return ebb_sched_leave(&device->sched, is_due ? fetch_and_sum(device, gradient) : EBB_OK);
}
