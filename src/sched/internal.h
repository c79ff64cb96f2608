/* What only the files of the scheduler share. Every function here needs the lock. */
#ifndef EBB_SCHED_INTERNAL_H
#define EBB_SCHED_INTERNAL_H

#include "sched/memory.h"

/* Calls a function of the memory that is optional, and returns nothing. */
#define EBB_TELL_MEMORY(function, sched, ...) \
    ((sched)->memory->function ? (sched)->memory->function((sched), ##__VA_ARGS__) : (void)0)

/* Bounds a walk ahead where blocks are small. */
enum {
    EBB_MOST_BLOCKS_AHEAD = 64
};

struct ebb_hold {
    ebb_notice notice;
    ebb_link link;
    size_t count;
    struct ebb_held {
        ebb_span span;
        bool write;
    } items[];
};

struct ebb_saved {
    ebb_notice notice;
    ebb_link link;
    ebb_span span;
    size_t layer;
};

static inline bool ebb_has_points(const ebb_sched *sched) {
    ebb_activity least = sched->memory->needs_notice ? EBB_AWAITING_BACKWARD : EBB_EVALUATING;
    return sched->is_open && !sched->rest.is_on && sched->activity >= least &&
           ebb_sched_on_model_thread(sched);
}

static inline bool ebb_is_tracing(const ebb_sched *sched) {
    return ebb_has_points(sched) && sched->activity != EBB_EVALUATING;
}

static inline ebb_range ebb_find(const ebb_sched *sched, ebb_range range) {
    return sched->memory->find ? sched->memory->find(sched, range) : range;
}

/* Whether the call under way will raise a failure that was kept. */
static inline bool ebb_must_stop(const ebb_sched *sched) {
    return ebb_sched_has_failed(sched) && ebb_sched_on_model_thread(sched);
}

/* calls.c */

/* Entering and leaving, apart from the lock. */
bool ebb_begin_call(ebb_sched *sched, void *stream);
ebb_status ebb_end_call(ebb_sched *sched, ebb_status status);

/* blocks.c */

/* The pieces that a range touches, whose storage is a block or NULL. */
ebb_span ebb_span_in_block(ebb_range range);

/* With 0, a name that no other step has. */
void ebb_name_block(ebb_sched *sched, ebb_block *block, uint64_t name);

/* Acts on the notices about a block. */
void ebb_hear_about_block(ebb_sched *sched, ebb_block *block, unsigned kinds);

/* queues.c */

/* Starts the copy that leaving will need, and leaves the piece in its queue. */
void ebb_copy_out(ebb_sched *sched, ebb_piece *piece);

/* Leaves alone a piece that is held. */
void ebb_call_back(ebb_sched *sched, ebb_piece *piece);

/* holds.c. A point pins what it uses, follows the plan, starts the fetches, looks ahead if the plan
 * was no help, and waits. */

/* A hold with room for `count` spans, and none yet. */
ebb_status ebb_hold_create(ebb_sched *sched, size_t count, ebb_hold **hold);

/* Pins a span. Takes one with no block. */
void ebb_hold_add(ebb_sched *sched, ebb_hold *hold, ebb_span span, bool write);

/* Follows the plan up to a point, if there is one, and starts to fetch what the hold lacks. True if
 * it is worth looking ahead. */
bool ebb_hold_request(ebb_sched *sched, ebb_hold *hold, uint64_t point);

/* Makes all of it usable. */
ebb_status ebb_hold_await(ebb_sched *sched, ebb_hold *hold);

/* Takes over a hold, and ends it at the next point. Takes NULL. */
void ebb_keep_briefly(ebb_sched *sched, ebb_hold *hold);

/* events.c and tasks.c */

void ebb_drop_saved(ebb_sched *sched, ebb_saved *saved);
void ebb_drop_job(ebb_sched *sched, ebb_job *job);

/* step.c: the timeline */

typedef enum ebb_point_kind {
    EBB_POINT_HOLD = 1, /* saved ranges are named after the latest of these two */
    EBB_POINT_RESTORE,
    EBB_POINT_SAVE,
    EBB_POINT_SLICE,
    EBB_POINT_ACTIVITY,
    EBB_POINT_STEP_START,
    EBB_POINT_STEP_END
} ebb_point_kind;

/* A hook has been reached. Returns the point's name, or 0 if this call has no points. */
uint64_t ebb_reach_point(ebb_sched *sched, ebb_point_kind kind, uint64_t key);

uint64_t ebb_trace_point(ebb_sched *sched, ebb_point_kind kind, uint64_t key);

/* The point at which an activity begins, in a memory that needs notice. */
void ebb_give_notice_of_activity(ebb_sched *sched, bool traced);

/* follow.c: making and following the plan */

void ebb_follow_plan(ebb_sched *sched, uint64_t point_name);

void ebb_describe_tiers(ebb_sched *sched);

/* With the step that just ended as the previous trace. */
void ebb_renew_plan(ebb_sched *sched);

static inline size_t ebb_occupied_bytes(const ebb_sched *sched) {
    ebb_occupancy now = sched->memory->occupancy(sched);
    return now.used_bytes + now.unmovable_bytes;
}

static inline size_t ebb_planned_limit_bytes(const ebb_sched *sched) {
    return ebb_excess(sched->options.tiers[0].capacity_bytes, sched->options.margin_bytes);
}

/* recompute.c and rest.c. Both are renewed after the plan, given the peak of the step. */

void ebb_renew_choices(ebb_sched *sched, size_t peak_bytes);
void ebb_forget_choices(ebb_sched *sched);
void ebb_renew_rest(ebb_sched *sched, size_t peak_bytes);

/* A change of activity, other than to a forward pass, is a check-in too. */
void ebb_check_in_activity(ebb_sched *sched);

/* replay.c */

size_t ebb_absent_bytes(const ebb_sched *sched, ebb_role role);

/* The demand now, with what is away. */
size_t ebb_demand_on_record_bytes(const ebb_sched *sched);

/* These two go by the previous trace. The second fills in the readings' needs. */
bool ebb_replay_pays(ebb_sched *sched);
bool ebb_prepare_replay(ebb_sched *sched);

bool ebb_replay_fits(const ebb_sched *sched, const ebb_reading *then);
void ebb_replay(ebb_sched *sched, const ebb_reading *then);

/* lookahead.c: fetching ahead where no plan says what comes next */

void ebb_look_past_parameter(ebb_sched *sched, const ebb_block *block);
void ebb_look_past_saved(ebb_sched *sched, const ebb_saved *saved);
void ebb_look_past_job(ebb_sched *sched, const ebb_job *job, const ebb_slice *slice);

/* By policy: the activations of this layer, and of as many before it as the policy says. */
void ebb_look_layers_ahead(ebb_sched *sched, const ebb_saved *saved);

#endif
