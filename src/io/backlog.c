#include "io/backlog.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "os/clock.h"

/* Segment n holds the indices from 2^(n + FIRST_BIT) up to twice that, so an index's highest bit
 * names its segment, and no ticket is 0. */
enum {
    FIRST_BIT = 8
};

#define GENERATION ((ebb_ticket)1 << 32)

/* The job that has the ticket's index, in whichever generation. NULL if there is none. */
static ebb_job *job_at(ebb_backlog *backlog, ebb_ticket ticket) {
    uint32_t index = (uint32_t)ticket;
    if (index < (1U << FIRST_BIT)) {
        return NULL;
    }
    int bit = 31 - __builtin_clz(index);
    ebb_job *segment = backlog->segments[bit - FIRST_BIT];
    return segment ? &segment[index - (1U << bit)] : NULL;
}

static void add_spare(ebb_backlog *backlog, ebb_job *job) {
    job->next = backlog->spare;
    backlog->spare = job;
    backlog->spare_count++;
}

static ebb_status provide_spares(ebb_backlog *backlog, size_t count) {
    while (backlog->spare_count < count) {
        size_t length = (size_t)1 << (backlog->segment_count + FIRST_BIT);
        ebb_job *segment =
            backlog->segment_count < EBB_JOB_SEGMENTS ? calloc(length, sizeof *segment) : NULL;
        if (!segment) {
            return ebb_out_of_memory("disk requests");
        }
        for (size_t i = 0; i < length; i++) {
            segment[i].ticket = length + i;
            add_spare(backlog, &segment[i]);
        }
        backlog->segments[backlog->segment_count++] = segment;
    }
    return EBB_OK;
}

static uint32_t in_flight(const ebb_backlog *backlog) {
    return backlog->lines[EBB_READ].in_flight + backlog->lines[EBB_WRITE].in_flight;
}

static bool any_waiting(const ebb_backlog *backlog) {
    return backlog->lines[EBB_READ].first || backlog->lines[EBB_WRITE].first;
}

static bool can_start(const ebb_backlog *backlog) {
    return any_waiting(backlog) && in_flight(backlog) < backlog->most_in_flight;
}

static bool is_idle(const ebb_backlog *backlog) {
    return in_flight(backlog) == 0 && !any_waiting(backlog);
}

/* Comes before every change to what is in flight. */
static void count_busy_time(ebb_backlog *backlog) {
    uint64_t now_ns = ebb_os_now_ns();
    uint64_t elapsed_ns = now_ns - backlog->counted_ns;
    uint32_t sharers = in_flight(backlog);
    for (size_t i = 0; i < 2 && sharers > 0; i++) {
        backlog->lines[i].busy_ns += elapsed_ns * backlog->lines[i].in_flight / sharers;
    }
    backlog->counted_ns = now_ns;
}

void ebb_backlog_init(ebb_backlog *backlog, const ebb_stripes *stripes, size_t block_bytes,
                      uint32_t most_in_flight) {
    *backlog = (ebb_backlog){
        .stripes = stripes, .block_bytes = block_bytes, .most_in_flight = most_in_flight};
    pthread_mutex_init(&backlog->lock, NULL);
    pthread_cond_init(&backlog->ended, NULL);
    pthread_cond_init(&backlog->work, NULL);
}

void ebb_backlog_destroy(ebb_backlog *backlog) {
    for (size_t i = 0; i < backlog->segment_count; i++) {
        free(backlog->segments[i]);
    }
    pthread_cond_destroy(&backlog->work);
    pthread_cond_destroy(&backlog->ended);
    pthread_mutex_destroy(&backlog->lock);
}

static ebb_ticket start_job(ebb_backlog *backlog, const ebb_request *request) {
    ebb_job *job = backlog->spare;
    backlog->spare = job->next;
    backlog->spare_count--;
    job->ticket += GENERATION;
    job->unclaimed = true;
    job->rest = *request;
    job->failure.errnum = 0;
    job->next = NULL;
    if (request->size_bytes > 0) {
        ebb_line *line = &backlog->lines[request->direction];
        job->running = job->ticket;
        *(line->first ? &line->last->next : &line->first) = job;
        line->last = job;
    }
    return job->ticket;
}

ebb_status ebb_backlog_add(ebb_backlog *backlog, const ebb_request *requests, size_t count,
                           ebb_ticket *tickets, bool *room) {
    pthread_mutex_lock(&backlog->lock);
    ebb_status status = provide_spares(backlog, count);
    for (size_t i = 0; status == EBB_OK && i < count; i++) {
        tickets[i] = start_job(backlog, &requests[i]);
    }
    *room = in_flight(backlog) < backlog->most_in_flight;
    pthread_mutex_unlock(&backlog->lock);
    return status;
}

/* When both lines wait, each gets half of the depth; with one place between them, they alternate.
 */
