#include "memory/device/waits.h"

#include "base/error.h"

static const char *const PURPOSES[EBB_WAIT_COUNT] = {
    [EBB_WAIT_TO_EVICT] = "to copy a tensor off the device",
    [EBB_WAIT_TO_READ] = "to read part of a tensor",
    [EBB_WAIT_TO_FETCH] = "to copy a tensor to the device",
    [EBB_WAIT_TO_OVERWRITE] = "to overwrite part of a tensor",
    [EBB_WAIT_FOR_FETCH] = "for a tensor to come back",
    [EBB_WAIT_FOR_NEW_BYTES] = "for a tensor's new bytes",
    [EBB_WAIT_FOR_LAST_USER] = "for a tensor that another stream has used",
    [EBB_WAIT_TO_GIVE_BACK] = "to free a tensor that another stream has used",
    [EBB_WAIT_FOR_DOWNLOAD] = "for a copy from the device",
    [EBB_WAIT_FOR_UPLOAD] = "for a copy to the device",
    [EBB_WAIT_FOR_MAPPED] = "for an update in mapped memory",
    [EBB_WAIT_FOR_POINT] = "for the device to catch up"};

static ebb_status explain(ebb_status status, ebb_wait reason) {
    return status == EBB_OK
               ? EBB_OK
               : ebb_fail(status, "%s, while waiting %s", ebb_last_error(), PURPOSES[reason]);
}

ebb_status ebb_stream_waits(ebb_driver *driver, ebb_wait reason, ebb_device_stream stream,
                            ebb_device_event event) {
    return explain(driver->table->stream_wait_event(driver, stream, event), reason);
}

ebb_status ebb_host_waits(ebb_driver *driver, ebb_wait reason, ebb_device_event event) {
    return explain(driver->table->event_synchronize(driver, event), reason);
}
