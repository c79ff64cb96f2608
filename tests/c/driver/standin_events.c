/* Events. Each holds the moment of its last recording. */
#include <stdlib.h>

#include "standin_internal.h"

enum {
    /* So many questions with no new work in between are a loop that waits: lazy work then runs. */
    PATIENCE = 16
};

/* Destroyed events stay here, so that their use can be told. */
static marker *newest;

void events_reset(void) {
    while (newest) {
        marker *older = newest->older;
        free(newest);
        newest = older;
    }
}

static bool exists(const marker *event) {
    if (!event || !event->alive) {
        violate("an event is used that does not exist");
        return false;
    }
    return true;
}

ebb_cu_result cuEventCreate(ebb_cu_event *event, unsigned int flags) {
    BEGIN_CALL(cuEventCreate, true)
    *event = must_allocate(sizeof **event);
    **event =
        (marker){.older = newest, .alive = true, .timed = !(flags & EBB_CU_EVENT_DISABLE_TIMING)};
    newest = *event;
    counted.events++;
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuEventDestroy_v2(ebb_cu_event event) {
    BEGIN_CALL(cuEventDestroy, true)
    if (!exists(event)) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    event->alive = false;
    counted.events--;
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuEventRecord(ebb_cu_event event, ebb_cu_stream stream) {
    BEGIN_CALL(cuEventRecord, true)
    queue *found = stream_find(stream);
    if (!found || !exists(event)) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    stream_advance(found, 0);
    event->holds = found->latest;
    event->recorded = true;
    stream_submit(found, NULL, NULL, false);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuStreamWaitEvent(ebb_cu_stream stream, ebb_cu_event event, unsigned int flags) {
    BEGIN_CALL(cuStreamWaitEvent, true)
    queue *found = stream_find(stream);
    if (!found || !exists(event)) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    if (flags != 0) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    stream_wait(found, &event->holds);
    moment_join(&event->waits_end, &found->latest);
    return call_end(EBB_CUDA_SUCCESS);
}

static void see_the_end(const marker *event) {
    moment end = event->holds;
    moment_await(&end);
    moment_join(&host_knows, &end);
}

/* On the lazy schedule an event is done only once the host knows so, or has asked for long: work
 * that merely happens to have run must not excuse a missing wait. */
static bool looks_done(marker *event) {
    if (settings.schedule != STANDIN_LAZY) {
        return moment_passed(&event->holds);
    }
    event->questions = event->asked_at == operations_submitted() ? event->questions + 1 : 1;
    event->asked_at = operations_submitted();
    return moment_is_known(&event->holds) || event->questions >= PATIENCE;
}

ebb_cu_result cuEventQuery(ebb_cu_event event) {
    BEGIN_CALL(cuEventQuery, true)
    if (!exists(event)) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    if (!looks_done(event)) {
        return call_end(EBB_CUDA_ERROR_NOT_READY);
    }
    see_the_end(event);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuEventSynchronize(ebb_cu_event event) {
    BEGIN_CALL(cuEventSynchronize, true)
    if (!exists(event)) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    see_the_end(event);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuEventElapsedTime(float *milliseconds, ebb_cu_event start, ebb_cu_event end) {
    BEGIN_CALL(cuEventElapsedTime, true)
    if (!exists(start) || !exists(end) || !start->timed || !end->timed || !start->recorded ||
        !end->recorded) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    if (!moment_passed(&start->holds) || !moment_passed(&end->holds)) {
        return call_end(EBB_CUDA_ERROR_NOT_READY);
    }
    *milliseconds =
        (float)(((double)end->holds.simulated_ns - (double)start->holds.simulated_ns) / 1e6);
    return call_end(EBB_CUDA_SUCCESS);
}
