/* The traffic that follows from a choice of gaps, as a fluid: where the link falls behind, and how
 * much memory it takes to hide the transfers. */
#include <math.h>

#include "plan/draft.h"
#include "plan/link.h"

/* The share of the link's rate to count on. The rest is for a disk that is slower than measured. */
#define RELIABLE_SHARE 0.8
/* A backlog of more than this share of the room is congestion. */
#define BUFFER_SHARE 0.5

/* Two laps settle what wraps around the cycle. */
static void find_dirty_gaps(ebb_draft *draft) {
    const ebb_timeline *timeline = draft->timeline;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        draft->moves[i].dirty_for = timeline->stays[i].dirties ? 0 : EBB_CLEAN;
    }
    for (int lap = 0; lap < 2; lap++) {
        for (uint32_t i = 0; i < timeline->stay_count; i++) {
            const ebb_stay *stay = &timeline->stays[i];
            const ebb_move *before = &draft->moves[stay->previous];
            if (!stay->dirties && !before->leaves && before->dirty_for != EBB_CLEAN) {
                draft->moves[i].dirty_for = before->dirty_for +
                                            ebb_gap_length(&timeline->stays[stay->previous]) +
                                            stay->end - stay->first;
            }
        }
    }
}

/* A write starts once the data is final and the link has time, or else with its gap. */
static void time_writes(ebb_draft *draft) {
    const ebb_timeline *timeline = draft->timeline;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        ebb_move *move = &draft->moves[i];
        move->write_after = 0;
        if (move->dirty_for > 0 && draft->options->strategy == EBB_STRATEGY_PLANNED) {
            const ebb_flow *final = ebb_draft_flow(draft, timeline->stays[i].end - move->dirty_for);
            move->write_after = (int32_t)ebb_lesser(final->calm_in - move->dirty_for, 0);
        }
    }
}

static void sum_traffic(ebb_draft *draft) {
    const ebb_timeline *timeline = draft->timeline;
    for (int32_t point = 0; point < timeline->point_count; point++) {
        draft->flows[point] = (ebb_flow){0};
    }
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        const ebb_move *move = &draft->moves[i];
        if (ebb_draft_fetches(draft, stay)) {
            draft->flows[stay->first].needed_bytes += stay->size_bytes;
        }
        if (ebb_move_writes(move)) {
            ebb_draft_flow(draft, stay->end + move->write_after)->written_bytes += stay->size_bytes;
        }
    }
}

static double compute_ns(const ebb_draft *draft, int32_t point) {
    return (double)draft->timeline->trace->points[point].compute_ns;
}

/* A stretch is congested from where a backlog starts to the last point at which it is more than
 * memory can buffer. Nothing is buffered from one step to the next. */
static void find_congestion(ebb_draft *draft) {
    int32_t points = draft->timeline->point_count;
    double backlog_ns = 0;
    int32_t unmarked = 0;
    for (int32_t i = 0; i < 2 * points; i++) {
        int32_t point = ebb_wrap(i, points);
        double buffer_ns = BUFFER_SHARE * (double)ebb_draft_room_bytes(draft, point) * 1e9 /
                           draft->link->write_bytes_per_s;
        buffer_ns = point == points - 1 ? 0 : buffer_ns;
        backlog_ns += ebb_draft_link_ns(draft, &draft->flows[point]) - compute_ns(draft, point);
        if (backlog_ns <= 0) {
            backlog_ns = 0;
            unmarked = i + 1;
        } else if (backlog_ns > buffer_ns) {
            backlog_ns = buffer_ns;
            for (; unmarked <= i; unmarked++) {
                ebb_draft_flow(draft, unmarked)->calm_in = 1;
            }
        }
    }
    for (int32_t i = 2 * points - 2; i >= 0; i--) {
        ebb_flow *flow = ebb_draft_flow(draft, i);
        if (flow->calm_in) {
            flow->calm_in = (int32_t)ebb_lesser(ebb_draft_flow(draft, i + 1)->calm_in + 1, points);
        }
    }
}

void ebb_trace_flows(ebb_draft *draft) {
    find_dirty_gaps(draft);
    time_writes(draft);
    sum_traffic(draft);
    find_congestion(draft);
}

/* Follows a line of transfers: forward in time for writes, and backward for reads. It is as long as
 * if it had half of the link, or as if all the other line's work went first, whichever is worse. */
static void size_buffer(ebb_draft *draft, ebb_direction line, int64_t congested_bytes) {
    int32_t points = draft->timeline->point_count;
    bool writes = line == EBB_WRITE;
    double bytes_per_ns =
        1e-9 * (writes ? draft->link->write_bytes_per_s : draft->link->read_bytes_per_s);
    double own_bytes = 0;
    double all_bytes = 0; /* the work of both lines, at this one's rate */
    for (int32_t i = 0; i < 2 * points; i++) {
        int32_t point = ebb_wrap(writes ? i : 2 * points - 1 - i, points);
        ebb_flow *flow = &draft->flows[point];
        const ebb_flow *joining = writes ? flow : ebb_draft_flow(draft, point + 1);
        double room_bytes = (double)ebb_lesser(ebb_draft_room_bytes(draft, point),
                                               flow->calm_in ? congested_bytes : INT64_MAX);
        own_bytes += (double)(writes ? joining->written_bytes : joining->needed_bytes);
        own_bytes = fmin(own_bytes, room_bytes);
        all_bytes = fmin(all_bytes + ebb_draft_link_ns(draft, joining) * bytes_per_ns, room_bytes);
        *(writes ? &flow->write_behind_bytes : &flow->read_ahead_bytes) = (int64_t)own_bytes;

        double moved_bytes = RELIABLE_SHARE * bytes_per_ns * compute_ns(draft, point);
        all_bytes = fmax(all_bytes - moved_bytes, 0);
        own_bytes = fmax(fmin(own_bytes, all_bytes), own_bytes - moved_bytes / 2);
    }
}

void ebb_size_buffers(ebb_draft *draft, int64_t congested_bytes) {
    size_buffer(draft, EBB_READ, congested_bytes);
    size_buffer(draft, EBB_WRITE, congested_bytes);
}
