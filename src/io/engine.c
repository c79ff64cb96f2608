/* In the thread engine, each worker makes one blocking system call at a time. In the io_uring
 * engine, one worker submits and reaps, and sleeps in between.
 *
 * Callers never enter the ring themselves: the kernel would interrupt them with its completions,
 * and cancel their transfers when they exit. */
#include "io/engine.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "io/retry.h"
#include "os/file.h"
#include "os/ring.h"
#include "os/thread.h"

struct ebb_crew {
    ebb_backlog *backlog;
    void *(*work)(void *crew);
    ebb_os_ring *ring;       /* NULL in the thread engine, as are the next two */
    ebb_transfer *transfers; /* as many as can be in the ring */
    ebb_transfer *spare;     /* those that are not */
    uint32_t worker_count;
    pthread_t workers[];
};

static int64_t call(const ebb_transfer *transfer) {
    int descriptor = transfer->range.file->descriptor;
    char *buffer = transfer->buffer + transfer->moved_bytes;
    size_t size_bytes = transfer->range.size_bytes - transfer->moved_bytes;
    uint64_t offset = transfer->range.offset + transfer->moved_bytes;
    return transfer->direction == EBB_READ
               ? ebb_os_file_read(descriptor, buffer, size_bytes, offset)
               : ebb_os_file_write(descriptor, buffer, size_bytes, offset);
}

static void *work_by_calls(void *argument) {
    ebb_crew *crew = argument;
    ebb_transfer transfer;
    while (ebb_backlog_take(crew->backlog, true, &transfer)) {
        /* Each worker wakes the next, so one small request does not wake them all. */
        ebb_crew_wake(crew);
        while (!ebb_transfer_advance(&transfer, call(&transfer))) {
        }
        ebb_backlog_finish(crew->backlog, &transfer);
    }
    return NULL;
}

#ifdef EBB_HAVE_LIBURING
static void attempt(ebb_crew *crew, ebb_transfer *transfer) {
    const ebb_file_range *range = &transfer->range;
    size_t moved_bytes = transfer->moved_bytes;
    ebb_os_ring_add(crew->ring, transfer->direction == EBB_WRITE, range->file->descriptor,
                    transfer->buffer + moved_bytes, range->size_bytes - moved_bytes,
                    range->offset + moved_bytes, transfer);
}

static void add_spare(ebb_crew *crew, ebb_transfer *transfer) {
    transfer->next_spare = crew->spare;
    crew->spare = transfer;
}

static void fill_ring(ebb_crew *crew) {
    for (ebb_transfer taken; crew->spare && ebb_backlog_take(crew->backlog, false, &taken);) {
        ebb_transfer *transfer = crew->spare;
        crew->spare = transfer->next_spare;
        *transfer = taken;
        attempt(crew, transfer);
    }
}

static void finish(ebb_crew *crew, ebb_transfer *transfer) {
    ebb_backlog_finish(crew->backlog, transfer);
    add_spare(crew, transfer);
}

static void reap(ebb_crew *crew) {
    int64_t result = 0;
    for (ebb_transfer *transfer; (transfer = ebb_os_ring_reap(crew->ring, &result));) {
        if (ebb_transfer_advance(transfer, result)) {
            finish(crew, transfer);
        } else {
            attempt(crew, transfer);
        }
    }
}

/* Transfers that the kernel already has still complete; those that it did not take fail, unless
 * the refusal passes. */
static void survive_refusal(ebb_crew *crew, int errnum, uint32_t *refusals) {
    bool may_pass = errnum == EINTR || errnum == EAGAIN || errnum == EBUSY;
    if (may_pass && ebb_may_retry(refusals)) {
        return;
    }
    for (ebb_transfer *transfer; (transfer = ebb_os_ring_retract(crew->ring));) {
        transfer->errnum = errnum;
        finish(crew, transfer);
    }
    ebb_os_thread_nap();
}

static void *work_by_ring(void *argument) {
    ebb_crew *crew = argument;
    uint32_t refusals = 0; /* in a row */
    while (!crew->backlog->closed) {
        fill_ring(crew);
        int result = ebb_os_ring_enter(crew->ring);
        if (result < 0) {
            survive_refusal(crew, -result, &refusals);
        } else {
            refusals = 0;
        }
        reap(crew);
    }
    return NULL;
}

static const char *why_refused(int errnum) {
    switch (errnum) {
    case EPERM:
    case EACCES:
        return "io_uring is forbidden, by a container's seccomp filter or kernel.io_uring_disabled";
    case ENOSYS:
    case EOPNOTSUPP:
        return "this kernel or sandbox has no io_uring, or one older than Linux 5.6";
    default:
        return "cannot set io_uring up";
    }
}

static ebb_status open_ring(ebb_crew *crew) {
    uint32_t depth = crew->backlog->most_in_flight;
    crew->transfers = calloc(depth, sizeof *crew->transfers);
    if (!crew->transfers) {
        return ebb_out_of_memory("the io_uring engine");
    }
    for (uint32_t i = 0; i < depth; i++) {
        add_spare(crew, &crew->transfers[i]);
    }
    crew->work = work_by_ring;
    int result = ebb_os_ring_open(depth, &crew->ring);
    return result < 0 ? ebb_fail_errno(EBB_UNSUPPORTED, -result, "%s", why_refused(-result))
                      : EBB_OK;
}
#else
static ebb_status open_ring(ebb_crew *crew) {
    (void)crew;
    return ebb_fail(EBB_UNSUPPORTED, "Ebbtide was built without liburing, which io_uring needs");
}
#endif

static ebb_status start_workers(ebb_crew *crew, uint32_t count) {
    const char *name = crew->ring ? "ebbtide-uring" : "ebbtide-disk";
    for (; crew->worker_count < count; crew->worker_count++) {
        int result =
            ebb_os_thread_start(&crew->workers[crew->worker_count], name, crew->work, crew);
        if (result < 0) {
            return ebb_fail_errno(EBB_NO_MEMORY, -result, "cannot start a disk thread");
        }
    }
    return EBB_OK;
}

ebb_status ebb_crew_start(ebb_backlog *backlog, ebb_engine engine, uint32_t threads,
                          ebb_crew **crew) {
    ebb_crew *started = calloc(1, sizeof *started + threads * sizeof *started->workers);
    if (!started) {
        return ebb_out_of_memory("the disk threads");
    }
    *started = (ebb_crew){.backlog = backlog, .work = work_by_calls};
    ebb_status status = engine == EBB_ENGINE_URING ? open_ring(started) : EBB_OK;
    if (status == EBB_OK) {
        status = start_workers(started, started->ring ? 1 : threads);
    }
    if (status != EBB_OK) {
        ebb_crew_stop(started);
        return status;
    }
    *crew = started;
    return EBB_OK;
}

void ebb_crew_wake(ebb_crew *crew) {
    if (crew->ring) {
        ebb_os_ring_wake(crew->ring);
    } else {
        pthread_cond_signal(&crew->backlog->work);
    }
}

void ebb_crew_stop(ebb_crew *crew) {
    if (crew->worker_count > 0) { /* or else another engine may still be tried on the backlog */
        ebb_backlog_close(crew->backlog);
        ebb_crew_wake(crew);
    }
    for (uint32_t i = 0; i < crew->worker_count; i++) {
        pthread_join(crew->workers[i], NULL);
    }
    if (crew->ring) {
        ebb_os_ring_close(crew->ring);
    }
    free(crew->transfers);
    free(crew);
}

void ebb_crew_abandon(ebb_crew *crew) {
    if (crew->ring) {
        ebb_os_ring_abandon(crew->ring);
    }
}
