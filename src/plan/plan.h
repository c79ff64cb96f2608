/* The planner and its simulator: pure functions, with no I/O and no clock. */
#ifndef EBB_PLAN_PLAN_H
#define EBB_PLAN_PLAN_H

#include <stdbool.h>

#include "ebbtide/status.h"
#include "plan/trace.h"

enum {
    EBB_MAX_TIERS = 4,
    EBB_NOWHERE = 255 /* the tier of a piece that does not exist */
};

/* Tiers are listed fastest first, and computing happens in the first. The rates are those between
 * a tier and the first; reads and writes share that link, unless it is duplex. */
typedef struct ebb_tier {
    uint64_t capacity_bytes;
    double read_bytes_per_s;
    double write_bytes_per_s;
    double handling_ns_per_byte; /* processor time that moving takes from the computation */
} ebb_tier;

typedef enum ebb_strategy {
    EBB_STRATEGY_PLANNED,
    EBB_STRATEGY_BLOCKING /* the baseline: no transfer overlaps any computing */
} ebb_strategy;

typedef struct ebb_plan_options {
    ebb_tier tiers[EBB_MAX_TIERS];
    size_t tier_count;
    uint64_t margin_bytes; /* kept free in the first tier, at the points where that is possible */
    ebb_strategy strategy;
    bool has_duplex_link; /* to the second tier: it has a lane for each direction */
} ebb_plan_options;

typedef enum ebb_action_kind {
    EBB_START_EVICTION, /* start writing; left out where the tier has a clean copy. The piece
                         * may still be read, and must stay, until its release */
    EBB_RELEASE,        /* wait for that write, and free the piece's memory */
    EBB_START_FETCH     /* take memory, and start reading; the use waits for it */
} ebb_action_kind;

typedef struct ebb_action {
    uint32_t point;
    uint32_t piece;
    ebb_action_kind kind;
    uint32_t tier; /* the lower tier that it goes to or comes from */
} ebb_action;

/* One step in the steady state: it ends as it starts, and no transfer is left for the next step to
 * wait for but ones that an action of that step names. */
typedef struct ebb_plan {
    ebb_action *actions; /* in the order of execution */
    size_t action_count;
    uint8_t *start_tiers; /* for each piece; 0 also while it is on its way in or out */
} ebb_plan;

/* The least first tier that a trace can run in, and the point that needs it. */
typedef struct ebb_need {
    uint64_t bytes;
    uint32_t point;
} ebb_need;

ebb_status ebb_plan_need(const ebb_trace *trace, ebb_need *need);

/* Fails with EBB_OVER_BUDGET if the first tier is below the need, or EBB_DISK_FULL if the others
 * cannot hold what must leave it. On failure `plan` is empty. */
ebb_status ebb_plan_make(const ebb_trace *trace, const ebb_plan_options *options, ebb_plan *plan);

void ebb_plan_free(ebb_plan *plan);

typedef struct ebb_forecast {
    uint64_t step_ns;
    uint64_t stall_ns;
    uint64_t peak_bytes[EBB_MAX_TIERS];
    uint64_t read_bytes;
    uint64_t written_bytes;
    uint64_t phase_stall_ns[EBB_PHASE_COUNT];
} ebb_forecast;

/* Replays a plan in the steady state. Fails with EBB_INVALID if a use finds its piece absent,
 * data is dropped unwritten, or an action does not fit the state of its piece. */
ebb_status ebb_simulate(const ebb_trace *trace, const ebb_plan_options *options,
                        const ebb_plan *plan, ebb_forecast *forecast);

#endif
