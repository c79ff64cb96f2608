/* The device runtime: it hears what a training step does on a device, records it, and follows one
 * plan over three tiers: device memory, pinned host memory and disk.
 *
 * Device memory belongs to the caller's allocator, which must order it by stream as PyTorch's does:
 * what is given back may still be in use by work on the stream that it was obtained on. No other
 * stream uses it by then. A block's address changes each time that it comes back.
 *
 * Any thread may call, one at a time: a lock is held throughout a call, callbacks included. So a
 * caller with a lock that its callbacks take, such as Python's, lets go of that first. The calls
 * under "Notices" never wait for the lock, and only they may come from inside a callback, or from a
 * finalizer. Callbacks run on the calling thread, and `stream` is always that thread's current one.
 *
 * After a failure of the allocator, a callback or the disk nothing is lost, and the call may be
 * made again. After a failure of the driver every call repeats it until ebb_tier_close(). */
#ifndef EBB_TIER_TIER_H
#define EBB_TIER_TIER_H

#include "driver/driver.h"
#include "memory/ram/runtime.h"

typedef struct ebb_tier_runtime ebb_tier_runtime;
typedef struct ebb_tier_block ebb_tier_block;
typedef struct ebb_tier_hold ebb_tier_hold;
typedef struct ebb_tier_saved ebb_tier_saved;
typedef struct ebb_tier_update ebb_tier_update;

/* ---- What the caller does for the runtime ---- */

/* One array of an update, where the device finds it: at `base + offset_bytes`. */
typedef struct ebb_tier_place {
    ebb_device_address base; /* as obtained or adopted; 0 for an array that the update lacks */
    size_t offset_bytes;
    void *owner; /* NULL for optimizer state */
    void *host;  /* not NULL: `base` is mapped host memory, which the host has at this address */
} ebb_tier_place;

/* `count` elements of one parameter's update. The cuts fall at multiples of 1024 elements. */
typedef struct ebb_tier_slice {
    uint64_t key;
    ebb_adamw_options options;
    ebb_dtype dtype;
    ebb_dtype gradient_dtype;
    size_t count;
    ebb_tier_place arrays[EBB_ARRAY_COUNT];
} ebb_tier_slice;

/* The peaks are since the last time that this was asked for. */
typedef struct ebb_tier_usage {
    size_t current_bytes; /* handed out, blocks included */
    size_t peak_bytes;
    size_t reserved_bytes; /* taken from the driver: that, and what the allocator has cached */
    size_t peak_reserved_bytes;
} ebb_tier_usage;

/* `owner` is what a block was adopted with, or NULL for a slice of optimizer state. A callback that
 * fails sets the message, with ebb_fail(), and leaves things as they were. */
typedef struct ebb_tier_callbacks {
    void *context;

    /* Memory on the current stream; EBB_NO_MEMORY if there is none. It is not usable yet. */
    ebb_status (*obtain)(void *context, void *owner, size_t size_bytes,
                         ebb_device_address *address);
    /* From now until give_back(), work on the current stream finds the block's bytes there. Not
     * called for optimizer state. May be NULL. */
    ebb_status (*arrive)(void *context, void *owner, ebb_device_address address);
    /* Frees adopted or obtained memory, whether or not arrive() came between. */
    ebb_status (*give_back)(void *context, void *owner, ebb_device_address address);
    /* The block is gone, and no stream of ours uses its memory. If that was usable it is left to
     * the owner; otherwise it has been given back. Not called for optimizer state. */
    void (*disown)(void *context, void *owner);

    ebb_status (*usage)(void *context, ebb_tier_usage *usage);
    /* Has a free range of `size_bytes` at hand for the current stream, with no more than
     * `limit_bytes` reserved. The cache goes back to the driver only if that takes it, and the
     * status is EBB_NO_MEMORY if even that is not enough. May be NULL: then there is no cache. */
    ebb_status (*reserve)(void *context, size_t size_bytes, size_t limit_bytes);

    /* Puts AdamW for a slice on `stream`. Master weights follow their parameter: see adamw.h. */
    ebb_status (*update)(void *context, const ebb_tier_slice *slice, ebb_device_stream stream);
    /* Puts the sum of squares of a whole, usable gradient on `stream`, and keeps the result, on the
     * device, in place of this owner's last. */
    ebb_status (*sum_squares)(void *context, void *owner, ebb_device_stream stream);
} ebb_tier_callbacks;

