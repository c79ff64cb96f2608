/* What the files of the runtime share. Every function here needs the lock. */
#ifndef EBB_RUNTIME_INTERNAL_H
#define EBB_RUNTIME_INTERNAL_H

#include <pthread.h>

#include "base/error.h"
#include "memory/ram/runtime.h"
#include "memory/ram/store/store.h"
#include "sched/course.h"
#include "sched/recorder.h"

/* Every chunk of a movable block lies on one shelf, oldest first. */
typedef enum ebb_shelf {
    EBB_SHELF_NONE,     /* absent or blank, or not movable */
    EBB_SHELF_FIXED,    /* held, or kept by policy */
    EBB_SHELF_IDLE,     /* resident, with no reason to leave */
    EBB_SHELF_DUE,      /* resident, and to leave by policy at the next hook */
    EBB_SHELF_LEAVING,  /* being written */
    EBB_SHELF_SPARE,    /* written, and released as soon as its room is wanted */
    EBB_SHELF_WANTED,   /* absent, and fetched as soon as there is room */
    EBB_SHELF_ARRIVING, /* being fetched, and put in place at its use */
    EBB_SHELF_COUNT
} ebb_shelf;

/* Whole chunks of one block. */
typedef struct ebb_span {
    ebb_block *block;
    ebb_chunk *first;
    ebb_chunk *end;
    bool write; /* in a hold */
} ebb_span;

static inline ebb_span ebb_whole_span(ebb_block *block) {
    return (ebb_span){
        .block = block, .first = block->chunks, .end = block->chunks + block->chunk_count};
}

static inline bool ebb_span_is_resident(ebb_span span) {
    while (span.first < span.end && ebb_chunk_is_resident(span.first)) {
        span.first++;
    }
    return span.first == span.end;
}

struct ebb_hold {
    size_t count;
    ebb_span spans[];
};

struct ebb_saved {
    ebb_link link;
    ebb_span span;
    size_t layer;
};

struct ebb_update {
    ebb_link link;
    ebb_update_task task;
    size_t done_count;
};

typedef struct ebb_budget {
    size_t total_bytes;
    size_t margin_bytes;
    size_t first_step_bytes; /* kept free as well, until the libraries have shown what they take */
    size_t scratch_bytes; /* the most that a library took from the C heap at once, in this step */
    size_t prior_scratch_bytes;
    size_t other_bytes;      /* the process apart from the pool, as last seen */
    size_t other_peak_bytes; /* inside the model, in this step */
    size_t other_prior_peak_bytes;
    size_t trimmed_heap_bytes;
    size_t loose_bytes;
    size_t need_bytes; /* the most that could not move at once, since the last check */
    size_t need_peak_bytes;
    size_t peak_bytes;
    size_t most_runs;
    uint64_t stray_overshoots;
    uint64_t pressed_until_step; /* room has had to be made lately */
} ebb_budget;

/* All that a session starts afresh. */
typedef struct ebb_session {
    ebb_budget budget;
    ebb_policy policy;
    pthread_t driver;
    ebb_activity activity;
    ebb_activity after_evaluation;
    bool training;   /* the model has been called */
    ebb_error error; /* a failure that had no caller to go to */

    ebb_list shelves[EBB_SHELF_COUNT];
    size_t shelf_bytes[EBB_SHELF_COUNT];
    ebb_list by_role[EBB_ROLE_COUNT]; /* movable blocks, oldest first */
    ebb_list dying;                   /* blocks that are free but for a transfer */
    ebb_map block_by_name;
    uint64_t unique_names;
    ebb_hold *brief_hold; /* lasts until the next point */
    bool offloads;        /* some chunk has been told to leave by policy */
    bool state_placed;
    bool norm_unused; /* the last step did not ask for the gradient norm */
    bool norm_asked;
    bool strays_left; /* there is work for the driver's next sweep */

    ebb_recorder recorder;
    ebb_recorder previous;
    ebb_step_trace last_step;
    ebb_course guide;  /* its pieces and points are those of `previous` */
    size_t lent_bytes; /* sent away against it in this step, and to be fetched back */
    uint64_t anchor;   /* 0 until the step has one */
    uint64_t paused_ns;
    uint64_t point_moving_ns; /* the store's clocks when the point began */
    uint64_t point_stall_ns;
    uint64_t pause_start_ns;
    uint64_t steps;
    uint64_t missed_bytes;
    size_t forward_parameter_bytes; /* held in this step's forward pass */
} ebb_session;

