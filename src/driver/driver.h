/* An accelerator, as far as moving bytes to and from it goes: streams, events, copies and memory.
 * Nothing here computes. Each vendor's back end is one table of functions.
 *
 * Any thread may call any function, and if it has a current device finds that unchanged afterwards.
 * A failure's message names the driver's call and its error. The status is EBB_NO_MEMORY if memory
 * was refused, EBB_UNSUPPORTED if the driver or the device lacks something, and else EBB_IO. Work
 * on a stream can fail after its call has returned: a later call then reports it. */
#ifndef EBB_DRIVER_DRIVER_H
#define EBB_DRIVER_DRIVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ebbtide/status.h"

/* A stream is the driver's own handle, so a framework's is passed as it is, and NULL is the
 * device's default stream. An event must come from the table. */
typedef struct ebb_driver_stream *ebb_device_stream;
typedef struct ebb_driver_event *ebb_device_event;

/* An address that the device can use. The host must never follow it. */
typedef uint64_t ebb_device_address;

typedef struct ebb_device_facts {
    char name[128];
    int ordinal;
    int driver_version;    /* 12040 is 12.4, and 0 is unknown */
    uint64_t memory_bytes; /* 0 in a list, if the driver tells only of the current device */
    bool maps_host_memory; /* whether host_map() can work */
} ebb_device_facts;

typedef struct ebb_driver_table ebb_driver_table;

/* A back end's own state follows these members. Call as `device->table->copy_to_host(device, ...)`.
 */
typedef struct ebb_driver {
    const ebb_driver_table *table;
    ebb_device_facts facts;
    struct ebb_retiring *retiring; /* may be NULL */
} ebb_driver;

struct ebb_driver_table {
    /* Everything made through the device has been destroyed, freed or unpinned before. The handle
     * is gone even on failure. It may wait for work that destroyed events were part of. */
    ebb_status (*close)(ebb_driver *device);

    /* The new stream is ordered against no other, not even the default one, except by events. */
    ebb_status (*stream_create)(ebb_driver *device, ebb_device_stream *stream);
    /* Work already on the stream still runs. The call may or may not wait for it. */
    ebb_status (*stream_destroy)(ebb_driver *device, ebb_device_stream stream);
    /* Later work on `stream` waits for what `event` holds at this call, so the event may be
     * recorded again or destroyed at once. The host does not wait. */
    ebb_status (*stream_wait_event)(ebb_driver *device, ebb_device_stream stream,
                                    ebb_device_event event);
    ebb_status (*stream_synchronize)(ebb_driver *device, ebb_device_stream stream);

    /* An event that was never recorded counts as done. Untimed events cost less. */
    ebb_status (*event_create)(ebb_driver *device, bool timed, ebb_device_event *event);
    ebb_status (*event_destroy)(ebb_driver *device, ebb_device_event event);
    /* The event now holds all work put on `stream` so far, and forgets what it held. */
    ebb_status (*event_record)(ebb_driver *device, ebb_device_event event,
                               ebb_device_stream stream);
    ebb_status (*event_query)(ebb_driver *device, ebb_device_event event, bool *done);
    ebb_status (*event_synchronize)(ebb_driver *device, ebb_device_event event);
    /* Both events are timed, recorded and done. The result is good to about a microsecond, and to
     * 24 bits; it is zero if `end` came first. */
    ebb_status (*event_elapsed)(ebb_driver *device, ebb_device_event start, ebb_device_event end,
                                uint64_t *elapsed_ns);

    /* Copies run in the stream's order. Keep both sides as they are until an event says that the
     * copy is done. With pinned host memory the call returns at once, and the host's side must lie
     * within one pinned range. With other memory it may or may not wait for the stream, and may
     * read the host's side at once: what the host is to send must be there before the call. */
    ebb_status (*copy_to_host)(ebb_driver *device, void *to, ebb_device_address from,
                               size_t size_bytes, ebb_device_stream stream);
    ebb_status (*copy_to_device)(ebb_driver *device, ebb_device_address to, const void *from,
                                 size_t size_bytes, ebb_device_stream stream);
    ebb_status (*fill_zeros)(ebb_driver *device, ebb_device_address to, size_t size_bytes,
                             ebb_device_stream stream);

    /* Pins whole pages of the caller's private memory, which must not be remapped or dropped until
     * they are unpinned. Pinned ranges may not overlap. It is slow, and may be refused: the memory
     * is then as it was, and still serves for copies. */
    ebb_status (*host_pin)(ebb_driver *device, void *address, size_t size_bytes);
    /* Takes the start of a pinned range that no stream uses any more. It may or may not wait for
     * the whole device. */
    ebb_status (*host_unpin)(ebb_driver *device, void *address);
    /* Where the device's own computations find the pinned range that starts at `address`. That
     * address does not serve for copies or fills. */
    ebb_status (*host_map)(ebb_driver *device, void *address, ebb_device_address *mapped);

    /* For programs with no allocator of their own. No stream may still use what is freed. */
    ebb_status (*memory_allocate)(ebb_driver *device, size_t size_bytes,
                                  ebb_device_address *address);
    ebb_status (*memory_free)(ebb_driver *device, ebb_device_address address);
};

/* Which driver to load. */
typedef struct ebb_driver_name {
    const char *back_end; /* "CUDA", "HIP" or "ACL" */
    /* The driver's file, or any library that depends on it: naming a framework's library finds the
     * very copy that the framework uses. NULL is the system's. */
    const char *library;
} ebb_driver_name;

/* With no driver or no device, these two fail with EBB_UNSUPPORTED and say which is missing. */

/* Facts about the first `capacity` devices, and how many there are. Starts no context. */
ebb_status ebb_driver_list(ebb_driver_name name, ebb_device_facts *facts, int capacity, int *count);

/* Works in the context that PyTorch uses. For ACL, that must be this thread's current one. */
ebb_status ebb_driver_open(ebb_driver_name name, int ordinal, ebb_driver **device);

#endif
