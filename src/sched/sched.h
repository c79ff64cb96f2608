/* The scheduler hears what a training step does, traces it, and follows the plan made from the
 * step before. It decides what moves and when. A memory, RAM or a device, does the moving, and has
 * one scheduler.
 *
 * One lock guards both. Any thread may call. In RAM only the model thread follows the plan, and
 * the others fetch on demand. `stream` is the calling thread's current one on a device, else NULL.
 *
 * After a failure nothing is lost, and the call may be made again. That includes a long call that
 * was interrupted: see base/interrupt.h. */
#ifndef EBB_SCHED_SCHED_H
#define EBB_SCHED_SCHED_H

#include "plan/regions.h"
#include "plan/step.h"
#include "sched/report.h"

typedef struct ebb_sched ebb_sched;
typedef struct ebb_hold ebb_hold;
typedef struct ebb_saved ebb_saved;
typedef struct ebb_job ebb_job;

/* Part of a storage. In RAM a storage is known by its address, and one that is no block is ignored
 * wherever it is passed. On a device it is known by its block. */
typedef struct ebb_range {
    const void *storage;
    size_t offset_bytes;
    size_t size_bytes; /* SIZE_MAX reaches to the end */
} ebb_range;

/* What a storage is for. `key` names it within its role, and is the same in every step. */
typedef struct ebb_identity {
    ebb_role role;
    uint64_t key;
} ebb_identity;

#define EBB_PLANNED SIZE_MAX

/* Placement by hand. EBB_PLANNED leaves a member to the plan. */
typedef struct ebb_policy {
    ebb_state_mode state_mode;
    /* So much state leaves and the rest stays; when virtual, so much of it is mapped. */
    size_t optimizer_offload_bytes;
    size_t prefetch_layers;
    size_t smallest_bytes; /* smaller blocks that are made from now on never leave */
} ebb_policy;

ebb_status ebb_sched_set_policy(ebb_sched *sched, ebb_policy policy);

void ebb_sched_report(ebb_sched *sched, ebb_report *report);

/* The most that could be held now, if all else that can leave did. */
size_t ebb_sched_room_bytes(ebb_sched *sched);

/* Shows the last whole step to `read`, under the lock. Fails if there is none yet. */
typedef void ebb_step_reader(const ebb_step_trace *step, void *context);
ebb_status ebb_sched_last_step(ebb_sched *sched, ebb_step_reader *read, void *context);

/* ---- The events of a step ---- */

typedef enum ebb_activity {
    EBB_IDLE,              /* the user's code runs, between steps */
    EBB_AWAITING_BACKWARD, /* the user's code runs, and will go on to a backward pass */
    EBB_EVALUATING, /* work that is no part of the step, such as a forward pass without gradients */
    EBB_FORWARD,
    EBB_BACKWARD,
    EBB_UPDATING
} ebb_activity;

/* Says what the calling thread does next. With `claim` it becomes the model thread, unless another
 * is inside the model. The end of an evaluation fails with EBB_OVER_BUDGET if it could not fit. */
ebb_status ebb_sched_begin(ebb_sched *sched, void *stream, ebb_activity activity, bool claim);

/* After the update. Plans the next step. If this one could not fit it fails with EBB_OVER_BUDGET,
 * and names a budget that works. */
ebb_status ebb_sched_end_step(ebb_sched *sched, void *stream);

/* A point, named by `key`; between steps, the explicit fetch. Makes ranges usable, and keeps them
 * so and alive. `*hold` is NULL on failure, and if none of the ranges is in a block. */
ebb_status ebb_sched_hold(ebb_sched *sched, void *stream, uint64_t key, const ebb_range *ranges,
                          size_t count, bool write, ebb_hold **hold);

/* A point. Keeps a range for backward; for a weight it is also a use, until the next point. An
 * activation starts to move once its owner lets go of it; with `offload`, even where memory is
 * ample. `layer` counts the layers run so far. `*saved` is NULL if the range is in no block. */
ebb_status ebb_sched_save(ebb_sched *sched, void *stream, ebb_range range, bool offload,
                          size_t layer, ebb_saved **saved);

/* A point, except in forward. Holds a saved range for reading, any number of times. */
ebb_status ebb_sched_restore(ebb_sched *sched, void *stream, ebb_saved *saved, ebb_hold **hold);

/* ---- Recomputation ----
 * The caller does it. In forward it offers what it could drop, and from the next step on it drops
 * what has been chosen. */

typedef struct ebb_offer {
    uint64_t key; /* not 0, and the same in every step */
    /* An operator that makes what has just been saved. Any of its sources may be NULL. */
    const ebb_saved *made;
    const ebb_saved *sources[EBB_MOST_SOURCES];
    uint64_t cost_ns;
    size_t scratch_bytes;
    size_t first_point; /* without `made`: a rerun of all since this point */
    size_t kept_bytes;  /* the inputs that are saved only for this */
} ebb_offer;

