/* The seam between the scheduler and a memory: the table that a memory fills in, the scheduler's
 * state, and what the scheduler offers in return. All of it needs the lock.
 *
 * Most functions return no status. They keep a failure with ebb_sched_ok(), which stops new
 * transfers from starting, and the model thread's call raises it when it leaves. */
#ifndef EBB_SCHED_MEMORY_H
#define EBB_SCHED_MEMORY_H

#include <pthread.h>

#include "base/error.h"
#include "base/numbers.h"
#include "sched/sched.h"
#include "sched/tracer.h"

typedef struct ebb_occupancy {
    size_t used_bytes; /* pieces may come for as long as this stays within the limit */
    size_t limit_bytes;
    size_t unmovable_bytes; /* for the trace */
} ebb_occupancy;

struct ebb_job {
    ebb_notice notice;
    ebb_link link;
    ebb_task task;
    ebb_range places[EBB_MOST_OPERANDS]; /* each operand in its block, which may be NULL */
    size_t done_count;
    max_align_t context[];
};

/* The indices of those that lie in blocks. */
#define EBB_EACH_OPERAND(index, job)                               \
    for (size_t index = 0; (index) < EBB_MOST_OPERANDS; (index)++) \
        if ((job)->places[index].storage)

#define EBB_EACH_SLICE(slice, batch) \
    for (ebb_slice * (slice) = (batch); (slice); (slice) = (slice)->next)

/* A memory's struct begins with its scheduler. Members marked "optional" may be NULL. */
typedef struct ebb_memory {
    ebb_level level;       /* where it computes */
    bool has_model_thread; /* else every thread counts as that */
    /* It cannot make room as an operator allocates, nor serve a read that no hook announced. So it
     * has points in the user's code too, and each save is a use. */
    bool needs_notice;

    /* Calls. */

    /* Optional: the start and the end of a call that may move pieces. */
    void (*enter)(ebb_sched *sched);
    void (*leave)(ebb_sched *sched);
    /* The user's code is about to run. */
    void (*settle)(ebb_sched *sched);
    void (*before_unlock)(ebb_sched *sched);
    /* Optional: adds to the message of a failure that was kept. */
    void (*explain)(ebb_sched *sched, ebb_status status);

    /* Budget and time. */

    /* At a point: measures what cannot move. */
    void (*observe)(ebb_sched *sched);
    /* Optional. The plan has been followed up to the point, so what comes next is known. */
    void (*foresee)(ebb_sched *sched);
    ebb_occupancy (*occupancy)(const ebb_sched *sched);
    /* Fails if what could not move has been over the budget since the last call. */
    ebb_status (*check_budget)(ebb_sched *sched);
    /* The stretch under way ends: see ebb_tracer_time(). If the next is `traced`, it belongs to the
     * point that is about to be added, or else goes on with the current one. */
    void (*time_point)(ebb_sched *sched, bool traced);
    /* Optional, where times come late: waits for those of all points so far. */
    void (*catch_up)(ebb_sched *sched);
    /* The tracer has the whole step, and is about to become the previous one. */
    void (*end_step)(ebb_sched *sched);
    ebb_plan_options (*describe)(ebb_sched *sched);
    /* Fills in all but what the scheduler counts. */
    void (*report)(ebb_sched *sched, ebb_report *report);
    /* Optional. Fails unless it can keep optimizer state so; without it, only as planned. */
    ebb_status (*check_mode)(ebb_sched *sched, ebb_state_mode mode);

    /* Blocks. */

    /* Optional, where a storage is not its block: the same bytes in the block, which may be NULL.
     */
    ebb_range (*find)(const ebb_sched *sched, ebb_range range);
    /* Optional. Fails if a saved span can never come back. */
    ebb_status (*check_saved)(const ebb_sched *sched, ebb_span span);
    /* It has become movable: counts it. */
    void (*count)(ebb_sched *sched, ebb_block *block);
    /* Nothing refers to it any more. True if it is destroyed already; else it is dying. */
    bool (*retire)(ebb_sched *sched, ebb_block *block);
    /* False if a transfer still uses it, which it waits for with `wait`. */
    bool (*destroy)(ebb_sched *sched, ebb_block *block, bool wait);

    /* Pieces. On failure one stays where it was. */

    ebb_piece_state (*state)(const ebb_piece *piece);
    /* Optional, with more than one tier below: says which its copy is bound for. */
    void (*aim)(ebb_sched *sched, ebb_piece *piece, ebb_level level);
    /* CHANGED to COPYING or COPIED. */
    void (*start_copy)(ebb_sched *sched, ebb_piece *piece);
    /* COPYING to COPIED, or to CHANGED if it has been written to meanwhile. Waits. */
    void (*finish_copy)(ebb_sched *sched, ebb_piece *piece);
    /* COPIED to ABSENT, or to CHANGED if it turns out to have been written to. */
    void (*release)(ebb_sched *sched, ebb_piece *piece);
    /* ABSENT or BLANK to ARRIVING, or further; room has been made. A piece that is `needed` goes
     * ahead of all others, and may be ARRIVING already. False if the others must wait. */
    bool (*start_fetch)(ebb_sched *sched, ebb_piece *piece, bool needed);
    /* Makes any held piece usable, movable or not. */
    ebb_status (*finish_fetch)(ebb_sched *sched, ebb_piece *piece, bool write);
    /* ARRIVING to ABSENT; without `wait`, only if that takes no waiting. */
    void (*cancel_fetch)(ebb_sched *sched, ebb_piece *piece, bool wait);
    /* Optional, at a use: whether the user's code may have written to it since the last. */
    bool (*was_exposed)(ebb_sched *sched, ebb_piece *piece);
    /* Optional, unless it finds writes by itself: the piece has been written to. */
    void (*note_write)(ebb_sched *sched, ebb_piece *piece);
    /* Finishes the transfers that have ended. */
    void (*collect)(ebb_sched *sched);
    /* Optional: starts transfers of its own. True if it then waited, so that more may start. */
    bool (*progress)(ebb_sched *sched);

    /* Tasks. */

    /* Slices join a batch while their widest operands stay within this. */
    size_t (*batch_bytes)(const ebb_sched *sched);
    /* Optional: may shorten the slice, and mark operands that it reaches in host memory. A slice
     * with such an operand ends its batch. */
    void (*begin_slice)(ebb_sched *sched, const ebb_job *job, ebb_slice *slice);
    /* If the other operands are `held`, locates them and runs a kernel. True if that succeeded. */
    bool (*finish_batch)(ebb_sched *sched, ebb_slice *batch, bool held, ebb_error *error);
} ebb_memory;

