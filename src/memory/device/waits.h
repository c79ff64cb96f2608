/* Every wait for an event, by its reason. Each reason stands at exactly one place in this folder,
 * and nothing else there waits for an event: so a test can take out each in turn. */
#ifndef EBB_DEVICE_WAITS_H
#define EBB_DEVICE_WAITS_H

#include "driver/driver.h"

typedef enum ebb_wait {
    EBB_WAIT_TO_EVICT,      /* the outward stream, for the work that makes a block */
    EBB_WAIT_TO_READ,       /* the same, for a segment that the host wants to see */
    EBB_WAIT_TO_FETCH,      /* the inward stream, for the last user of memory just obtained */
    EBB_WAIT_TO_OVERWRITE,  /* the inward stream, for the users of bytes that the host replaces */
    EBB_WAIT_FOR_FETCH,     /* the current stream, for a block that comes back */
    EBB_WAIT_FOR_NEW_BYTES, /* the current stream, for bytes that the host replaces */
    EBB_WAIT_FOR_LAST_USER, /* the current stream, for another that used the block before */
    EBB_WAIT_TO_GIVE_BACK,  /* the stream that the allocator knows, for the block's last user */
    EBB_WAIT_FOR_DOWNLOAD,  /* the host, for a copy into a buffer */
    EBB_WAIT_FOR_UPLOAD,    /* the host, for a copy out of one */
    EBB_WAIT_FOR_MAPPED,    /* the host, for an update that runs in one */
    EBB_WAIT_FOR_POINT,     /* the host, for the device to reach a point of the step */
    EBB_WAIT_COUNT
} ebb_wait;

ebb_status ebb_stream_waits(ebb_driver *driver, ebb_wait reason, ebb_device_stream stream,
                            ebb_device_event event);
ebb_status ebb_host_waits(ebb_driver *driver, ebb_wait reason, ebb_device_event event);

#endif
