/* A plan in the making, and the stages that fill it in, in the order declared here. */
#ifndef EBB_PLAN_DRAFT_H
#define EBB_PLAN_DRAFT_H

#include "plan/check.h"
#include "plan/room.h"
#include "plan/timeline.h"

enum {
    EBB_CLEAN = -1
};

/* What sets one draft apart from another. Both concern the points where the link is congested. */
typedef struct ebb_tactic {
    int64_t in_flight_bytes; /* the most to set aside there for reads, and as much for writes */
    bool postpones_writes;   /* drop what is clean there, to keep the rest until the link is calm */
} ebb_tactic;

/* What happens in the gap after a stay. Times are counts of points. */
typedef struct ebb_move {
    int32_t dirty_for;   /* how long its data has been final when the gap starts, or EBB_CLEAN */
    int32_t write_after; /* the gap's start; negative for a write ahead of it */
    int32_t fetch_ahead; /* of the gap's end */
    uint8_t tier;
    bool leaves;
    bool may_stay;
} ebb_move;

/* The traffic at a point, given which pieces leave. */
typedef struct ebb_flow {
    int64_t needed_bytes;       /* reads that must be complete when it starts */
    int64_t written_bytes;      /* writes that start with it */
    int64_t read_ahead_bytes;   /* the memory that it takes to hide the reads to come */
    int64_t write_behind_bytes; /* and the writes so far */
    int32_t calm_in;            /* points until the link keeps up again; 0 where it does */
} ebb_flow;

typedef struct ebb_ranked_gap {
    uint32_t key;
    uint32_t stay;
} ebb_ranked_gap;

typedef struct ebb_draft {
    const ebb_timeline *timeline;
    const ebb_plan_options *options;
    const ebb_tier *link; /* the slowest tier that is likely to be needed */
    ebb_tactic tactic;
    ebb_move *moves;     /* for each stay */
    ebb_flow *flows;     /* for each point */
    int64_t *free_bytes; /* for each point: beside what is pinned or stays */
    uint32_t *ranking;   /* the gaps that may have to leave, the best to keep first */
    uint32_t ranked_count;
    uint32_t *next_stays;   /* for each stay, while tiers are assigned */
    ebb_room room;          /* these two are any stage's to overwrite */
    int64_t *scratch_bytes; /* two for each point */
    double *scarce_ns;      /* the same; these two serve in choosing gaps */
    ebb_ranked_gap *gaps;   /* two for each stay */
} ebb_draft;

/* Decides which gaps leave, so that the flows have the memory that they ask for. */
void ebb_choose_gaps(ebb_draft *draft);

/* Finds which gaps take a write and when, the traffic, and where the link is congested. */
void ebb_trace_flows(ebb_draft *draft);

/* Finds the memory that the traffic asks for: at congested points, at most `congested_bytes`. */
void ebb_size_buffers(ebb_draft *draft, int64_t congested_bytes);

/* Gives each copy the fastest tier with space. Fails with EBB_DISK_FULL. */
ebb_status ebb_assign_tiers(ebb_draft *draft);

/* Times the fetches, and may postpone writes. */
void ebb_time_transfers(ebb_draft *draft);

/* On failure `plan` is empty. */
ebb_status ebb_write_actions(const ebb_draft *draft, ebb_plan *plan);

/* The most that idle pieces and transfers can have at a point. */
static inline int64_t ebb_draft_room_bytes(const ebb_draft *draft, int32_t point) {
    int64_t limit_bytes = ebb_plan_limit_bytes(draft->options);
    return ebb_greater(limit_bytes - draft->timeline->pinned_bytes[point], 0);
}

/* `point` may lie in the step before or the step after. */
static inline ebb_flow *ebb_draft_flow(const ebb_draft *draft, int32_t point) {
    return &draft->flows[ebb_wrap(point, draft->timeline->point_count)];
}

/* What all the transfers of a point take. */
static inline double ebb_draft_link_ns(const ebb_draft *draft, const ebb_flow *flow) {
    double read_ns = 1e9 * (double)flow->needed_bytes / draft->link->read_bytes_per_s;
    double write_ns = 1e9 * (double)flow->written_bytes / draft->link->write_bytes_per_s;
    if (draft->options->has_duplex_link && draft->link == &draft->options->tiers[1]) {
        return read_ns > write_ns ? read_ns : write_ns;
    }
    return read_ns + write_ns;
}

static inline bool ebb_move_writes(const ebb_move *move) {
    return move->leaves && move->dirty_for != EBB_CLEAN;
}

/* A release costs nothing until its memory is wanted, so it comes as early as it can. */
static inline int32_t ebb_release_after(const ebb_move *move) {
    return move->write_after > 0 ? move->write_after : 0;
}

/* Whether the piece of `stay` is fetched for it. */
static inline bool ebb_draft_fetches(const ebb_draft *draft, const ebb_stay *stay) {
    return draft->moves[stay->previous].leaves && !stay->creates && stay->end > stay->first;
}

#endif