/* A plan, and where the step is in it. All zeros is none. */
typedef struct ebb_progress {
    ebb_plan plan; /* its pieces and points are those of the previous trace */
    bool exists;
    bool on_plan; /* the current point is the plan's */
    size_t next_point;
    size_t next_action;
    uint64_t shape;
    size_t kept_free_bytes; /* the margin, and the peak of what cannot move */
    unsigned repeats;       /* steps in a row like the one that it was made from */
    size_t lent_bytes;      /* sent away against it in this step, and to be fetched back */
} ebb_progress;

/* What is recomputed. */
typedef struct ebb_choice {
    ebb_map keys;
    uint64_t next_step; /* that may make offers */
    bool is_new;        /* so this step follows a plan that was made without it */
    bool has_asked;     /* this step, for them */
    size_t pause_steps;
    size_t ample_steps; /* in a row, that would have fitted without recomputing */
    size_t patience_steps;
    size_t step_bytes;
    uint64_t total_bytes;
} ebb_choice;

/* What a check-in found in the step on record. Demand is as in plan/resting.h. */
typedef struct ebb_reading {
    uint64_t key;
    bool is_in_forward;
    size_t point;
    size_t start_bytes;  /* all that was in use when its pass began */
    size_t growth_bytes; /* since then */
    size_t demand_bytes;
    size_t need_bytes;       /* the most demand until the next one, with room for the cache */
    size_t later_need_bytes; /* and until the step ends */
} ebb_reading;

/*   is_on  =>  has_begun, and not is_recording */
typedef struct ebb_rest {
    bool may_pay;    /* by the last trace, a tight rest would be faster than hooks */
    bool is_allowed; /* the readings are those of a whole step that could have rested */
    bool is_tight;   /* see replay.c */
    bool has_begun;  /* these four are of this step */
    bool is_recording;
    bool is_on;
    bool has_flushed; /* the allocator has given its cache back */
    ebb_reading *readings;
    size_t count;
    size_t next;
    size_t peak_bytes;      /* of the step on record */
    size_t seen_peak_bytes; /* of this one, by the memory */
    size_t start_bytes;     /* of this pass */
    size_t start_pass_bytes;
    size_t coming_bytes; /* the need until the next check-in */
    unsigned alarms;     /* the times that the cache has outgrown a tight rest */
    uint64_t steps;
} ebb_rest;

