/* Streams: the order in which work is promised, and the threads that run it. */
#include <stdlib.h>
#include <time.h>

#include "standin_internal.h"

enum {
    LONGEST_DELAY_NS = 200000,
    LEGACY_HANDLE = 1
};

struct operation {
    operation *next;
    moment after;
    void (*run)(void *);
    void *argument;
    bool owns_argument;
};

moment host_knows;
static queue streams[MAX_STREAMS];
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static uint64_t submitted;

uint64_t operations_submitted(void) {
    return submitted;
}

void moment_join(moment *into, const moment *other) {
    for (int i = 0; i < MAX_STREAMS; i++) {
        if (into->ticks[i] < other->ticks[i]) {
            into->ticks[i] = other->ticks[i];
        }
    }
    if (into->simulated_ns < other->simulated_ns) {
        into->simulated_ns = other->simulated_ns;
    }
}

bool moment_passed(const moment *when) {
    for (int i = 0; i < MAX_STREAMS; i++) {
        if (streams[i].finished < when->ticks[i]) {
            return false;
        }
    }
    return true;
}

bool moment_is_known(const moment *when) {
    for (int i = 0; i < MAX_STREAMS; i++) {
        if (host_knows.ticks[i] < when->ticks[i]) {
            return false;
        }
    }
    return true;
}

static void demand(const moment *until) {
    for (int i = 0; i < MAX_STREAMS; i++) {
        if (streams[i].demanded < until->ticks[i]) {
            streams[i].demanded = until->ticks[i];
            pthread_cond_signal(&streams[i].wake);
        }
    }
}

void moment_await(const moment *until) {
    moment wanted = *until; /* the original may change while the lock is dropped */
    demand(&wanted);
    while (!moment_passed(&wanted)) {
        pthread_cond_wait(&progress, &standin_lock);
    }
}

static void finish_first(queue *stream) {
    operation *done = stream->first;
    stream->first = done->next;
    stream->finished++;
    if (done->owns_argument) {
        free(done->argument);
    }
    free(done);
}

/* One operation in four is late. */
static long next_delay_ns(queue *stream) {
    stream->seed = stream->seed * 6364136223846793005ULL + 1442695040888963407ULL;
    uint32_t drawn = (uint32_t)(stream->seed >> 32);
    bool late = stream->schedule == STANDIN_RANDOM && drawn % 4 == 0;
    return late ? (long)(drawn / 4 % LONGEST_DELAY_NS) : 0;
}

static void run_first(queue *stream) {
    const operation *next = stream->first;
    long delay_ns = next->run ? next_delay_ns(stream) : 0;
    stream->running = true;
    moment_await(&next->after);
    if (next->run) {
        pthread_mutex_unlock(&standin_lock);
        if (delay_ns) {
            nanosleep(&(struct timespec){.tv_nsec = delay_ns}, NULL);
        }
        next->run(next->argument);
        pthread_mutex_lock(&standin_lock);
    }
    finish_first(stream);
    stream->running = false;
    pthread_cond_broadcast(&progress);
}

static void *serve(void *argument) {
    queue *stream = argument;
    pthread_mutex_lock(&standin_lock);
    for (;;) {
        if (stream->first && stream->finished < stream->demanded) {
            run_first(stream);
        } else {
            pthread_cond_wait(&stream->wake, &standin_lock);
        }
    }
    return NULL;
}

static void bring_to_life(queue *stream, bool blocking) {
    stream->number = (int)(stream - streams);
    stream->alive = true;
    stream->blocking = blocking;
    stream->has_queued_work = false;
    stream->schedule = settings.schedule;
    stream->seed = settings.seed * MAX_STREAMS + (uint64_t)stream->number;
    if (!stream->has_thread) {
        pthread_t thread;
        pthread_cond_init(&stream->wake, NULL);
        if (pthread_create(&thread, NULL, serve, stream) != 0) {
            abort();
        }
        pthread_detach(thread);
        stream->has_thread = true;
    }
}

queue *stream_find(void *handle) {
    if ((uintptr_t)handle <= LEGACY_HANDLE) {
        if (!streams[0].alive) {
            bring_to_life(&streams[0], true);
        }
        return &streams[0];
    }
    for (int i = 1; i < MAX_STREAMS; i++) {
        if (handle == &streams[i] && streams[i].alive) {
            return &streams[i];
        }
    }
    violate("a stream is used that does not exist");
    return NULL;
}

