/* An engine takes transfers from a backlog and carries them out in the background. */
#ifndef EBB_IO_ENGINE_H
#define EBB_IO_ENGINE_H

#include "io/backlog.h"

typedef struct ebb_engine_table {
    ebb_engine kind;
    /* On failure nothing is left running. */
    ebb_status (*start)(ebb_backlog *backlog, uint32_t threads, void **engine);
    /* The backlog has new work. */
    void (*wake)(void *engine);
    /* Frees the engine. The backlog is idle. */
    void (*stop)(void *engine);
    /* In the child of a fork: closes descriptors, and takes no lock. */
    void (*abandon)(void *engine);
} ebb_engine_table;

extern const ebb_engine_table ebb_uring_engine;
extern const ebb_engine_table ebb_thread_engine;

#endif
