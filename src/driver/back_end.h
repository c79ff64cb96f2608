/* What a vendor's file provides. back_end.c does the rest of listing and opening. */
#ifndef EBB_DRIVER_BACK_END_H
#define EBB_DRIVER_BACK_END_H

#include "driver/driver.h"

/* A function of the vendor's library, and where the back end's state keeps its address. */
typedef struct ebb_symbol {
    const char *name;
    size_t offset_bytes;
} ebb_symbol;

/* Each function here gets the state with every symbol found. Only the last may acquire anything. */
typedef struct ebb_back_end {
    const char *name;
    const char *library;       /* the usual one */
    const char *oldest;        /* the first release that has every symbol */
    const ebb_symbol *symbols; /* up to one with no name */
    size_t state_bytes;        /* from calloc(), beginning with an ebb_driver; close() frees it */
    const ebb_driver_table *table;
    /* The table keeps its promises only for events and streams that are idle: see retiring.h. */
    bool needs_retiring;

    /* Starts the driver, and counts its devices. */
    ebb_status (*start)(ebb_driver *state, const char *library, int *count);
    /* `facts` is all zeros but for its ordinal. */
    ebb_status (*describe)(ebb_driver *state, ebb_device_facts *facts);
    /* Makes ready for the table's calls, on the device of `state->facts`. May be NULL. */
    ebb_status (*join)(ebb_driver *state);
} ebb_back_end;

extern const ebb_back_end ebb_cuda, ebb_hip, ebb_acl;

/* The table of a file whose functions have the members' names. */
#define EBB_DRIVER_TABLE                                                                          \
    {                                                                                             \
        .close = close_device, .stream_create = stream_create, .stream_destroy = stream_destroy,  \
        .stream_wait_event = stream_wait_event, .stream_synchronize = stream_synchronize,         \
        .event_create = event_create, .event_destroy = event_destroy,                             \
        .event_record = event_record, .event_query = event_query,                                 \
        .event_synchronize = event_synchronize, .event_elapsed = event_elapsed,                   \
        .copy_to_host = copy_to_host, .copy_to_device = copy_to_device, .fill_zeros = fill_zeros, \
        .host_pin = host_pin, .host_unpin = host_unpin, .host_map = host_map,                     \
        .memory_allocate = memory_allocate, .memory_free = memory_free                            \
    }

/* Zero for a time that runs backward. */
static inline uint64_t ebb_ns_of_ms(float milliseconds) {
    return milliseconds > 0 ? (uint64_t)((double)milliseconds * 1e6) : 0;
}

#endif
