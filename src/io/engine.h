/* The crew: the threads that take transfers from a backlog and carry them out, by either engine. */
#ifndef EBB_IO_ENGINE_H
#define EBB_IO_ENGINE_H

#include "io/backlog.h"

typedef struct ebb_crew ebb_crew;

/* `threads` is for the thread engine. On failure nothing is left running. */
ebb_status ebb_crew_start(ebb_backlog *backlog, ebb_engine engine, uint32_t threads,
                          ebb_crew **crew);

/* The backlog has new work. */
void ebb_crew_wake(ebb_crew *crew);

/* Waits for every transfer, and frees the crew. */
void ebb_crew_stop(ebb_crew *crew);

/* In the child of a fork: closes descriptors, and takes no lock. */
void ebb_crew_abandon(ebb_crew *crew);

#endif
