/* The io_uring engine: one service thread submits and reaps, and sleeps in between.
 *
 * Callers never enter the ring themselves: the kernel would interrupt them with its completions,
 * and cancel their transfers when they exit. */
#include "base/error.h"
#include "io/engine.h"

#ifdef EBB_HAVE_LIBURING

#include <errno.h>
#include <stdlib.h>

#include "io/retry.h"
#include "os/ring.h"
#include "os/thread.h"

typedef struct service {
    ebb_backlog *backlog;
    ebb_os_ring *ring;
    pthread_t thread;
    atomic_bool stopping;
    uint32_t refusals; /* in a row */
    uint32_t spare_count;
    ebb_transfer **spares; /* a stack of the `transfers` that are not in flight */
    ebb_transfer transfers[];
} service;

static void attempt(service *self, ebb_transfer *transfer) {
    const ebb_file_range *range = &transfer->range;
    size_t moved_bytes = transfer->moved_bytes;
    ebb_os_ring_add(self->ring, transfer->direction == EBB_WRITE, range->file->descriptor,
                    transfer->buffer + moved_bytes, range->size_bytes - moved_bytes,
                    range->offset + moved_bytes, transfer);
}

static void fill_ring(service *self) {
    while (self->spare_count > 0 &&
           ebb_backlog_take(self->backlog, self->spares[self->spare_count - 1])) {
        attempt(self, self->spares[--self->spare_count]);
    }
}

static void finish(service *self, ebb_transfer *transfer) {
    ebb_backlog_finish(self->backlog, transfer);
    self->spares[self->spare_count++] = transfer;
}

static void reap(service *self) {
    int64_t result = 0;
    for (ebb_transfer *transfer; (transfer = ebb_os_ring_reap(self->ring, &result));) {
        if (ebb_transfer_advance(transfer, result)) {
            finish(self, transfer);
        } else {
            attempt(self, transfer);
        }
    }
}

/* Transfers that the kernel already has still complete; those that it did not take fail, unless
 * the refusal passes. */
static void survive_refusal(service *self, int errnum) {
    bool may_pass = errnum == EINTR || errnum == EAGAIN || errnum == EBUSY;
    if (may_pass && ebb_may_retry(&self->refusals)) {
        return;
    }
    for (ebb_transfer *transfer; (transfer = ebb_os_ring_retract(self->ring));) {
        transfer->errnum = errnum;
        finish(self, transfer);
    }
    ebb_os_thread_nap();
}

static void *serve(void *engine) {
    service *self = engine;
    while (!self->stopping) {
        fill_ring(self);
        int result = ebb_os_ring_enter(self->ring);
        if (result < 0) {
            survive_refusal(self, -result);
        } else {
            self->refusals = 0;
        }
        reap(self);
    }
    return NULL;
}

static void release(service *self) {
    if (self->ring) {
        ebb_os_ring_close(self->ring);
    }
    free((void *)self->spares);
    free(self);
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

static ebb_status launch(service *self, uint32_t depth) {
    self->spares = calloc(depth, sizeof(ebb_transfer *));
    if (!self->spares) {
        return ebb_out_of_memory("the io_uring engine");
    }
    for (; self->spare_count < depth; self->spare_count++) {
        self->spares[self->spare_count] = &self->transfers[self->spare_count];
    }
    int result = ebb_os_ring_open(depth, &self->ring);
    if (result < 0) {
        return ebb_fail_errno(EBB_UNSUPPORTED, -result, "%s", why_refused(-result));
    }
    result = ebb_os_thread_start(&self->thread, "ebbtide-uring", serve, self);
    if (result < 0) {
        return ebb_fail_errno(EBB_NO_MEMORY, -result, "cannot start the io_uring thread");
    }
    return EBB_OK;
}

static ebb_status start(ebb_backlog *backlog, uint32_t threads, void **engine) {
    (void)threads;
    service *self = calloc(1, sizeof *self + backlog->most_in_flight * sizeof *self->transfers);
    if (!self) {
        return ebb_out_of_memory("the io_uring engine");
    }
    self->backlog = backlog;
    ebb_status status = launch(self, backlog->most_in_flight);
    if (status != EBB_OK) {
        release(self);
        return status;
    }
    *engine = self;
    return EBB_OK;
}

static void wake(void *engine) {
    ebb_os_ring_wake(((service *)engine)->ring);
}

static void stop(void *engine) {
    service *self = engine;
    self->stopping = true;
    wake(self);
    pthread_join(self->thread, NULL);
    release(self);
}

static void abandon(void *engine) {
    ebb_os_ring_abandon(((service *)engine)->ring);
}

const ebb_engine_table ebb_uring_engine = {
    .kind = EBB_ENGINE_URING, .start = start, .wake = wake, .stop = stop, .abandon = abandon};

#else

static ebb_status refuse(ebb_backlog *backlog, uint32_t threads, void **engine) {
    (void)backlog;
    (void)threads;
    (void)engine;
    return ebb_fail(EBB_UNSUPPORTED, "Ebbtide was built without liburing, which io_uring needs");
}

const ebb_engine_table ebb_uring_engine = {.kind = EBB_ENGINE_URING, .start = refuse};

#endif