typedef struct ebb_sweeper {
    pthread_t thread;
    pthread_cond_t wake;
    bool running;
    size_t least_bytes; /* the process, since it last grew */
    uint64_t roused_ns;
} ebb_sweeper;

struct ebb_runtime {
    pthread_mutex_t lock;
    ebb_store store;
    ebb_list saved;   /* in the order of saving */
    ebb_list updates; /* expected, and not finished */
    ebb_session session;
    ebb_sweeper sweeper;
};

static inline void ebb_lock(ebb_runtime *runtime) {
    pthread_mutex_lock(&runtime->lock);
}

/* Passes the status on, so that a function can end with `return ebb_unlock(runtime, work())`. */
static inline ebb_status ebb_unlock(ebb_runtime *runtime, ebb_status status) {
    ebb_store_dispatch(&runtime->store);
    pthread_mutex_unlock(&runtime->lock);
    return status;
}

static inline bool ebb_is_open(const ebb_runtime *runtime) {
    return runtime->store.queue != NULL;
}

static inline bool ebb_is_driver(const ebb_runtime *runtime) {
    return ebb_is_open(runtime) && pthread_equal(runtime->session.driver, pthread_self());
}

static inline bool ebb_is_inside(const ebb_runtime *runtime) {
    return runtime->session.activity >= EBB_EVALUATING;
}

static inline bool ebb_is_recording(const ebb_runtime *runtime) {
    return runtime->session.activity >= EBB_FORWARD;
}

static inline bool ebb_has_failed(const ebb_runtime *runtime) {
    return runtime->session.error.status != EBB_OK;
}

/* session.c */

/* Between two pieces of a long call: asks now and then whether to stop, and lets go of the lock
 * meanwhile. So the caller has pinned, or holds references on, all that it will go on with. */
ebb_status ebb_heed_interrupt(ebb_runtime *runtime);

/* budget.c: measuring the process against the budget */

/* Measures, drops stray pages, and sets the pool's limit. */
void ebb_observe(ebb_runtime *runtime, size_t coming_bytes);

/* Notes the peaks, after the pool has grown or more has been held. */
void ebb_note_usage(ebb_runtime *runtime);

size_t ebb_unmovable_bytes(const ebb_runtime *runtime);
size_t ebb_free_bytes(const ebb_runtime *runtime);
bool ebb_is_pressed(const ebb_runtime *runtime);
size_t ebb_workable_budget(const ebb_budget *budget, size_t need_bytes);
ebb_status ebb_check_budget(ebb_runtime *runtime);

/* Keeps a failure for the next hook to raise. */
void ebb_defer(ebb_runtime *runtime, ebb_status status);
ebb_status ebb_raise_deferred(ebb_runtime *runtime);

/* strays.c: clearing up after access that no hook announced */

enum {
    EBB_BATCH_CHUNKS = 2
};

/* Absent chunks that are written back together, in the margin's room. */
typedef struct ebb_batch {
    ebb_chunk *chunks[EBB_BATCH_CHUNKS];
    size_t count;
} ebb_batch;

/* If `usage` hints at stray access, clears up and measures again. True if there was any. */
bool ebb_sweep(ebb_runtime *runtime, ebb_usage *usage);

bool ebb_may_write_back(const ebb_chunk *chunk);

/* Writes the chunk back once the batch is full. The second function takes care of the rest. */
void ebb_write_back(ebb_runtime *runtime, ebb_batch *batch, ebb_chunk *chunk);
void ebb_write_back_batch(ebb_runtime *runtime, ebb_batch *batch);

/* sweeper.c: the thread that does so between hooks */

/* Also in a forked child, which has no such thread. */
void ebb_init_sweeper(ebb_runtime *runtime);

ebb_status ebb_start_sweeper(ebb_runtime *runtime);

/* The user's code is about to run. */
void ebb_wake_sweeper(ebb_runtime *runtime);

/* Lets go of the lock while it waits. */
void ebb_stop_sweeper(ebb_runtime *runtime);

/* traffic.c: the shelves, and the transfers between them */

/* A live chunk is trapped as it leaves, which fails a system call that is writing to it. */
typedef enum ebb_reach {
    EBB_REACH_ACTIVATIONS, /* all that is harmless at any time */
    EBB_REACH_ALL          /* live blocks too: for a hold, and at the driver's hooks */
} ebb_reach;

