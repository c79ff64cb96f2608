/* Who goes next: keeps the two lines of requests, cuts them into transfers for an engine, and
 * tells those who wait. Makes no system call under its lock. Any thread may call it. */
#ifndef EBB_IO_BACKLOG_H
#define EBB_IO_BACKLOG_H

#include "io/jobs.h"

/* The requests and the traffic of one direction. */
typedef struct ebb_line {
    ebb_job *first;
    ebb_job *last;
    uint32_t in_flight;
    uint64_t moved_bytes;
    uint64_t busy_ns;
} ebb_line;

typedef struct ebb_backlog {
    const ebb_stripes *stripes;
    size_t block_bytes;
    uint32_t most_in_flight;
    pthread_mutex_t lock;
    pthread_cond_t ended; /* an awaited job has, or the last transfer of all */
    ebb_jobs jobs;
    ebb_line lines[2]; /* by ebb_direction */
    ebb_direction served_last;
    uint64_t counted_ns; /* busy time has been counted up to here */
} ebb_backlog;

void ebb_backlog_init(ebb_backlog *backlog, const ebb_stripes *stripes, size_t block_bytes,
                      uint32_t most_in_flight);
void ebb_backlog_destroy(ebb_backlog *backlog);

/* Queues all of the requests or none. `*room` tells whether a transfer could start now; if not,
 * the engine will come back by itself when one ends. */
ebb_status ebb_backlog_add(ebb_backlog *backlog, const ebb_request *requests, size_t count,
                           ebb_ticket *tickets, bool *room);

/* For the engine: hands out the next transfer, if there is one and room for it; takes it back. */
bool ebb_backlog_take(ebb_backlog *backlog, ebb_transfer *transfer);
void ebb_backlog_finish(ebb_backlog *backlog, const ebb_transfer *transfer);

ebb_status ebb_backlog_wait(ebb_backlog *backlog, ebb_ticket ticket);
void ebb_backlog_drain(ebb_backlog *backlog);

/* Fills in the counts of bytes and time. */
void ebb_backlog_count(ebb_backlog *backlog, ebb_queue_info *info);

#endif
