/* What the files of RAM share. Every function here needs the lock. Those that take a scheduler are
 * described in sched/memory.h. */
#ifndef EBB_RAM_INTERNAL_H
#define EBB_RAM_INTERNAL_H

#include "memory/ram/ram.h"
#include "memory/ram/store/store.h"
#include "sched/memory.h"

typedef struct ebb_budget {
    size_t total_bytes;
    size_t margin_bytes;
    size_t lag_bytes; /* of the margin: the most that the kernel's count was seen to fall short */
    uint64_t lag_check_count;
    uint64_t lag_due_ns;
    size_t first_step_bytes; /* kept free as well, until the libraries have shown what they take */
    size_t scratch_bytes; /* the most that a library took from the C heap at once, in this step */
    size_t prior_scratch_bytes;
    size_t other_bytes; /* the process apart from the pool, as last seen */
    size_t first_other_bytes;
    size_t other_peak_bytes; /* inside the model, in this step */
    size_t other_prior_peak_bytes;
    size_t trimmed_inside_bytes, trimmed_outside_bytes; /* the heap after its last trim there */
    size_t loose_bytes;
    size_t need_bytes; /* the most that could not move at once, since the last check */
    size_t need_peak_bytes;
    size_t blamed_bytes; /* the total of the scheduler's blame, if it was taken since then */
    size_t peak_bytes;
    size_t most_runs;
    uint64_t stray_overshoots;
} ebb_budget;

/* The stretch of time under way, with the store's clocks when it began. */
typedef struct ebb_stretch {
    bool traced;
    uint64_t start_ns;
    uint64_t moving_ns;
    uint64_t stall_ns;
} ebb_stretch;

/* The last window that was fetched for a sweep. */
typedef struct ebb_escort {
    const void *start; /* the address of its first block, which may be gone */
    size_t block_count;
    size_t window_bytes;
} ebb_escort;

typedef struct ebb_sweeper {
    ebb_escort escorts[2]; /* for optimizer state, and for gradients */
    pthread_t thread;
    pthread_cond_t wake;
    bool running;
    uint64_t major_faults; /* at its last turn */
    uint64_t roused_ns;    /* when the user's code last began to run */
    uint64_t latest_ns;    /* when it last saw stray pages grow */
} ebb_sweeper;

struct ebb_ram {
    ebb_sched sched;
    ebb_store store;
    ebb_sweeper sweeper;
    ebb_budget budget;
    ebb_stretch stretch;
};

static inline ebb_ram *ebb_ram_of(const ebb_sched *sched) {
    return (ebb_ram *)sched;
}

/* Only the model thread can send live blocks away. */
static inline ebb_reach ebb_thread_reach(const ebb_ram *ram) {
    return ebb_sched_on_model_thread(&ram->sched) ? EBB_REACH_ALL : EBB_REACH_ACTIVATIONS;
}

/* Keeps a failure for the model thread's next hook to raise. */
static inline void ebb_defer(ebb_ram *ram, ebb_status status) {
    (void)ebb_sched_ok(&ram->sched, status);
}

/* table.c */

extern const ebb_memory ebb_ram_table;
void ebb_ram_settle(ebb_sched *sched);

/* budget.c: measuring the process against the budget */

/* Measures, drops stray pages, and sets the pool's limit. */
void ebb_observe(ebb_ram *ram, size_t coming_bytes);

/* Widens the margin by what the measurements miss. Slow, so for the end of a step at most. */
void ebb_allow_for_lag(ebb_ram *ram);

/* Notes the peaks, after the pool has grown or more has been held. */
void ebb_note_usage(ebb_ram *ram);

/* The same apart from the trace, as if the rest of the process could give up `spare_bytes`. */
void ebb_note_need(ebb_ram *ram, size_t spare_bytes);

/* The part of the pool that cannot move now. */
size_t ebb_fixed_bytes(const ebb_ram *ram);
size_t ebb_workable_budget(const ebb_budget *budget, size_t need_bytes);

ebb_occupancy ebb_ram_occupancy(const ebb_sched *sched);
ebb_status ebb_ram_check_budget(ebb_sched *sched);
void ebb_ram_end_step(ebb_sched *sched);
void ebb_ram_explain(ebb_sched *sched, ebb_status status);

/* blame.c */

void ebb_note_origin(const ebb_ram *ram, ebb_ram_block *block);
void ebb_note_blame(ebb_ram *ram, size_t total_bytes, size_t other_bytes);

/* strays.c: clearing up after access that no hook announced */

enum {
    EBB_BATCH_CHUNKS = 4
};

/* Absent chunks that are written back together, in the margin's room. */
typedef struct ebb_batch {
    ebb_chunk *chunks[EBB_BATCH_CHUNKS];
    size_t count;
    size_t capacity;
} ebb_batch;

/* If `usage` hints at stray access, clears up and measures again. True if there was any. */
bool ebb_sweep(ebb_ram *ram, ebb_usage *usage);

bool ebb_may_write_back(const ebb_chunk *chunk);

/* Fetches them together. One that is damaged stays on disk, for its next use to report. */
void ebb_fetch_mapped(ebb_ram *ram, ebb_chunk *const *chunks, size_t count);

/* Takes out of the process the pages of a chunk that was only read, or is mapped shared. */
void ebb_shed(ebb_ram *ram, ebb_chunk *chunk);

/* Writes the chunk back once the batch is full. The second function takes care of the rest. */
void ebb_write_back(ebb_ram *ram, ebb_batch *batch, ebb_chunk *chunk);
void ebb_write_back_batch(ebb_ram *ram, ebb_batch *batch);

/* escort.c */

bool ebb_may_escort(const ebb_ram *ram, const ebb_chunk *chunk);

/* A sweep has reached this chunk. False if there is no room to fetch it. */
bool ebb_escort_from(ebb_ram *ram, ebb_chunk *chunk);

/* sweeper.c: the thread that does so between hooks */

/* Also in a forked child, which has no such thread. */
void ebb_init_sweeper(ebb_ram *ram);

ebb_status ebb_start_sweeper(ebb_ram *ram);

/* The user's code is about to run. */
void ebb_wake_sweeper(ebb_ram *ram);

/* Lets go of the lock while it waits. */
void ebb_stop_sweeper(ebb_ram *ram);

/* blocks.c */

/* NULL if the storage is not ours. */
ebb_ram_block *ebb_declare(ebb_ram *ram, const void *storage, ebb_identity identity);

ebb_range ebb_ram_find(const ebb_sched *sched, ebb_range range);
ebb_status ebb_ram_check_saved(const ebb_sched *sched, ebb_span span);
void ebb_ram_count(ebb_sched *sched, ebb_block *block);
bool ebb_ram_retire(ebb_sched *sched, ebb_block *block);
bool ebb_ram_destroy_block(ebb_sched *sched, ebb_block *dying, bool wait);

/* report.c */

void ebb_ram_time_point(ebb_sched *sched, bool traced);
ebb_plan_options ebb_ram_describe(ebb_sched *sched);
void ebb_ram_report(ebb_sched *sched, ebb_report *report);

/* norm.c */

/* Sums a gradient chunk's squares on its way out, so that the norm need not read it back. */
void ebb_sum_before_writing(ebb_ram *ram, ebb_chunk *chunk);

#endif