struct ebb_sched {
    pthread_mutex_t lock;
    _Atomic(ebb_notice *) inbox;
    const ebb_memory *memory;
    ebb_role_counts *roles; /* the memory counts them */
    size_t slice_bytes;     /* of a task's widest operand */
    uint64_t era;           /* counts openings and closings */
    ebb_list holds;
    ebb_list saved; /* in the order of saving */
    ebb_list jobs;  /* in the order of announcing */

    /* From here on, all is of one session. */
    bool is_open; /* else it traces nothing, and moves pieces only on demand */
    ebb_policy policy;
    pthread_t model_thread;
    void *stream;
    ebb_error error;
    ebb_error lasting_error; /* every call repeats it, until the memory clears it */

    ebb_list queues[EBB_QUEUE_COUNT];
    size_t queue_bytes[EBB_QUEUE_COUNT];
    ebb_list by_role[EBB_ROLE_COUNT]; /* blocks, oldest first */
    ebb_list dying;
    ebb_map block_by_name;
    uint64_t unique_names;
    ebb_hold *brief_hold;        /* lasts until the next point */
    uint64_t pressed_until_step; /* room has had to be made lately */
    uint64_t spoiled_bytes;      /* that could not leave, because they had changed */
    size_t below_bytes;          /* of pieces that stay below, in the tier next to the memory's */
    bool offloads;               /* some piece has been told to leave by policy */
    bool state_placed;

    ebb_activity activity;
    ebb_activity after_evaluation;
    bool training;    /* the model has been called */
    bool has_run;     /* in this step, with gradients */
    bool evaluated;   /* an evaluation has ended */
    bool norm_asked;  /* in this step */
    bool norm_unused; /* in the last */
    uint64_t anchor;  /* the latest point that saved ranges are named after */
    uint64_t place;   /* the key of the module that runs, or of the latest block restored */
    uint64_t steps;
    ebb_wear at_step_end;
    ebb_wear last_step;
    uint64_t missed_bytes;
    size_t forward_parameter_bytes; /* held in forward passes so far */
    size_t saved_bytes;             /* in this step, and by the same blocks in the last */
    size_t saved_before_bytes;

    ebb_tracer tracer;
    ebb_tracer previous;
    ebb_plan_options options; /* for the previous trace */
    ebb_progress progress;
    ebb_choice choice;
    ebb_rest rest;
    ebb_blame blame; /* the memory fills it in */
};

static inline bool ebb_sched_is_inside(const ebb_sched *sched) {
    return sched->activity >= EBB_EVALUATING;
}

static inline bool ebb_sched_on_model_thread(const ebb_sched *sched) {
    return !sched->memory->has_model_thread ||
           (sched->is_open && pthread_equal(sched->model_thread, pthread_self()));
}

static inline bool ebb_sched_is_pressed(const ebb_sched *sched) {
    return sched->steps < sched->pressed_until_step;
}

static inline bool ebb_sched_has_failed(const ebb_sched *sched) {
    return sched->error.status != EBB_OK || sched->lasting_error.status != EBB_OK;
}

/* Keeps a failure, and returns whether there was none. */
static inline bool ebb_sched_ok(ebb_sched *sched, ebb_status status) {
    ebb_error_keep(&sched->error, status);
    return status == EBB_OK;
}

static inline ebb_piece *ebb_queued_piece(ebb_link *link) {
    return EBB_ITEM(link, ebb_piece, link);
}

/* session.c */

/* On zeros. It starts closed. */
void ebb_sched_init(ebb_sched *sched, const ebb_memory *memory, ebb_role_counts *roles);

/* Also frees the holds, saved ranges and jobs that are left, without a look at their blocks. */
void ebb_sched_destroy(ebb_sched *sched);

/* The calling thread becomes the model thread. */
void ebb_sched_open(ebb_sched *sched);
void ebb_sched_close(ebb_sched *sched);

/* After closing, with no block dying: leaves the blocks with no trace of the session. */
void ebb_sched_forget(ebb_sched *sched);

/* calls.c: what every call does first and last. Those that take a status pass it on. */

