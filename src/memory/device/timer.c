/* Times the points with the device's own clock, since the host runs ahead. Two events bracket the
 * runtime's work at each point: between them the device stalls, and from there on it computes. */
#include <stdlib.h>

#include "memory/device/internal.h"

typedef struct ebb_mark {
    ebb_link link;
    ebb_device_event opened;
    ebb_device_event closed;
    ebb_recorder *recorder; /* which has its point, or NULL */
    size_t point;
    size_t mapped_bytes; /* that its computing updates in host memory */
} ebb_mark;

static ebb_mark *mark_at(ebb_link *link) {
    return EBB_ITEM(link, ebb_mark, link);
}

static ebb_mark *spare_mark(ebb_tier_runtime *runtime) {
    ebb_list *spares = &runtime->timer.spare_marks;
    if (!spares->first) {
        ebb_mark *made = calloc(1, sizeof *made);
        if (!made) {
            (void)ebb_tier_ok(runtime, ebb_out_of_memory("a point of the step"));
            return NULL;
        }
        ebb_list_append(spares, &made->link);
    }
    ebb_mark *mark = mark_at(spares->first);
    bool has_events = (mark->opened || EBB_DRIVE(runtime, event_create, true, &mark->opened)) &&
                      (mark->closed || EBB_DRIVE(runtime, event_create, true, &mark->closed));
    return has_events ? mark : NULL;
}

void ebb_tier_open_mark(ebb_tier_runtime *runtime, bool recorded) {
    ebb_timer *timer = &runtime->timer;
    ebb_tier_read_marks(runtime);
    ebb_mark *mark = spare_mark(runtime);
    if (!mark || !EBB_DRIVE(runtime, event_record, mark->opened, runtime->stream)) {
        return;
    }
    mark->recorder = recorded ? &runtime->recorder : NULL;
    mark->mapped_bytes = 0;
    mark->point = runtime->recorder.points.count - 1;
    ebb_list_remove(&timer->spare_marks, &mark->link);
    ebb_list_append(&timer->marks, &mark->link);
    timer->mark_count++;
    timer->open_mark = mark;
}

void ebb_tier_close_mark(ebb_tier_runtime *runtime) {
    ebb_timer *timer = &runtime->timer;
    if (timer->open_mark) {
        (void)EBB_DRIVE(runtime, event_record, timer->open_mark->closed, runtime->stream);
        timer->open_mark = NULL;
    }
}

void ebb_tier_time_mapped(ebb_tier_runtime *runtime, size_t size_bytes) {
    ebb_mark *mark = mark_at(runtime->timer.marks.last);
    if (mark && runtime->activity == EBB_UPDATING) {
        mark->mapped_bytes += size_bytes;
    }
}

/* The oldest mark's point ends where the next mark opens. Both have happened. */
static bool retire_oldest(ebb_tier_runtime *runtime) {
    ebb_timer *timer = &runtime->timer;
    ebb_mark *mark = mark_at(timer->marks.first);
    uint64_t stall_ns = 0;
    uint64_t compute_ns = 0;
    if (!EBB_DRIVE(runtime, event_elapsed, mark->opened, mark->closed, &stall_ns) ||
        !EBB_DRIVE(runtime, event_elapsed, mark->closed, mark_at(mark->link.next)->opened,
                   &compute_ns)) {
        return false;
    }
    runtime->report.stall_ns += stall_ns;
    timer->mapped_bytes += mark->mapped_bytes;
    timer->mapped_ns += mark->mapped_bytes > 0 ? compute_ns : 0;
    ebb_recorder *recorder = mark->recorder;
    if (recorder && !recorder->spoiled && mark->point < recorder->points.count) {
        ((ebb_point *)recorder->points.items)[mark->point].compute_ns = compute_ns;
        ((ebb_sample *)recorder->samples.items)[mark->point].stall_ns = stall_ns;
    }
    ebb_list_remove(&timer->marks, &mark->link);
    ebb_list_append(&timer->spare_marks, &mark->link);
    timer->mark_count--;
    return true;
}

/* The two may be on different streams. */
static bool has_passed_oldest(ebb_tier_runtime *runtime, bool wait) {
    ebb_mark *mark = mark_at(runtime->timer.marks.first);
    ebb_device_event events[] = {mark_at(mark->link.next)->opened, mark->closed};
    bool done = !ebb_tier_is_broken(runtime);
    for (size_t i = 0; i < 2 && done; i++) {
        if (wait) {
            done = ebb_tier_driver_ok(
                runtime, ebb_host_waits(runtime->device, EBB_WAIT_FOR_POINT, events[i]));
        } else if (!EBB_DRIVE(runtime, event_query, events[i], &done)) {
            done = false;
        }
    }
    return done;
}

void ebb_tier_read_marks(ebb_tier_runtime *runtime) {
    while (runtime->timer.mark_count > 1 && has_passed_oldest(runtime, false) &&
           retire_oldest(runtime)) {
    }
}

bool ebb_tier_catch_up(ebb_tier_runtime *runtime, size_t lead) {
    return runtime->timer.mark_count > lead + 1 && has_passed_oldest(runtime, true) &&
           retire_oldest(runtime);
}

void ebb_tier_age_marks(ebb_tier_runtime *runtime) {
    for (ebb_link *link = runtime->timer.marks.first; link; link = link->next) {
        ebb_mark *mark = mark_at(link);
        mark->recorder = mark->recorder == &runtime->recorder ? &runtime->previous : NULL;
    }
}

static void free_list(ebb_tier_runtime *runtime, const ebb_list *marks) {
    for (ebb_link *link = marks->first, *next = NULL; link; link = next) {
        next = link->next;
        ebb_tier_destroy_event(runtime, &mark_at(link)->opened);
        ebb_tier_destroy_event(runtime, &mark_at(link)->closed);
        free(mark_at(link));
    }
}

void ebb_tier_free_marks(ebb_tier_runtime *runtime) {
    free_list(runtime, &runtime->timer.marks);
    free_list(runtime, &runtime->timer.spare_marks);
    runtime->timer = (ebb_timer){0};
}