void stream_advance(queue *stream, uint64_t duration_ns) {
    /* The legacy stream and the blocking ones wait for each other. */
    for (int i = 0; i < MAX_STREAMS && stream->blocking; i++) {
        if (streams[i].blocking && (i == 0 || stream->number == 0)) {
            moment_join(&stream->latest, &streams[i].latest);
        }
    }
    moment_join(&stream->latest, &host_knows);
    stream->latest.ticks[stream->number]++;
    stream->latest.simulated_ns += duration_ns;
}

void stream_submit(queue *stream, void (*run)(void *), void *argument, bool owns_argument) {
    operation *added = must_allocate(sizeof *added);
    *added = (operation){NULL, stream->latest, run, argument, owns_argument};
    added->after.ticks[stream->number]--;
    submitted++;
    if (!run && !stream->first && moment_passed(&added->after)) {
        stream->first = added; /* nothing to wake the thread for */
        finish_first(stream);
        return;
    }
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    if (stream->schedule == STANDIN_EAGER) {
        stream_drain(stream);
    } else if (stream->schedule == STANDIN_RANDOM) {
        demand(&stream->latest);
    }
}

void stream_wait(queue *stream, const moment *until) {
    moment_join(&stream->latest, until);
    stream_advance(stream, 0);
    stream_submit(stream, NULL, NULL, false);
}

void stream_drain(queue *stream) {
    moment_await(&stream->latest);
}

bool streams_idle(void) {
    for (int i = 0; i < MAX_STREAMS; i++) {
        if (streams[i].first) {
            return false;
        }
    }
    return true;
}

void streams_reset(void) {
    for (int i = 0; i < MAX_STREAMS; i++) {
        operation *waiting = streams[i].first;
        for (; waiting; waiting = waiting->next) {
            if (waiting != streams[i].first || !streams[i].running) {
                waiting->run = NULL;
            }
        }
    }
    for (int i = 0; i < MAX_STREAMS; i++) {
        stream_drain(&streams[i]);
        moment_join(&host_knows, &streams[i].latest);
        streams[i].alive = false;
    }
}

ebb_cu_result cuStreamCreate(ebb_cu_stream *stream, unsigned int flags) {
    BEGIN_CALL(cuStreamCreate, true)
    for (int i = 1; i < MAX_STREAMS; i++) {
        if (!streams[i].alive && !streams[i].first) {
            bring_to_life(&streams[i], !(flags & EBB_CU_STREAM_NON_BLOCKING));
            counted.streams++;
            *stream = &streams[i];
            return call_end(EBB_CUDA_SUCCESS);
        }
    }
    return call_end(EBB_CUDA_ERROR_OUT_OF_MEMORY);
}

ebb_cu_result cuStreamDestroy_v2(ebb_cu_stream stream) {
    BEGIN_CALL(cuStreamDestroy, true)
    queue *found = stream_find(stream);
    if (!found || found->number == 0) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    found->alive = false;
    counted.streams--;
    demand(&found->latest);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuStreamSynchronize(ebb_cu_stream stream) {
    BEGIN_CALL(cuStreamSynchronize, true)
    queue *found = stream_find(stream);
    if (!found) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    stream_wait(found, &host_knows);
    moment end = found->latest;
    moment_await(&end);
    moment_join(&host_knows, &end);
    return call_end(EBB_CUDA_SUCCESS);
}

void stream_note_launch(queue *stream) {
    stream->has_queued_work = settings.queues_on_host;
    if (standin_thread_has_error()) {
        violate("a computation is blamed for an earlier error");
    }
}

void standin_submit(void) {
    pthread_mutex_lock(&standin_lock);
    for (int i = 0; i < MAX_STREAMS; i++) {
        streams[i].has_queued_work = false;
    }
    pthread_mutex_unlock(&standin_lock);
}

void standin_schedule_stream(void *stream, standin_schedule schedule) {
    pthread_mutex_lock(&standin_lock);
    queue *found = stream_find(stream);
    if (found) {
        found->schedule = schedule;
    }
    pthread_mutex_unlock(&standin_lock);
}

void standin_busy(void *stream, uint64_t duration_ns) {
    pthread_mutex_lock(&standin_lock);
    queue *found = stream_find(stream);
    if (found) {
        stream_advance(found, duration_ns);
        stream_submit(found, NULL, NULL, false);
    }
    pthread_mutex_unlock(&standin_lock);
}