/* ---- Opening and closing ---- */

#define EBB_TIER_FEWEST_PAGES 8

typedef struct ebb_tier_options {
    ebb_driver *device; /* outlives the runtime */
    ebb_tier_callbacks callbacks;
    size_t device_bytes; /* the budget for what usage() reports */
    size_t
        margin_bytes; /* kept free where possible, up to half the budget; SIZE_MAX: the default */
    /* The most that the allocator reserves beyond a request. A budget of fewer than
     * EBB_TIER_FEWEST_PAGES such pages caps only what is handed out. */
    size_t page_bytes;
    /* Pinned memory takes what this runtime's budget has left, and shrinks when the rest of the
     * process grows. It stays open until ebb_tier_close(). May be NULL. */
    ebb_runtime *host;
    size_t pinned_bytes;  /* a further limit on pinned memory; 0 for none */
    size_t segment_bytes; /* the most that one transfer moves, a power of two; 0: by the budgets */
    ebb_queue_options disk;
} ebb_tier_options;

typedef enum ebb_state_mode {
    EBB_STATE_PLANNED, /* it moves like any other block, and the device updates it */
    EBB_STATE_VIRTUAL, /* the device updates the moments where they lie, in mapped host memory */
    EBB_STATE_HOST,    /* it stays in RAM or on disk, and the host updates it */
    EBB_STATE_MODE_COUNT
} ebb_state_mode;

#define EBB_TIER_SMALLEST_BYTES ((size_t)512 << 10)

/* The default is {EBB_STATE_PLANNED, EBB_PLANNED, EBB_PLANNED, EBB_TIER_SMALLEST_BYTES}. */
typedef struct ebb_tier_policy {
    ebb_state_mode state_mode;
    /* So much state leaves and the rest stays; when virtual, so much of the moments is mapped. */
    size_t optimizer_offload_bytes;
    size_t prefetch_layers;
    size_t smallest_bytes; /* smaller blocks that are adopted from now on never leave */
} ebb_tier_policy;

ebb_status ebb_tier_open(const ebb_tier_options *options, ebb_tier_runtime **runtime);

ebb_status ebb_tier_set_policy(ebb_tier_runtime *runtime, ebb_tier_policy policy);

/* Lifts the budgets and brings back the parameters and gradients, if obtain() grants them all with
 * room to compute in, and then what it can of the activations. Otherwise both budgets stay, and
 * blocks go on making way for each other. Every call goes on working. Closes even if it fails. */
ebb_status ebb_tier_close(ebb_tier_runtime *runtime, ebb_device_stream stream);

/* Whether blocks may still be sent away to make room. */
bool ebb_tier_is_paging(ebb_tier_runtime *runtime);

/* Waits for the transfers, and frees every block, hold, saved tensor and update. Takes NULL. Never
 * call it, or anything else here, in a forked child. */
void ebb_tier_destroy(ebb_tier_runtime *runtime);

/* ---- Blocks ---- */

typedef struct ebb_tier_storage {
    void *owner; /* not NULL; keeps the memory alive until disown() */
    /* 0: a block of zeros that has no memory yet. Fill it with ebb_tier_write(). */
    ebb_device_address address;
    size_t size_bytes;
    bool fixed; /* it never leaves: others use it unannounced, as DDP does its buckets */
} ebb_tier_storage;

/* Makes a block of one storage, which was allocated on `stream` and moves as a whole. Call it once
 * for a storage, however many views that has. An activation needs no key, and stays until
 * ebb_tier_let_go(); any other block may leave from the next call on. This one moves nothing. */
ebb_status ebb_tier_adopt(ebb_tier_runtime *runtime, ebb_device_stream stream,
                          ebb_tier_storage storage, ebb_identity identity, ebb_tier_block **block);

/* One fp32 array of optimizer state, all zeros. It lives in slices and has no one address: it is
 * reached by updates, ebb_tier_read() and ebb_tier_write(). */