/* Puts a chunk at the end of the shelf that its state calls for. */
void ebb_reshelve(ebb_runtime *runtime, ebb_chunk *chunk);

/* Starts the write that leaving will need, and leaves the chunk on its shelf. */
void ebb_write_out(ebb_runtime *runtime, ebb_chunk *chunk);

/* Both leave alone a chunk that is held. */
void ebb_send_away(ebb_runtime *runtime, ebb_chunk *chunk);
void ebb_call_back(ebb_runtime *runtime, ebb_chunk *chunk);

/* Frees `size_bytes` of the budget, waiting for the disk if need be. False if it cannot. */
bool ebb_make_room(ebb_runtime *runtime, size_t size_bytes, ebb_reach reach);

/* For the driver: starts every transfer that can start, and waits for none. */
void ebb_keep_moving(ebb_runtime *runtime);

void ebb_finish_write(ebb_runtime *runtime, ebb_chunk *chunk);

/* Waits for the writes of live chunks and clears their traps, before the user's code runs. */
void ebb_settle(ebb_runtime *runtime);

/* Waits for all transfers, and gives up the fetches. */
void ebb_stop_traffic(ebb_runtime *runtime);

/* lifetime.c: blocks from allocation to destruction */

/* The chunks that a range touches; no block if it is not ours. */
ebb_span ebb_span_of(const ebb_runtime *runtime, ebb_range range);

void ebb_name_block(ebb_runtime *runtime, ebb_block *block, uint64_t name);
ebb_block *ebb_declare(ebb_runtime *runtime, const void *storage, ebb_identity identity);
void ebb_drop_reference(ebb_runtime *runtime, ebb_block *block);

/* Destroys the dying blocks whose transfers are over, or with `wait` all. False if none. */
bool ebb_bury(ebb_runtime *runtime, bool wait);

/* Applies the policy to optimizer state, if either has changed. */
void ebb_place_optimizer_state(ebb_runtime *runtime);

/* holds.c: pinning chunks, and fetching them on demand */

/* A hold with room for `count` spans, and none yet. */
ebb_status ebb_hold_create(size_t count, ebb_hold **hold);

/* Pins a span as part of a hold. Takes one with no block. */
void ebb_hold_add(ebb_runtime *runtime, ebb_hold *hold, ebb_span span, bool write);

/* Starts to fetch what the hold lacks. True if the plan should have, or there is none. */
bool ebb_hold_request(ebb_runtime *runtime, ebb_hold *hold);

/* Waits until all of it is in place. On failure the hold is released, and set to NULL. */
ebb_status ebb_hold_await(ebb_runtime *runtime, ebb_hold **hold);

void ebb_hold_release(ebb_runtime *runtime, ebb_hold *hold);

/* step.c: the timeline */

/* A hook has been reached. Returns the point's name, or 0 unless this is the driver inside the
 * model. Saved tensors are named after the latest anchor. */
uint64_t ebb_reach_point(ebb_runtime *runtime, uint64_t key, bool is_anchor);

/* guide.c: making and following the plan */

void ebb_guide_follow(ebb_runtime *runtime, uint64_t point_name);

/* With the step that just ended in `previous`. */
void ebb_guide_renew(ebb_runtime *runtime);

/* lookahead.c: fetching ahead where no plan says what comes next */

void ebb_look_past_parameter(ebb_runtime *runtime, const ebb_block *block);
void ebb_look_past_saved(ebb_runtime *runtime, const ebb_saved *saved);
void ebb_look_past_update(ebb_runtime *runtime, const ebb_update *update);

/* By policy: the activations of this layer, and of as many before it as the policy says. */
void ebb_look_layers_ahead(ebb_runtime *runtime, const ebb_saved *saved);

/* update.c */

/* One array of an update, from element `first` on, for at most a slice. */
ebb_range ebb_update_slice(const ebb_runtime *runtime, const ebb_update_task *task,
                           ebb_update_array array, size_t first);
size_t ebb_slice_count(const ebb_runtime *runtime);

/* norm.c */

/* Sums a gradient chunk's squares on its way out, so that the norm need not read it back. */
void ebb_sum_before_writing(ebb_runtime *runtime, ebb_chunk *chunk);

#endif
