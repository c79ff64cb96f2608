// Streams and events, in the order and at the times that a device would give them.
#include "mock.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace mock {
namespace {
// A place in a stream: after so many pieces of work, which end at that time.
struct Mark {
    Stream *stream;
    size_t count;
    double time_s;
};

struct Event {
    Mark mark;
    bool is_timed;
};

auto &streams = *new std::deque<Stream>(1);

double now_s() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

Event &event_of(cudaEvent_t handle) {
    return *reinterpret_cast<Event *>(handle);
}

Mark end_of(Stream &stream) {
    return {&stream, stream.done + stream.queue.size(), std::max(now_s(), stream.free_at_s)};
}

void run_to(Mark mark) {
    for (Stream *stream = mark.stream; stream && stream->done < mark.count; stream->done++) {
        stream->queue.front()();
        stream->queue.pop_front();
    }
}

void wait_for(Mark mark) {
    constexpr double OVERSLEEP_S = 1e-4;
    if (const double left_s = mark.time_s - now_s(); left_s > 0) {
        counter("host_waits")++;
        counter("host_wait_seconds") += left_s;
        lock.unlock();
        if (left_s > 2 * OVERSLEEP_S) {
            usleep(static_cast<useconds_t>((left_s - OVERSLEEP_S) * 1e6));
        }
        while (now_s() < mark.time_s) {
        }
        lock.lock();
    }
    run_to(mark);
}

cudaError_t query(Mark mark, double time_s) {
    if (time_s > now_s()) {
        return cudaErrorNotReady;
    }
    run_to(mark);
    return cudaSuccess;
}

cudaStreamCaptureStatus capture_status() {
    return setting("RIG_CAPTURING") != 0 ? cudaStreamCaptureStatusActive
                                         : cudaStreamCaptureStatusNone;
}
} // namespace

Stream &stream_of(cudaStream_t handle) {
    const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
    return is_default ? streams[0] : *reinterpret_cast<Stream *>(handle);
}

void occupy(Stream &stream, double seconds) {
    stream.free_at_s = std::max(now_s(), stream.free_at_s) + seconds;
}

void submit(Stream &stream, std::function<void()> work) {
    if (is_dry()) {
        return;
    }
    stream.queue.push_back(std::move(work));
    if (setting("RIG_EARLY") != 0) {
        run_to(end_of(stream));
    }
}

void wait_for_stream(Stream &stream) {
    wait_for(end_of(stream));
}

void wait_for_device() {
    // By index, since another thread may add a stream during a wait.
    for (size_t i = 0; i < streams.size(); i++) {
        wait_for_stream(streams[i]);
    }
}

extern "C" cudaError_t cudaStreamQuery(cudaStream_t handle) {
    LOCKED;
    Stream &stream = stream_of(handle);
    return query(end_of(stream), stream.free_at_s);
}

extern "C" cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event,
                                           unsigned /*flags*/) {
    LOCKED;
    Stream &stream = stream_of(handle);
    const Mark mark = event_of(event).mark;
    stream.free_at_s = std::max(stream.free_at_s, mark.time_s);
    submit(stream, [mark] { run_to(mark); });
    return cudaSuccess;
}

extern "C" cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    LOCKED;
    counter("events")++;
    event_of(event).mark = end_of(stream_of(handle));
    return cudaSuccess;
}

extern "C" cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    return query(event_of(event).mark, event_of(event).mark.time_s);
}

extern "C" cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    LOCKED;
    const Event &first = event_of(start), &second = event_of(end);
    if (!first.is_timed || !second.is_timed || !first.mark.stream || !second.mark.stream) {
        return fail(cudaErrorInvalidResourceHandle);
    }
    if (std::max(first.mark.time_s, second.mark.time_s) > now_s()) {
        return cudaErrorNotReady;
    }
    *ms = static_cast<float>((second.mark.time_s - first.mark.time_s) * 1e3);
    return cudaSuccess;
}

extern "C" cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned /*flags*/) {
    return cudaStreamCreate(stream);
}

extern "C" cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned /*flags*/,
                                                    int /*priority*/) {
    return cudaStreamCreate(stream);
}

extern "C" cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, 0);
}

extern "C" cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                                unsigned /*flags*/) {
    return cudaEventRecord(event, stream);
}

// clang-format off
RUNTIME(cudaDeviceSynchronize, (), wait_for_device())
RUNTIME(cudaStreamCreate, (cudaStream_t *s), *s = (cudaStream_t)&streams.emplace_back())
RUNTIME(cudaStreamDestroy, (cudaStream_t))
RUNTIME(cudaStreamGetPriority, (cudaStream_t, int *priority), *priority = 0)
RUNTIME(cudaStreamSynchronize, (cudaStream_t s), wait_for_stream(stream_of(s)))
RUNTIME(cudaStreamIsCapturing, (cudaStream_t, cudaStreamCaptureStatus *status),
        *status = capture_status())
RUNTIME(cudaStreamGetCaptureInfo,
        (cudaStream_t, cudaStreamCaptureStatus *status, unsigned long long *, cudaGraph_t *,
         const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *),
        *status = cudaStreamCaptureStatusNone)
RUNTIME(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode *))
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t *e, unsigned flags),
        *e = (cudaEvent_t) new Event{{}, !(flags & cudaEventDisableTiming)})
RUNTIME(cudaEventDestroy, (cudaEvent_t e), delete &event_of(e))
RUNTIME(cudaEventSynchronize, (cudaEvent_t e), wait_for(event_of(e).mark))

SAME(cuStreamCreate, (CUstream *s, unsigned), cudaStreamCreate(s))
SAME(cuStreamDestroy, (CUstream s), cudaStreamDestroy(s))
SAME(cuStreamSynchronize, (CUstream s), cudaStreamSynchronize(s))
SAME(cuStreamWaitEvent, (CUstream s, CUevent e, unsigned flags), cudaStreamWaitEvent(s, e, flags))
SAME(cuEventCreate, (CUevent *e, unsigned flags), cudaEventCreateWithFlags(e, flags))
SAME(cuEventDestroy, (CUevent e), cudaEventDestroy(e))
SAME(cuEventRecord, (CUevent e, CUstream s), cudaEventRecord(e, s))
SAME(cuEventQuery, (CUevent e), cudaEventQuery(e))
SAME(cuEventSynchronize, (CUevent e), cudaEventSynchronize(e))
#undef cuEventElapsedTime // Ebbtide asks for the first version, which every driver has
SAME(cuEventElapsedTime, (float *ms, CUevent a, CUevent b), cudaEventElapsedTime(ms, a, b))
// clang-format on

} // namespace mock