static ebb_direction whose_turn(const ebb_backlog *backlog) {
    const ebb_line *reads = &backlog->lines[EBB_READ];
    const ebb_line *writes = &backlog->lines[EBB_WRITE];
    if (!reads->first || !writes->first) {
        return reads->first ? EBB_READ : EBB_WRITE;
    }
    if (reads->in_flight != writes->in_flight) {
        return reads->in_flight < writes->in_flight ? EBB_READ : EBB_WRITE;
    }
    return backlog->served_last == EBB_WRITE ? EBB_READ : EBB_WRITE;
}

static ebb_transfer cut_transfer(const ebb_backlog *backlog, ebb_line *line) {
    ebb_job *job = line->first;
    ebb_request *rest = &job->rest;
    ebb_file_range range = ebb_stripes_locate(backlog->stripes, rest->offset);
    range.size_bytes = ebb_min(ebb_min(range.size_bytes, backlog->block_bytes), rest->size_bytes);
    ebb_transfer transfer = {
        .job = job, .direction = rest->direction, .buffer = rest->buffer, .range = range};
    rest->buffer = transfer.buffer + range.size_bytes;
    rest->offset += range.size_bytes;
    rest->size_bytes -= range.size_bytes;
    if (rest->size_bytes == 0) {
        line->first = job->next;
    }
    job->in_flight++;
    line->in_flight++;
    return transfer;
}

bool ebb_backlog_take(ebb_backlog *backlog, bool wait, ebb_transfer *transfer) {
    pthread_mutex_lock(&backlog->lock);
    while (wait && !backlog->closed && !can_start(backlog)) {
        pthread_cond_wait(&backlog->work, &backlog->lock);
    }
    bool taken = can_start(backlog);
    if (taken) {
        count_busy_time(backlog);
        backlog->served_last = whose_turn(backlog);
        *transfer = cut_transfer(backlog, &backlog->lines[backlog->served_last]);
    }
    pthread_mutex_unlock(&backlog->lock);
    return taken;
}

static void give_up(ebb_line *line, ebb_job *job, const ebb_transfer *failure) {
    job->failure = *failure;
    /* A job that is only partly cut is at the head of its line. */
    if (job->rest.size_bytes > 0) {
        job->rest.size_bytes = 0;
        line->first = job->next;
    }
}

void ebb_backlog_finish(ebb_backlog *backlog, const ebb_transfer *transfer) {
    ebb_line *line = &backlog->lines[transfer->direction];
    ebb_job *job = transfer->job;
    pthread_mutex_lock(&backlog->lock);
    count_busy_time(backlog);
    line->in_flight--;
    job->in_flight--;
    if (transfer->errnum == 0) {
        line->moved_bytes += transfer->range.size_bytes;
    } else if (job->failure.errnum == 0) {
        give_up(line, job, transfer);
    }
    bool job_ended = job->in_flight == 0 && job->rest.size_bytes == 0;
    if (job_ended) {
        job->running = 0;
    }
    bool announce = job_ended && (!job->unclaimed || is_idle(backlog));
    pthread_mutex_unlock(&backlog->lock);
    if (announce) {
        pthread_cond_broadcast(&backlog->ended);
    }
}

bool ebb_backlog_is_running(ebb_backlog *backlog, ebb_ticket ticket) {
    ebb_job *job = job_at(backlog, ticket);
    return job && job->running == ticket;
}

ebb_status ebb_backlog_wait(ebb_backlog *backlog, ebb_ticket ticket) {
    pthread_mutex_lock(&backlog->lock);
    ebb_job *job = job_at(backlog, ticket);
    if (!job || job->ticket != ticket || !job->unclaimed) {
        pthread_mutex_unlock(&backlog->lock);
        return ebb_fail(EBB_INVALID, "ticket %" PRIu64 " is unknown, or was already waited for",
                        ticket);
    }
    job->unclaimed = false;
    while (job->running) {
        pthread_cond_wait(&backlog->ended, &backlog->lock);
    }
    ebb_transfer failure = job->failure;
    add_spare(backlog, job);
    pthread_mutex_unlock(&backlog->lock);
    return failure.errnum == 0 ? EBB_OK : ebb_transfer_fail(&failure);
}

void ebb_backlog_close(ebb_backlog *backlog) {
    pthread_mutex_lock(&backlog->lock);
    while (!is_idle(backlog)) {
        pthread_cond_wait(&backlog->ended, &backlog->lock);
    }
    backlog->closed = true;
    pthread_mutex_unlock(&backlog->lock);
    pthread_cond_broadcast(&backlog->work);
}

void ebb_backlog_count(ebb_backlog *backlog, ebb_queue_info *info) {
    pthread_mutex_lock(&backlog->lock);
    count_busy_time(backlog);
    info->read_bytes = backlog->lines[EBB_READ].moved_bytes;
    info->written_bytes = backlog->lines[EBB_WRITE].moved_bytes;
    info->read_ns = backlog->lines[EBB_READ].busy_ns;
    info->write_ns = backlog->lines[EBB_WRITE].busy_ns;
    pthread_mutex_unlock(&backlog->lock);
}