void ebb_sched_lock(ebb_sched *sched);
ebb_status ebb_sched_unlock(ebb_sched *sched, ebb_status status);

/* For a call that may move pieces. False if it must do nothing but leave. Leaving raises a failure
 * that was kept, unless the call has one of its own. */
bool ebb_sched_enter(ebb_sched *sched, void *stream);
ebb_status ebb_sched_leave(ebb_sched *sched, ebb_status status);

ebb_status ebb_sched_raise(ebb_sched *sched);

/* Between two parts of a long call: asks now and then whether to stop, and leaves meanwhile. So the
 * caller has pinned, or holds references on, all that it will go on with. */
ebb_status ebb_sched_heed_interrupt(ebb_sched *sched);

/* blocks.c: blocks, from their role to their end */

/* For a new block, whose pieces lie in a row from `pieces`. Its owner has the one reference. */
void ebb_block_init(ebb_block *block, size_t size_bytes, size_t piece_bytes, ebb_piece *pieces,
                    size_t piece_stride);

/* For a message, such as "a gradient". */
const char *ebb_role_words(ebb_role role);

/* The pieces that a range touches. */
ebb_span ebb_sched_span(const ebb_sched *sched, ebb_range range);
bool ebb_sched_is_resident(const ebb_sched *sched, ebb_span span);

/* For a block that is not movable. A live one is named, and becomes movable. */
void ebb_sched_declare(ebb_sched *sched, ebb_block *block, ebb_identity identity);

/* As the notice EBB_DROP_BLOCK. */
void ebb_sched_disown(ebb_sched *sched, ebb_block *block);
void ebb_sched_drop_reference(ebb_sched *sched, ebb_block *block);

/* Destroys the dying blocks whose transfers are over, or with `wait` all. False if none. */
bool ebb_sched_bury(ebb_sched *sched, bool wait);

/* Applies the policy to optimizer state, if either has changed. */
void ebb_sched_place_state(ebb_sched *sched);

/* queues.c: which piece leaves or comes next */

/* In RAM a live piece is trapped as it leaves, which fails a system call that is writing to it. */
typedef enum ebb_reach {
    EBB_REACH_ACTIVATIONS, /* all that is harmless at any time */
    EBB_REACH_ALL          /* live blocks too: for a hold, and at the model thread's hooks */
} ebb_reach;

/* Puts a piece at the end of the queue that its state calls for. */
void ebb_sched_requeue(ebb_sched *sched, ebb_piece *piece);

/* Leaves alone a piece that is held. */
void ebb_sched_send_away(ebb_sched *sched, ebb_piece *piece);

/* Has a piece that is LEAVING or SPARE leave now. */
void ebb_sched_see_off(ebb_sched *sched, ebb_piece *piece);

/* Frees `size_bytes` within the limit, waiting for transfers if need be. False if it cannot. */
bool ebb_sched_make_room(ebb_sched *sched, size_t size_bytes, ebb_reach reach);

/* For the model thread: starts every transfer that can start. */
void ebb_sched_keep_moving(ebb_sched *sched);

/* holds.c */

/* Holds a span for reading, at no point of the step. `*hold` may be NULL, which ending takes. */
ebb_status ebb_sched_fetch(ebb_sched *sched, ebb_span span, ebb_hold **hold);
void ebb_sched_end_hold(ebb_sched *sched, ebb_hold *hold);

/* follow.c */

/* The piece that has this index in the plan, if it exists in this step. */
ebb_piece *ebb_sched_planned_piece(const ebb_sched *sched, size_t index);

/* replay.c */

/* At rest: how much more may be allocated before the next check-in. */
size_t ebb_sched_resting_headroom_bytes(const ebb_sched *sched);

/* tasks.c */

/* One operand's part in a slice, with the block as its storage. */
ebb_range ebb_slice_range(const ebb_job *job, const ebb_slice *slice, size_t operand);

/* The address of that part, if the operand's storage is an address or NULL. NULL for no operand. */
void *ebb_slice_address(const ebb_slice *slice, size_t operand);

/* Takes a part of an operand, and the bytes that may still be asked for. Returns what is left. */
typedef size_t ebb_look(ebb_sched *sched, ebb_range range, size_t window_bytes);

/* Shows `look` the operands of the slices that come after this one. */
void ebb_sched_look_past_slice(ebb_sched *sched, const ebb_job *job, const ebb_slice *slice,
                               ebb_look *look, size_t window_bytes);

#endif
