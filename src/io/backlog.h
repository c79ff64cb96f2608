/* Who goes next: keeps the requests that have a ticket in two lines, cuts them into transfers for
 * an engine, and tells those who wait. Any thread may call it. */
#ifndef EBB_IO_BACKLOG_H
#define EBB_IO_BACKLOG_H

#include "io/transfer.h"

/* A request with a ticket. Jobs never move, so that ebb_backlog_is_running() needs no lock. */
typedef struct ebb_job {
    _Atomic ebb_ticket running; /* `ticket` until the last transfer has ended, then 0 */
    ebb_ticket ticket;          /* a generation in the high half, the job's index in the low */
    bool unclaimed;             /* the ticket is issued, and nobody has come to wait for it */
    uint32_t in_flight;
    ebb_request rest;     /* what no transfer has been cut from yet */
    ebb_transfer failure; /* the first transfer that failed, if its errnum is set */
    struct ebb_job *next; /* in its line, or among the spare jobs */
} ebb_job;

enum {
    EBB_JOB_SEGMENTS = 24
};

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
    pthread_cond_t work;  /* the thread engine's workers sleep on it */
    atomic_bool closed;
    ebb_job *_Atomic segments[EBB_JOB_SEGMENTS]; /* each twice as long as the one before */
    size_t segment_count;
    ebb_job *spare;
    size_t spare_count;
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

/* For the engine: hands out the next transfer, if there is one and room for it; takes it back.
 * With `wait` it sleeps on `work` for one, and is false only once the backlog is closed. */
bool ebb_backlog_take(ebb_backlog *backlog, bool wait, ebb_transfer *transfer);
void ebb_backlog_finish(ebb_backlog *backlog, const ebb_transfer *transfer);

bool ebb_backlog_is_running(ebb_backlog *backlog, ebb_ticket ticket);
ebb_status ebb_backlog_wait(ebb_backlog *backlog, ebb_ticket ticket);

/* Waits for every transfer, and then sends the workers away. */
void ebb_backlog_close(ebb_backlog *backlog);

/* Fills in the counts of bytes and time. */
void ebb_backlog_count(ebb_backlog *backlog, ebb_queue_info *info);

#endif