size_t ebb_sched_next_point(ebb_sched *sched);
void ebb_sched_offer(ebb_sched *sched, const ebb_offer *offer);

/* Before a forward pass. Returns how many keys are chosen, and whether it should make offers. */
size_t ebb_sched_choices(ebb_sched *sched, uint64_t *keys, size_t capacity, bool *offers);

/* In place of ebb_sched_save(), for what is dropped: later points then keep their names. */
ebb_status ebb_sched_skip_save(ebb_sched *sched, void *stream);

void ebb_sched_note_recomputed(ebb_sched *sched, size_t size_bytes);

/* ---- Rest ---- */

typedef enum ebb_vigil {
    EBB_AWAKE,     /* no more check-ins are wanted in this pass */
    EBB_RECORDING, /* awake too, but they are */
    /* Until the step ends or a check-in says otherwise, the caller need not announce what it uses
     * and saves. It holds all weights instead, and wakes the scheduler before an evaluation. */
    EBB_RESTING
} ebb_vigil;

/* On a device: at the start of each forward pass of a step, and at the same few places within
 * that and within backward. */
ebb_status ebb_sched_check_in(ebb_sched *sched, void *stream, uint64_t key, bool begins_pass,
                              ebb_vigil *vigil);

/* Ends the rest, if there is one. */
void ebb_sched_wake(ebb_sched *sched);

/* ---- Tasks ---- */

enum {
    EBB_MOST_OPERANDS = 8,
    EBB_MOST_SLICES = 128 /* in a batch */
};

/* One array of a task. Its groups lie in a row, from `offset_bytes` on. All zeros is none. */
typedef struct ebb_operand {
    /* As in ebb_range. On a device it may be NULL for memory that is no block, and that stays in
     * place while the job lives: `offset_bytes` is then the address. */
    const void *storage;
    size_t offset_bytes;
    size_t group_bytes;
    bool write;
    /* If not 0, so many groups have one `group_bytes` between them, as values do a scale, and no
     * slice parts them. A power of two up to 64. */
    size_t sharers;
} ebb_operand;

/* `count` groups of a task, from `first` on, and where each operand has them. A batch is a list of
 * slices, of tasks with the same kernels, that are held together and go to a kernel in one call. */
typedef struct ebb_slice {
    ebb_job *job;
    const void *context; /* its task's */
    size_t first;
    size_t count;
    void *at[EBB_MOST_OPERANDS];
    bool in_host_memory[EBB_MOST_OPERANDS]; /* though the task belongs to a device */
    struct ebb_slice *next;
} ebb_slice;

/* A kernel that fails sets the message, and leaves the operands of all slices as they were. */
typedef ebb_status ebb_kernel(const ebb_slice *batch);

/* Work on arrays that need not all be in memory at once, such as one parameter's update. It is cut
 * into slices between groups, so a task of one group is never cut. */
typedef struct ebb_task {
    uint64_t key; /* the same in every step */
    size_t group_count;
    ebb_operand operands[EBB_MOST_OPERANDS];
    ebb_kernel *apply;    /* on the host */
    ebb_kernel *launch;   /* on a device's current stream, with the device's addresses */
    size_t scratch_bytes; /* what `launch` allocates for each group: 0 or a power of two */
    const void *context;
    size_t context_bytes;
} ebb_task;

/* A job is an announced task: its operands move ahead of it, and their blocks stay alive. It has
 * its own copy of the context. */
ebb_status ebb_sched_announce(ebb_sched *sched, const ebb_task *task, ebb_job **job);

/* Runs jobs of which none writes what another uses. Each batch is a point. After a failure, another
 * call goes on where this one stopped. */
ebb_status ebb_sched_run_all(ebb_sched *sched, void *stream, ebb_job *const *jobs, size_t count);

static inline ebb_status ebb_sched_run(ebb_sched *sched, void *stream, ebb_job *job) {
    return ebb_sched_run_all(sched, stream, &job, 1);
}

/* ---- Notices ----
 * They cannot fail and never wait, so a finalizer may give one on any thread, even inside a
 * callback. If another call is under way they take effect when it ends. */

typedef enum ebb_notice_kind {
    /* About a block of a device. */
    EBB_CHANGED = 1, /* work that is already on its stream changes it */
    /* Its owner has no more use for this activation, so its bytes are final. Never sooner: some
     * operators fill a tensor after saving it. */
    EBB_LET_GO = 2,
    /* Gives up the handle, and implies EBB_LET_GO. Holds, saved ranges and jobs keep it alive. */
    EBB_DROP_BLOCK = 4,

    EBB_END_HOLD = 8, /* on a device, work that uses it is on the stream, and need not have run */
    EBB_DROP_SAVED = 16,
    EBB_DROP_JOB = 32
} ebb_notice_kind;

/* `subject` may be NULL. */
void ebb_sched_notify(ebb_sched *sched, ebb_notice_kind kind, void *subject);

#endif
