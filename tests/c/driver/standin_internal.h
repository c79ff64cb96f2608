/* What the stand-in's files share. One lock guards all of it; every function here needs it. */
#ifndef EBB_STANDIN_INTERNAL_H
#define EBB_STANDIN_INTERNAL_H

#include <pthread.h>

#include "fronts/front.h"
#include "standin.h"

enum {
    MAX_STREAMS = 16
};

/* A vector clock: how many of each stream's operations are known to have come before. */
typedef struct moment {
    uint64_t ticks[MAX_STREAMS];
    uint64_t simulated_ns;
} moment;

typedef struct operation operation;

typedef struct CUstream_st {
    int number; /* 0 is the legacy default stream */
    bool alive, blocking, has_thread, running, has_queued_work;
    standin_schedule schedule;
    uint64_t seed;
    moment latest; /* of the last operation put on it */
    uint64_t finished, demanded;
    operation *first, *last;
    pthread_cond_t wake;
} queue;

typedef struct CUevent_st {
    struct CUevent_st *older;
    bool alive, timed, recorded;
    moment holds;
    moment waits_end; /* of all streams' waits for it */
    uint64_t asked_at;
    int questions;
} marker;

extern pthread_mutex_t standin_lock;
extern standin_options settings;
extern standin_counts counted;
extern moment host_knows;
/* A call of CUDA's is then part of another, and is neither counted nor failed nor asked for a
 * context. */
extern _Thread_local bool is_behind_a_front;

/* standin_calls.c */

/* Counts the call. True if it is made to fail, with `*result`. */
bool call_is_struck(const char *name, ebb_cu_result *result);
/* Takes the lock, counts the call, and checks for a context. False if the call is to return
 * `*result` at once, in which case the lock is not held. */
bool call_begin(const char *name, bool needs_context, ebb_cu_result *result);
/* Drops the lock and returns `result`. */
ebb_cu_result call_end(ebb_cu_result result);

#define BEGIN_CALL(name, needs_context)                       \
    ebb_cu_result early_result = EBB_CUDA_SUCCESS;            \
    if (!call_begin(#name, (needs_context), &early_result)) { \
        return early_result;                                  \
    }

void violate(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *must_allocate(size_t size_bytes);

/* standin_streams.c */

/* NULL, and a violation, for a dead handle. */
queue *stream_find(void *handle);
/* Gives the stream's next operation its place in the order, which is then `stream->latest`.
 * stream_submit() must follow, and may drop the lock for a while. */
void stream_advance(queue *stream, uint64_t duration_ns);
void stream_submit(queue *stream, void (*run)(void *), void *argument, bool owns_argument);
/* Waits until the stream's work so far has really run. The host learns nothing by it. */
void stream_drain(queue *stream);
bool streams_idle(void);
void streams_reset(void);
void moment_join(moment *into, const moment *other);
/* Makes the stream's later work wait for that moment, or waits for it here, or tells if it is past.
 */
void stream_wait(queue *stream, const moment *until);
void moment_await(const moment *until);
bool moment_passed(const moment *when);
bool moment_is_known(const moment *when);
/* The framework puts work on the stream. */
void stream_note_launch(queue *stream);
uint64_t operations_submitted(void);

/* standin_events.c */

void events_reset(void);

/* standin_order.c */

typedef struct past_access past_access;

/* The accesses to one allocation that a later one may still race with. */
typedef struct history {
    past_access *accesses;
    size_t count, capacity;
} history;

/* Checks an access to [begin, end) by the stream's latest operation, or with NULL by the host. */
void history_add(history *past, const queue *stream, size_t begin, size_t end, bool writes,
                 const char *what);

/* standin_memory.c */

void memory_reset(void);
bool memory_is_mapped(uint64_t address);

#endif