ebb_status ebb_tier_make_state(ebb_tier_runtime *runtime, size_t count, ebb_update_array array,
                               ebb_tier_block **block);

/* Copy part of any block, wherever it is, to or from any host memory. They stay within the budgets,
 * bring nothing to the device, and are complete on return. */
ebb_status ebb_tier_read(ebb_tier_runtime *runtime, ebb_device_stream stream, ebb_tier_block *block,
                         size_t offset_bytes, size_t size_bytes, void *to);
ebb_status ebb_tier_write(ebb_tier_runtime *runtime, ebb_device_stream stream,
                          ebb_tier_block *block, size_t offset_bytes, size_t size_bytes,
                          const void *from);

/* The caller will overwrite this range, so its copies, which may be damaged, are never read again.
 * Until then its bytes are unspecified. A segment that it covers only in part is left as it is. */
ebb_status ebb_tier_discard(ebb_tier_runtime *runtime, ebb_tier_block *block, size_t offset_bytes,
                            size_t size_bytes);

/* Whether the latest read from disk of some part of it has failed. */
bool ebb_tier_is_damaged(ebb_tier_runtime *runtime, const ebb_tier_block *block);

/* Sends blocks away until the caller can allocate `size_bytes` within the budget, as far as they
 * can. For loading a model (0, after each adoption), for code that runs without hooks, and for any
 * large allocation that is known beforehand. */
ebb_status ebb_tier_make_room(ebb_tier_runtime *runtime, ebb_device_stream stream,
                              size_t size_bytes);

/* ---- The events of a step ---- */

/* Says what runs next. While that is the user's code, it may change any usable parameter or
 * gradient unannounced; inside the model, a change needs a hold with `write`, or
 * ebb_tier_changed(). The end of an evaluation fails with EBB_OVER_BUDGET if it could not fit. */
ebb_status ebb_tier_begin(ebb_tier_runtime *runtime, ebb_device_stream stream,
                          ebb_activity activity);

/* After the update. Plans the next step. If this one could not fit it fails with EBB_OVER_BUDGET,
 * and names a budget that works. */
ebb_status ebb_tier_end_step(ebb_tier_runtime *runtime, ebb_device_stream stream);

/* A point of the step, named by `key`. Makes adopted blocks usable on `stream` and keeps them so.
 * Between steps this is the explicit fetch. With no blocks it is only a point, and `*hold` is NULL:
 * so for a module without weights, and after a new gradient has been adopted. */
ebb_status ebb_tier_acquire(ebb_tier_runtime *runtime, ebb_device_stream stream, uint64_t key,
                            ebb_tier_block *const *blocks, size_t count, bool write,
                            ebb_tier_hold **hold);

/* A point. Keeps an adopted block for backward; for a weight it is also a use, until the next
 * point. With `offload` an activation leaves even where memory is ample. `layer` counts the layers
 * run so far. `block` is NULL for a tensor that stays with the caller, and then so is `*saved`. */
ebb_status ebb_tier_save(ebb_tier_runtime *runtime, ebb_device_stream stream, ebb_tier_block *block,
                         bool offload, size_t layer, ebb_tier_saved **saved);

/* A point. Holds the saved block, for reading. Any number of times. */
ebb_status ebb_tier_restore(ebb_tier_runtime *runtime, ebb_device_stream stream,
                            ebb_tier_saved *saved, ebb_tier_hold **hold);

/* ---- The optimizer ---- */

/* Sees to it that the latest sum_squares() for this gradient describes it as it is now. Gradients
 * are summed as they leave, so this seldom fetches one. */
ebb_status ebb_tier_sum_squares(ebb_tier_runtime *runtime, ebb_device_stream stream,
                                ebb_tier_block *gradient);

typedef struct ebb_tier_task {
    uint64_t key; /* the parameter's */
    ebb_adamw_options options;
    ebb_dtype dtype;
    ebb_dtype gradient_dtype;
    size_t count;
    /* An adopted parameter and gradient, then state made with this `count`. The last two may be
     * NULL. Small tensors are adopted too. */
    ebb_tier_block *arrays[EBB_ARRAY_COUNT];
    size_t parameter_offset_bytes;
    size_t gradient_offset_bytes;
} ebb_tier_task;

