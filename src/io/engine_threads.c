/* The thread engine: each worker makes one blocking system call at a time. */
#include <stdlib.h>

#include "base/error.h"
#include "io/engine.h"
#include "os/file.h"
#include "os/thread.h"

typedef struct crew {
    ebb_backlog *backlog;
    pthread_mutex_t lock; /* taken before the backlog's */
    pthread_cond_t work;
    bool stopping;
    uint32_t worker_count;
    pthread_t workers[];
} crew;

static int64_t attempt(const ebb_transfer *transfer) {
    int descriptor = transfer->range.file->descriptor;
    char *buffer = transfer->buffer + transfer->moved_bytes;
    size_t size_bytes = transfer->range.size_bytes - transfer->moved_bytes;
    uint64_t offset = transfer->range.offset + transfer->moved_bytes;
    return transfer->direction == EBB_READ
               ? ebb_os_file_read(descriptor, buffer, size_bytes, offset)
               : ebb_os_file_write(descriptor, buffer, size_bytes, offset);
}

/* Sleeps until there is a transfer. False when it is time to stop. */
static bool await_transfer(crew *self, ebb_transfer *transfer) {
    if (ebb_backlog_take(self->backlog, transfer)) {
        return true;
    }
    pthread_mutex_lock(&self->lock);
    while (!self->stopping && !ebb_backlog_take(self->backlog, transfer)) {
        pthread_cond_wait(&self->work, &self->lock);
    }
    bool taken = !self->stopping;
    pthread_mutex_unlock(&self->lock);
    return taken;
}

static void wake(void *engine) {
    crew *self = engine;
    /* A worker that has just found nothing holds the lock until it sleeps. */
    pthread_mutex_lock(&self->lock);
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->work);
}

static void *work(void *engine) {
    crew *self = engine;
    ebb_transfer transfer;
    while (await_transfer(self, &transfer)) {
        /* Each worker wakes the next, so one small request does not wake them all. */
        wake(self);
        while (!ebb_transfer_advance(&transfer, attempt(&transfer))) {
        }
        ebb_backlog_finish(self->backlog, &transfer);
    }
    return NULL;
}

static void stop(void *engine) {
    crew *self = engine;
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_broadcast(&self->work);
    for (uint32_t i = 0; i < self->worker_count; i++) {
        pthread_join(self->workers[i], NULL);
    }
    pthread_cond_destroy(&self->work);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static ebb_status start(ebb_backlog *backlog, uint32_t threads, void **engine) {
    crew *self = calloc(1, sizeof *self + threads * sizeof *self->workers);
    if (!self) {
        return ebb_out_of_memory("the disk threads");
    }
    self->backlog = backlog;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->work, NULL);
    for (; self->worker_count < threads; self->worker_count++) {
        int result =
            ebb_os_thread_start(&self->workers[self->worker_count], "ebbtide-disk", work, self);
        if (result < 0) {
            stop(self);
            return ebb_fail_errno(EBB_NO_MEMORY, -result, "cannot start a disk thread");
        }
    }
    *engine = self;
    return EBB_OK;
}

static void abandon(void *engine) {
    (void)engine; /* it has no descriptors */
}

const ebb_engine_table ebb_thread_engine = {
    .kind = EBB_ENGINE_THREADS, .start = start, .wake = wake, .stop = stop, .abandon = abandon};
