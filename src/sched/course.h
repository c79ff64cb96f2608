/* A plan, and where the step is in it. Points are matched by name with those of the recording that
 * it was made from, so a step that differs loses only the part that differs. */
#ifndef EBB_RUNTIME_COURSE_H
#define EBB_RUNTIME_COURSE_H

#include "sched/recorder.h"

/* All zeros is no plan. */
typedef struct ebb_course {
    ebb_plan plan;
    bool exists;
    bool on_course; /* the current point is the plan's */
    size_t next_point;
    size_t next_action;
    uint64_t shape;
    size_t unmovable_peak_bytes;
    unsigned repeats; /* steps in a row like the one it was made from */
} ebb_course;

/* Moves on to a point, if that lies ahead. True for the first of a step that does. */
bool ebb_course_reach(ebb_course *course, const ebb_recorder *previous, uint64_t point_name);

/* The next action that is due, or NULL. */
const ebb_action *ebb_course_take_action(ebb_course *course);

/* Goes back to the start, with the step that just ended in `previous`. True if that calls for a new
 * plan: its shape has changed, or its unmovable memory by `tolerance_bytes`. */
bool ebb_course_rewind(ebb_course *course, const ebb_recorder *previous, size_t tolerance_bytes);

/* On failure there is no plan, and the step runs on demand. Fails only for lack of swap space: an
 * impossible budget is for the caller to report. */
ebb_status ebb_course_plan(ebb_course *course, const ebb_recorder *previous,
                           const ebb_plan_options *options);

#endif
