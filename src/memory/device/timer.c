/* Times the points with the device's own clock, since the host runs ahead. Two events bracket
 * our work at each point: between them the device stalls, and from there on it computes. */
#include <stdlib.h>

#include "memory/device/internal.h"

typedef struct ebb_mark {
    ebb_link link;
    ebb_device_event opened;
    ebb_device_event closed;
    ebb_tracer *tracer; /* which has its point, or NULL */
    size_t point;
    size_t mapped_bytes; /* that its computing updates in host memory */
} ebb_mark;

static ebb_mark *mark_at(ebb_link *link) {
    return EBB_ITEM(link, ebb_mark, link);
}

static ebb_mark *spare_mark(ebb_device *device) {
    ebb_list *spares = &device->timer.spare_marks;
    if (!spares->first) {
        ebb_mark *made = calloc(1, sizeof *made);
        if (!made) {
            (void)ebb_device_ok(device, ebb_out_of_memory("a point of the step"));
            return NULL;
        }
        ebb_list_append(spares, &made->link);
    }
    ebb_mark *mark = mark_at(spares->first);
    bool has_events = (mark->opened || EBB_DRIVE(device, event_create, true, &mark->opened)) &&
                      (mark->closed || EBB_DRIVE(device, event_create, true, &mark->closed));
    return has_events ? mark : NULL;
}

void ebb_device_open_mark(ebb_sched *sched, bool traced) {
    ebb_device *device = ebb_device_of(sched);
    ebb_timer *timer = &device->timer;
    ebb_device_close_mark(device);
    ebb_device_read_marks(device);
    ebb_mark *mark = spare_mark(device);
    if (!mark || !ebb_device_record(device, mark->opened, device->sched.stream)) {
        return;
    }
    mark->tracer = traced ? &device->sched.tracer : NULL;
    mark->mapped_bytes = 0;
    mark->point = device->sched.tracer.points.count;
    ebb_list_remove(&timer->spare_marks, &mark->link);
    ebb_list_append(&timer->marks, &mark->link);
    timer->mark_count++;
    timer->open_mark = mark;
}

void ebb_device_close_mark(ebb_device *device) {
    ebb_timer *timer = &device->timer;
    if (timer->open_mark) {
        (void)ebb_device_record(device, timer->open_mark->closed, device->sched.stream);
        timer->open_mark = NULL;
    }
}

void ebb_device_time_mapped(ebb_device *device, size_t size_bytes) {
    ebb_mark *mark = mark_at(device->timer.marks.last);
    if (mark && device->sched.activity == EBB_UPDATING) {
        mark->mapped_bytes += size_bytes;
    }
}

/* The oldest mark's point ends where the next mark opens. Both have happened. */
static bool retire_oldest(ebb_device *device) {
    ebb_timer *timer = &device->timer;
    ebb_mark *mark = mark_at(timer->marks.first);
    uint64_t stall_ns = 0;
    uint64_t compute_ns = 0;
    if (!EBB_DRIVE(device, event_elapsed, mark->opened, mark->closed, &stall_ns) ||
        !EBB_DRIVE(device, event_elapsed, mark->closed, mark_at(mark->link.next)->opened,
                   &compute_ns)) {
        return false;
    }
    device->report.stall_ns += stall_ns;
    timer->mapped_bytes += mark->mapped_bytes;
    timer->mapped_ns += mark->mapped_bytes > 0 ? compute_ns : 0;
    if (mark->tracer) {
        ebb_tracer_time(mark->tracer, mark->point, (ebb_times){compute_ns, stall_ns, stall_ns});
    }
    ebb_list_remove(&timer->marks, &mark->link);
    ebb_list_append(&timer->spare_marks, &mark->link);
    timer->mark_count--;
    return true;
}

/* The two may be on different streams. */
static bool has_passed_oldest(ebb_device *device, bool wait) {
    ebb_mark *mark = mark_at(device->timer.marks.first);
    ebb_device_event events[] = {mark_at(mark->link.next)->opened, mark->closed};
    bool done = !ebb_device_is_broken(device);
    for (size_t i = 0; i < 2 && done; i++) {
        if (wait) {
            done = ebb_device_driver_ok(
                device, ebb_host_waits(device->driver, EBB_WAIT_FOR_POINT, events[i]));
        } else if (!EBB_DRIVE(device, event_query, events[i], &done)) {
            done = false;
        }
    }
    return done;
}

void ebb_device_read_marks(ebb_device *device) {
    while (device->timer.mark_count > 1 && has_passed_oldest(device, false) &&
           retire_oldest(device)) {
    }
}

bool ebb_device_catch_up(ebb_device *device, size_t lead) {
    return device->timer.mark_count > lead + 1 && has_passed_oldest(device, true) &&
           retire_oldest(device);
}

void ebb_device_take_all_times(ebb_sched *sched) {
    while (ebb_device_catch_up(ebb_device_of(sched), 0)) {
    }
}

void ebb_device_age_marks(ebb_device *device) {
    EBB_EACH (ebb_mark, mark, device->timer.marks, link) {
        mark->tracer = mark->tracer == &device->sched.tracer ? &device->sched.previous : NULL;
    }
}

static void free_list(ebb_device *device, const ebb_list *marks) {
    EBB_EACH (ebb_mark, mark, *marks, link) {
        ebb_device_destroy_event(device, &mark->opened);
        ebb_device_destroy_event(device, &mark->closed);
        free(mark);
    }
}

void ebb_device_free_marks(ebb_device *device) {
    free_list(device, &device->timer.marks);
    free_list(device, &device->timer.spare_marks);
    device->timer = (ebb_timer){0};
}
