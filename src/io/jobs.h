/* The table of requests that have a ticket. Jobs never move, so that ebb_jobs_running() needs no
 * lock; the other functions need the backlog's. */
#ifndef EBB_IO_JOBS_H
#define EBB_IO_JOBS_H

#include "io/transfer.h"

typedef struct ebb_job {
    _Atomic ebb_ticket running; /* `ticket` until the last transfer has ended, then 0 */
    ebb_ticket ticket;          /* a generation in the high half, the job's index in the low */
    bool lent;
    bool awaited;
    uint32_t in_flight;
    ebb_request rest;     /* what no transfer has been cut from yet */
    ebb_transfer failure; /* the first transfer that failed, if its errnum is set */
    struct ebb_job *next; /* in its line, or among the spare jobs */
} ebb_job;

enum {
    EBB_JOB_SEGMENTS = 24
};

/* All zeros is an empty table. */
typedef struct ebb_jobs {
    ebb_job *_Atomic segments[EBB_JOB_SEGMENTS]; /* each twice as long as the one before */
    size_t segment_count;
    ebb_job *spare;
    size_t spare_count;
} ebb_jobs;

void ebb_jobs_free(ebb_jobs *jobs);

/* Makes sure that ebb_jobs_lend() can be called `count` times. */
ebb_status ebb_jobs_provide(ebb_jobs *jobs, size_t count);

/* A job with a new ticket. */
ebb_job *ebb_jobs_lend(ebb_jobs *jobs, const ebb_request *request);

void ebb_jobs_retire(ebb_jobs *jobs, ebb_job *job);

/* NULL for a ticket that was retired or never issued. */
ebb_job *ebb_jobs_find(ebb_jobs *jobs, ebb_ticket ticket);

bool ebb_jobs_running(ebb_jobs *jobs, ebb_ticket ticket);

#endif