/* Announces one parameter's update, so that its arrays can move ahead of it. It keeps them alive.
 */
ebb_status ebb_tier_expect_update(ebb_tier_runtime *runtime, const ebb_tier_task *task,
                                  ebb_tier_update **update);

/* Later work on `stream` sees the new parameter. Each slice is a point. After a failure, another
 * call goes on where this one stopped. */
ebb_status ebb_tier_run_update(ebb_tier_runtime *runtime, ebb_device_stream stream,
                               ebb_tier_update *update);

/* ---- Notices ----
 * They cannot fail, wait for neither the lock nor the device, and call back only give_back() and
 * disown(). If another call is under way they take effect when it ends. Each takes NULL. */

/* Nobody but the runtime has this activation any more, so its bytes are final. Never sooner: some
 * operators fill a tensor after saving it. */
void ebb_tier_let_go(ebb_tier_runtime *runtime, ebb_tier_block *block);

/* Work that is already on the block's stream changes it. */
void ebb_tier_changed(ebb_tier_runtime *runtime, ebb_tier_block *block);

/* All work that uses the held blocks has been put on the stream. It need not have run. */
void ebb_tier_release(ebb_tier_runtime *runtime, ebb_tier_hold *hold);

void ebb_tier_forget(ebb_tier_runtime *runtime, ebb_tier_saved *saved);
void ebb_tier_drop_update(ebb_tier_runtime *runtime, ebb_tier_update *update);

/* Gives up the handle, and implies ebb_tier_let_go(). The block lives on for as long as a hold, a
 * saved tensor or an update has it. */
void ebb_tier_drop(ebb_tier_runtime *runtime, ebb_tier_block *block);

/* ---- The report ---- */

typedef enum ebb_level {
    EBB_ON_DEVICE,
    EBB_IN_RAM,
    EBB_ON_DISK,
    EBB_LEVEL_COUNT
} ebb_level;

typedef struct ebb_tier_role_report {
    size_t bytes[EBB_LEVEL_COUNT]; /* a copy counts in each tier that has it */
    size_t peak_bytes[EBB_LEVEL_COUNT];
    uint64_t to_host_bytes;
    uint64_t to_device_bytes;
    uint64_t mapped_bytes; /* updated in place by the device: they cross the link both ways */
    uint64_t written_bytes;
    uint64_t read_bytes;
} ebb_tier_role_report;

typedef struct ebb_tier_report {
    size_t budget_bytes;
    size_t peak_bytes;
    size_t peak_reserved_bytes;
    size_t margin_bytes; /* with the part of the allocator's pages that was found unusable */
    size_t needed_bytes; /* a device budget that works for what has run so far */
    size_t pinned_limit_bytes;
    size_t pinned_bytes; /* the whole pool, with any pageable part */
    size_t pinned_peak_bytes;
    size_t pageable_peak_bytes; /* not 0: pinning was refused, and copies may block the host */
    size_t swap_bytes;
    size_t segment_bytes;
    uint64_t steps;
    uint64_t stall_ns;     /* the device's time inside our calls, as far as it has got */
    uint64_t missed_bytes; /* fetched at their use, which nothing had foreseen */
    uint64_t overshoots;   /* stretches between two calls that went over the budget */
    /* Measured; 0 until there is enough to go by. */
    double to_host_bytes_per_s;
    double to_device_bytes_per_s;
    double disk_read_bytes_per_s;
    double disk_write_bytes_per_s;
    ebb_state_mode state_mode;
    ebb_state_mode favoured_mode; /* by the measured rates; only ever advice */
    bool swap_in_memory;
    bool planned; /* the last step gave a plan */
    ebb_tier_role_report roles[EBB_ROLE_COUNT];
} ebb_tier_report;

void ebb_tier_describe(ebb_tier_runtime *runtime, ebb_tier_report *report);

/* Calls `visit` with the last whole step, as a callback. Fails if there is none yet. */
ebb_status ebb_tier_last_step(ebb_tier_runtime *runtime,
                              void (*visit)(const ebb_step_trace *, void *), void *context);

#endif
