#include "sched/course.h"

#include "base/error.h"

/* The first step of a new shape still carries the costs of changing over, so plan twice. */
enum {
    SETTLED_REPEATS = 2
};

bool ebb_course_reach(ebb_course *course, const ebb_recorder *previous, uint64_t point_name) {
    size_t end_point = course->exists ? ebb_map_get(&previous->point_by_name, point_name) : 0;
    course->on_course = end_point > course->next_point;
    bool is_first = course->on_course && course->next_point == 0;
    course->next_point = ebb_max(course->next_point, end_point);
    return is_first;
}

const ebb_action *ebb_course_take_action(ebb_course *course) {
    const ebb_plan *plan = &course->plan;
    bool is_due = course->next_action < plan->action_count &&
                  plan->actions[course->next_action].point < course->next_point;
    return is_due ? &plan->actions[course->next_action++] : NULL;
}

static size_t highest_unmovable_bytes(const ebb_recorder *recorder) {
    const ebb_point *points = recorder->points.items;
    size_t peak_bytes = 0;
    for (size_t i = 0; i < recorder->points.count; i++) {
        peak_bytes = ebb_max(peak_bytes, points[i].unmovable_bytes);
    }
    return peak_bytes;
}

bool ebb_course_rewind(ebb_course *course, const ebb_recorder *previous, size_t tolerance_bytes) {
    size_t peak_bytes = highest_unmovable_bytes(previous);
    size_t drift_bytes = ebb_excess(peak_bytes, course->unmovable_peak_bytes) +
                         ebb_excess(course->unmovable_peak_bytes, peak_bytes);
    bool same = course->exists && course->shape == previous->shape && drift_bytes < tolerance_bytes;
    course->repeats = same ? course->repeats + 1 : 0;
    course->next_point = course->next_action = 0;
    return course->repeats < SETTLED_REPEATS;
}

ebb_status ebb_course_plan(ebb_course *course, const ebb_recorder *previous,
                           const ebb_plan_options *options) {
    ebb_trace trace = ebb_recorder_trace(previous);
    ebb_plan_free(&course->plan);
    ebb_status status = ebb_plan_make(&trace, options, &course->plan);
    course->exists = status == EBB_OK;
    course->shape = previous->shape;
    course->unmovable_peak_bytes = highest_unmovable_bytes(previous);
    return status == EBB_DISK_FULL ? ebb_fail(status, "the swap folders have too little free space")
                                   : EBB_OK;
}
