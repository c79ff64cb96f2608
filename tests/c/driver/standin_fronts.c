/* What the stand-in does for the fronts of HIP and ACL. */
#include "standin_internal.h"

_Thread_local front_thread this_thread;
_Thread_local bool is_behind_a_front;

bool behind_begin(const char *call, ebb_cu_result *result) {
    pthread_mutex_lock(&standin_lock);
    bool is_struck = call_is_struck(call, result);
    pthread_mutex_unlock(&standin_lock);
    is_behind_a_front = true;
    return !is_struck;
}

void behind_end(void) {
    is_behind_a_front = false;
}

void behind_forbid(bool is_broken, const char *breach) {
    if (is_broken) {
        pthread_mutex_lock(&standin_lock);
        violate("%s", breach);
        pthread_mutex_unlock(&standin_lock);
    }
}

#define RETURN_LOCKED(question)          \
    pthread_mutex_lock(&standin_lock);   \
    bool answer = (question);            \
    pthread_mutex_unlock(&standin_lock); \
    return answer

bool behind_is_unrecorded(ebb_cu_event event) {
    RETURN_LOCKED(event && !event->recorded);
}

bool behind_is_pending(ebb_cu_event event) {
    RETURN_LOCKED(event && !moment_is_known(&event->holds));
}

bool behind_is_awaited(ebb_cu_event event) {
    RETURN_LOCKED(event && !moment_is_known(&event->waits_end));
}

static bool is_busy(const queue *stream) {
    return stream && !moment_is_known(&stream->latest);
}

bool behind_is_busy(ebb_cu_stream stream) {
    RETURN_LOCKED(is_busy(stream_find(stream)));
}

static bool has_queued_work(const queue *stream) {
    return stream && stream->has_queued_work;
}

bool behind_has_queued_work(ebb_cu_stream stream) {
    RETURN_LOCKED(has_queued_work(stream_find(stream)));
}

bool behind_is_mapped(const void *address) {
    RETURN_LOCKED(memory_is_mapped(address_of(address)));
}

bool standin_thread_has_error(void) {
    return this_thread.last_error || this_thread.has_words;
}

int standin_thread_device(void) {
    return this_thread.device;
}
