/* When pieces are fetched, and which writes wait. Fetches go first in, first out, so they are a
 * race between a running total of bytes and the memory that is free. */
#include <string.h>

#include "plan/draft.h"

/* Where reads and writes together ask for more memory than is free, the writes get this share. */
#define WRITE_SHARE 0.75

/* Reads get what the writes leave. An offloaded piece is to stay away though memory is ample, so it
 * gets only what hides its read. */
static int64_t room_for_reads(const ebb_draft *draft, int32_t point, bool is_offloaded) {
    const ebb_flow *flow = &draft->flows[point];
    int64_t free_bytes = draft->free_bytes[point];
    int64_t for_writes_bytes = ebb_greater(free_bytes - flow->read_ahead_bytes,
                                           (int64_t)(WRITE_SHARE * (double)free_bytes));
    int64_t room_bytes = free_bytes - ebb_lesser(flow->write_behind_bytes, for_writes_bytes);
    return is_offloaded ? ebb_lesser(room_bytes, 2 * flow->read_ahead_bytes) : room_bytes;
}

static int64_t sum_needed_bytes(const ebb_draft *draft) {
    int64_t needed_bytes = 0;
    for (int32_t point = 0; point < draft->timeline->point_count; point++) {
        needed_bytes += draft->flows[point].needed_bytes;
    }
    return needed_bytes;
}

/* For each point of the step before and of this one: how many bytes may have been fetched by then,
 * counted from this step's first need, such that everything that follows still fits. */
static void find_allowance(const ebb_draft *draft, bool is_offloaded, int64_t *allowed_bytes) {
    int32_t points = draft->timeline->point_count;
    int64_t needed_bytes = sum_needed_bytes(draft);
    int64_t least_bytes = INT64_MAX;
    for (int32_t i = 2 * points - 1; i >= 0; i--) {
        int32_t point = ebb_wrap(i, points);
        least_bytes =
            ebb_lesser(least_bytes, needed_bytes + room_for_reads(draft, point, is_offloaded));
        allowed_bytes[i] = least_bytes;
        needed_bytes -= draft->flows[point].needed_bytes;
    }
}

/* The memory that is left at each point, if little is fetched early while the link is congested. */
static void find_spare_bytes(const ebb_draft *draft, int64_t *bytes) {
    int32_t points = draft->timeline->point_count;
    int64_t needed_bytes = -sum_needed_bytes(draft);
    int64_t fetched_bytes = needed_bytes;
    find_allowance(draft, false, bytes);
    for (int32_t i = 0; i < 2 * points; i++) {
        int32_t point = ebb_wrap(i, points);
        needed_bytes += draft->flows[point].needed_bytes;
        fetched_bytes = draft->flows[point].calm_in ? fetched_bytes : bytes[i];
        bytes[point] = draft->free_bytes[point] -
                       ebb_greater(fetched_bytes - needed_bytes, draft->tactic.in_flight_bytes / 2);
    }
}

/* The last writes of a congested stretch wait for its end, as far as memory lets them. Goes
 * backward over two steps, for the stretch that wraps around. */
static void postpone_writes(ebb_draft *draft, const int64_t *spare_bytes) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t points = timeline->point_count;
    int32_t point = 2 * points - 1;
    int64_t fitting_bytes = 0; /* from `point` to the end of its stretch */
    for (int32_t origin = points; origin >= 0; origin -= points) {
        for (uint32_t i = timeline->stay_count; i-- > 0;) {
            const ebb_stay *stay = &timeline->stays[timeline->by_end[i]];
            ebb_move *move = &draft->moves[timeline->by_end[i]];
            for (; point >= origin + stay->end; point--) {
                int64_t later_bytes =
                    ebb_draft_flow(draft, point)->calm_in == 1 ? INT64_MAX : fitting_bytes;
                fitting_bytes = ebb_lesser(later_bytes, spare_bytes[ebb_wrap(point, points)]);
            }
            int32_t calm_in = ebb_draft_flow(draft, stay->end)->calm_in;
            if (ebb_move_writes(move) && move->write_after == 0 && calm_in < ebb_gap_length(stay) &&
                stay->size_bytes <= fitting_bytes) {
                move->write_after = calm_in;
            }
            fitting_bytes -= move->write_after > 0 ? stay->size_bytes : 0;
        }
    }
}

static void hold_postponed(ebb_draft *draft, int64_t *steps) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t points = timeline->point_count;
    memset(steps, 0, ((size_t)points + 1) * sizeof *steps);
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        if (draft->moves[i].write_after > 0) {
            ebb_mark_span(steps, points, stay->end, draft->moves[i].write_after, stay->size_bytes);
        }
    }
    ebb_integrate(steps, points);
    for (int32_t point = 0; point < points; point++) {
        draft->free_bytes[point] -= steps[point];
    }
}

static int32_t longest_lead(const ebb_draft *draft, const ebb_stay *stay) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t lead = ebb_gap_length(&timeline->stays[stay->previous]) -
                   ebb_release_after(&draft->moves[stay->previous]);
    if (stay->placement == EBB_PLACE_OFFLOAD) {
        lead--;
    }
    if (stay->fetch_point) {
        int32_t asked = stay->first - ((int32_t)stay->fetch_point - 1);
        lead = (int32_t)ebb_lesser(lead, ebb_wrap(asked, timeline->point_count));
    }
    return lead;
}

static void time_fetches(ebb_draft *draft, bool of_offloaded, int64_t *allowed_bytes) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t points = timeline->point_count;
    int64_t fetched_bytes = 0;
    int32_t start = 0;
    find_allowance(draft, of_offloaded, allowed_bytes);
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        if (!ebb_draft_fetches(draft, stay)) {
            continue;
        }
        fetched_bytes += stay->size_bytes;
        while (allowed_bytes[start] < fetched_bytes) {
            start++;
        }
        if (of_offloaded == (stay->placement == EBB_PLACE_OFFLOAD && !stay->fetch_point)) {
            draft->moves[stay->previous].fetch_ahead =
                (int32_t)ebb_lesser(points + stay->first - start, longest_lead(draft, stay));
        }
    }
}

void ebb_time_transfers(ebb_draft *draft) {
    for (uint32_t i = 0; i < draft->timeline->stay_count; i++) {
        draft->moves[i].fetch_ahead = 0;
    }
    if (draft->options->strategy == EBB_STRATEGY_BLOCKING) {
        return;
    }
    int64_t *bytes = draft->scratch_bytes;
    if (draft->tactic.postpones_writes) {
        find_spare_bytes(draft, bytes);
        postpone_writes(draft, bytes);
        hold_postponed(draft, bytes);
    }
    time_fetches(draft, false, bytes);
    time_fetches(draft, true, bytes);
}
