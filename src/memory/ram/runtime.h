/* The runtime: it hears what a training step does, records it, follows the plan made from the step
 * before, and keeps the budget.
 *
 * One lock guards it. Any thread may call, and may read or write a live tensor at any time. Only
 * the driver, the thread that runs the model, follows the plan; the others fetch on demand.
 *
 * Calls that may take long can be interrupted, and then repeated: see base/interrupt.h.
 *
 * A runtime outlives its sessions, as its memory does. While it is closed, nothing new is served
 * or moved, and whatever was handed out earlier keeps working. */
#ifndef EBB_RUNTIME_RUNTIME_H
#define EBB_RUNTIME_RUNTIME_H

#include "ebbtide/adamw.h"
#include "ebbtide/queue.h"
#include "memory/ram/store/counts.h"
#include "plan/step.h"

typedef struct ebb_runtime ebb_runtime;
typedef struct ebb_hold ebb_hold;
typedef struct ebb_saved ebb_saved;
typedef struct ebb_update ebb_update;

/* Smaller allocations are left to the C heap, and never move. */
#define EBB_SMALLEST_BLOCK_BYTES ((size_t)32 << 10)

/* A storage may start this far into its block, to keep the alignment that it had elsewhere. */
#define EBB_SKEW_BYTES 64

/* Until the disk has been seen to move this much, its rate is a guess. */
#define EBB_MEASURED_AFTER_BYTES ((size_t)8 << 20)

/* Part of a storage. One that is no block of ours is ignored wherever it is passed. */
typedef struct ebb_range {
    const void *storage;
    size_t offset_bytes;
    size_t size_bytes;
} ebb_range;

/* ---- Sessions ---- */

typedef struct ebb_session_options {
    size_t budget_bytes;
    size_t margin_bytes; /* kept free for what grows between two hooks; SIZE_MAX: the default */
    ebb_queue_options disk;
} ebb_session_options;

#define EBB_PLANNED SIZE_MAX

/* Placement by hand. EBB_PLANNED leaves a member to the plan. */
typedef struct ebb_policy {
    size_t optimizer_offload_bytes;
    size_t prefetch_layers;
} ebb_policy;

typedef struct ebb_report {
    size_t budget_bytes;
    size_t peak_bytes;
    size_t needed_bytes; /* the least budget for what has run so far */
    size_t swap_bytes;
    uint64_t steps;
    uint64_t stall_ns;
    uint64_t missed_bytes;     /* fetched at their use, which nothing had foreseen */
    uint64_t stray_overshoots; /* hooks that found the budget broken by stray access */
    bool planned;              /* the next step has a plan; else it pages on demand */
    bool swap_in_memory;
    ebb_role_counts roles[EBB_ROLE_COUNT];
} ebb_report;

ebb_status ebb_runtime_create(ebb_runtime **runtime);

/* It is closed, and all that it handed out has been given back. */
void ebb_runtime_destroy(ebb_runtime *runtime);

/* The calling thread becomes the driver. */
ebb_status ebb_runtime_open(ebb_runtime *runtime, const ebb_session_options *options);

/* Brings tensors back to memory. Closes even if that fails, is interrupted or runs out of memory:
 * the rest then stay mappings of the swap space. */
ebb_status ebb_runtime_close(ebb_runtime *runtime);

void ebb_runtime_set_policy(ebb_runtime *runtime, ebb_policy policy);

/* All zeros while closed. */
void ebb_runtime_report(ebb_runtime *runtime, ebb_report *report);

/* Calls `visit` with the last whole step, under the lock. Fails if there is none yet. */
ebb_status ebb_runtime_last_step(ebb_runtime *runtime,
                                 void (*visit)(const ebb_step_trace *, void *), void *context);

/* The three handlers of pthread_atfork(). The child finds the runtime closed. */
void ebb_runtime_before_fork(ebb_runtime *runtime);
void ebb_runtime_after_fork(ebb_runtime *runtime);
void ebb_runtime_in_forked_child(ebb_runtime *runtime);

/* ---- Memory ---- */

/* Page-aligned memory within the budget, or NULL if the caller should use the C heap. */
void *ebb_runtime_allocate(ebb_runtime *runtime, size_t size_bytes);

/* An operator is about to fill so much of the C heap. What is too large for the margin gets room
 * of its own: now as far as that is safe, and in full from the next hook on. */
void ebb_runtime_expect_scratch(ebb_runtime *runtime, size_t size_bytes);

/* False if the address is not ours. */
bool ebb_runtime_free(ebb_runtime *runtime, void *address);

/* What a storage is for. `key` names it within its role, and is the same in every step. */
typedef struct ebb_identity {
    ebb_role role;
    uint64_t key;
} ebb_identity;

/* Makes a storage a live block, which may be evicted in place. False if it is not one of ours. */
bool ebb_runtime_declare(ebb_runtime *runtime, const void *storage, ebb_identity identity);

/* A new block of zeros that takes no memory until it is held, or with `source` a copy of that,
 * made within the budget. Give it back with ebb_runtime_free(). `identity` may be NULL. */
ebb_status ebb_runtime_make(ebb_runtime *runtime, size_t size_bytes, const void *source,
                            const ebb_identity *identity, void **storage);

/* Frees part of the budget for code that will allocate and touch tensors without hooks. */
ebb_status ebb_runtime_vacate(ebb_runtime *runtime);

/* Gives this much of the budget back to the system, or all that can leave, for code that will grow
 * the C heap without hooks. Inside the model too. */
