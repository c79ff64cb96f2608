/* A checked trace, regrouped by what the planner decides about: the gaps between uses. */
#ifndef EBB_PLAN_TIMELINE_H
#define EBB_PLAN_TIMELINE_H

#include "plan/pile.h"
#include "plan/plan.h"

/* A run of overlapping uses of one piece, over the points [first, end), and the gap [end, until)
 * after it. `until` counts on into the next step. A piece with no use has one empty stay. */
typedef struct ebb_stay {
    int64_t size_bytes;
    uint32_t piece;
    uint32_t previous; /* the piece's stay before this one, around the cycle */
    int32_t first;
    int32_t end;
    int32_t until;
    uint32_t fetch_point; /* as in ebb_use */
    ebb_placement placement;
    bool creates; /* it needs no earlier data */
    bool dirties;
    bool dies; /* at `until` the piece is gone, not used again */
} ebb_stay;

typedef struct ebb_timeline {
    const ebb_trace *trace;
    int32_t point_count;
    uint32_t stay_count;
    ebb_stay *stays;  /* sorted by `first` */
    uint32_t *by_end; /* all stays, sorted by `end` */
    uint32_t *deaths; /* the stays that die, sorted by the point where they do */
    uint32_t death_count;
    int64_t *pinned_bytes; /* for each point: what no plan can move */
    int64_t *idle_bytes;   /* for each point: what could be elsewhere */
    ebb_pile pile;         /* the caller's to free */
} ebb_timeline;

/* Borrows `trace`. Fails with EBB_INVALID if that is malformed, and leaves nothing to free. */
ebb_status ebb_timeline_build(const ebb_trace *trace, ebb_timeline *timeline);

/* ebb_simulate() for options that have been checked. */
ebb_status ebb_simulate_timeline(const ebb_timeline *timeline, const ebb_plan_options *options,
                                 const ebb_plan *plan, ebb_forecast *forecast);

static inline int64_t ebb_lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t ebb_greater(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* The point that a count from the step before or the step after stands for. */
static inline int32_t ebb_wrap(int32_t point, int32_t point_count) {
    if (point < 0) {
        return point + point_count;
    }
    return point < point_count ? point : point - point_count;
}

static inline int32_t ebb_gap_length(const ebb_stay *stay) {
    return stay->until - stay->end;
}

/* Whether the user's own code may run just before `point`: around backward, and between steps. It
 * could change any piece but an activation, so the writes of those must be complete by then. */
static inline bool ebb_user_runs_before(const ebb_timeline *timeline, int32_t point) {
    const ebb_point *points = timeline->trace->points;
    return point == 0 || (points[point].phase == EBB_PHASE_BACKWARD) !=
                             (points[point - 1].phase == EBB_PHASE_BACKWARD);
}

/* Sums over spans of the cycle: mark each span in `steps`, which has point_count + 1 entries and
 * starts as zeros, then integrate it in place. A span is no longer than the cycle. */
void ebb_mark_span(int64_t *steps, int32_t point_count, int32_t from, int32_t length,
                   int64_t bytes);
void ebb_integrate(int64_t *steps, int32_t point_count);

#endif