ebb_status ebb_runtime_vacate_bytes(ebb_runtime *runtime, size_t size_bytes);

/* The range is about to be overwritten, so what of it is on disk need not come back, and may be
 * damaged. Its contents are undefined. A size of SIZE_MAX reaches to the end of the storage. */
ebb_status ebb_runtime_discard(ebb_runtime *runtime, ebb_range range);

/* Whether part of a storage is known to be damaged. It stays so after the session. */
bool ebb_runtime_is_damaged(ebb_runtime *runtime, const void *storage);

/* ---- The events of a step ---- */

typedef enum ebb_activity {
    EBB_IDLE,              /* the user's code runs, between steps */
    EBB_AWAITING_BACKWARD, /* the user's code runs, and will go on to a backward pass */
    EBB_EVALUATING, /* work that is no part of the step, such as a forward pass without gradients */
    EBB_FORWARD,
    EBB_BACKWARD,
    EBB_UPDATING
} ebb_activity;

/* Says what the calling thread does next. With `claim` it becomes the driver, unless another
 * thread is inside the model. For any thread but the driver, nothing changes.
 * The end of an evaluation fails with EBB_OVER_BUDGET if it could not fit. */
ebb_status ebb_runtime_begin(ebb_runtime *runtime, ebb_activity activity, bool claim);

/* After the update. Plans the next step, and fails with EBB_OVER_BUDGET if this one could not fit.
 */
ebb_status ebb_runtime_end_step(ebb_runtime *runtime);

/* Brings ranges to memory and keeps them there, and alive. `key` names the occasion. `*hold` is
 * NULL on failure, and when none of the ranges is ours. */
ebb_status ebb_runtime_hold(ebb_runtime *runtime, uint64_t key, const ebb_range *ranges,
                            size_t count, bool write, ebb_hold **hold);

/* Takes NULL. */
void ebb_runtime_release(ebb_runtime *runtime, ebb_hold *hold);

/* Whether memory is short, and holds take so much of it that further ones should wait. */
bool ebb_runtime_is_crowded(ebb_runtime *runtime);

/* Keeps a range for backward. It starts to move once its owner frees it; with `offload`, even where
 * memory is ample. `layer` counts the layers run so far. `*saved` is NULL if it is not ours. */
ebb_status ebb_runtime_save(ebb_runtime *runtime, ebb_range range, bool offload, size_t layer,
                            ebb_saved **saved);

/* Holds a saved range, at the address that it always had. Any number of times. */
ebb_status ebb_runtime_restore(ebb_runtime *runtime, ebb_saved *saved, ebb_hold **hold);

void ebb_runtime_forget(ebb_runtime *runtime, ebb_saved *saved);

/* Backward has finished `count` elements at the start of `storage`, for the parameter `key`. */
ebb_status ebb_runtime_gradient_ready(ebb_runtime *runtime, const void *storage, uint64_t key,
                                      ebb_dtype dtype, size_t count);

/* ---- The optimizer ---- */

/* The sum of squares of a range, the same bits wherever it is. */
ebb_status ebb_runtime_sum_squares(ebb_runtime *runtime, ebb_range range, ebb_dtype dtype,
                                   double *sum);

typedef enum ebb_update_array {
    EBB_ARRAY_PARAMETER,
    EBB_ARRAY_GRADIENT,
    EBB_ARRAY_EXP_AVG,
    EBB_ARRAY_EXP_AVG_SQ,
    EBB_ARRAY_MAX_EXP_AVG_SQ, /* these two may have no storage */
    EBB_ARRAY_MASTER,
    EBB_ARRAY_COUNT
} ebb_update_array;

/* The kernel's arguments, from an address for each ebb_update_array. */
static inline ebb_adamw_arrays ebb_arrays_at(void *const *at, size_t count, ebb_dtype dtype,
                                             ebb_dtype gradient_dtype) {
    return (ebb_adamw_arrays){.struct_size = sizeof(ebb_adamw_arrays),
                              .count = count,
                              .dtype = dtype,
                              .gradient_dtype = gradient_dtype,
                              .parameter = at[EBB_ARRAY_PARAMETER],
                              .gradient = at[EBB_ARRAY_GRADIENT],
                              .exp_avg = at[EBB_ARRAY_EXP_AVG],
                              .exp_avg_sq = at[EBB_ARRAY_EXP_AVG_SQ],
                              .max_exp_avg_sq = at[EBB_ARRAY_MAX_EXP_AVG_SQ],
                              .master = at[EBB_ARRAY_MASTER]};
}

/* With no storage but the gradient's, it multiplies that by `options.gradient_scale`, in place. */
typedef struct ebb_update_task {
    uint64_t key; /* the parameter's */
    ebb_adamw_options options;
    ebb_dtype dtype;
    ebb_dtype gradient_dtype;
    size_t count;
    ebb_range arrays[EBB_ARRAY_COUNT]; /* their sizes follow from `count` */
} ebb_update_task;

/* Announces one parameter's AdamW update, so that its arrays can be fetched ahead. The caller keeps
 * them alive until it drops the update. */
ebb_status ebb_runtime_expect_update(ebb_runtime *runtime, const ebb_update_task *task,
                                     ebb_update **update);

/* Streams the update through memory. After a failure, another call goes on where this one stopped.
 */
ebb_status ebb_runtime_run_update(ebb_runtime *runtime, ebb_update *update);

void ebb_runtime_drop_update(ebb_runtime *runtime, ebb_update *update);

#endif
