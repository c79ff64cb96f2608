/* A device as a memory: it moves blocks between device memory, pinned host memory and disk.
 *
 * Device memory belongs to the caller's allocator, which must order it by stream as PyTorch's does:
 * what is given back may still be in use by work on the stream that it was obtained on. No other
 * stream uses it by then. A block's address changes each time that it comes back.
 *
 * The scheduler's lock is held throughout a call, callbacks included. So a caller with a lock that
 * its callbacks take, such as Python's, lets go of that first, and a callback may only give
 * notices. Callbacks run on the calling thread.
 *
 * While the user's code runs, it may change any usable parameter or gradient unannounced. Inside
 * the model, a change needs a hold for writing, or the notice EBB_CHANGED.
 *
 * After a failure of the driver every call repeats it until ebb_device_close(). */
#ifndef EBB_DEVICE_DEVICE_H
#define EBB_DEVICE_DEVICE_H

#include "driver/driver.h"
#include "memory/ram/sharing.h"
#include "sched/piece.h"

typedef struct ebb_device ebb_device;

/* ---- What the caller does for it ---- */

/* The peaks are since the last time that this was asked for. */
typedef struct ebb_device_usage {
    size_t current_bytes; /* handed out, blocks included */
    size_t peak_bytes;
    size_t reserved_bytes; /* taken from the driver: that, and what the allocator has cached */
    size_t peak_reserved_bytes;
    uint64_t returned_bytes; /* to the driver, ever */
} ebb_device_usage;

/* `owner` is what a block was adopted with, or NULL for a slice of optimizer state. A callback that
 * fails sets the message, with ebb_fail(), and leaves things as they were. */
typedef struct ebb_device_callbacks {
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

    ebb_status (*usage)(void *context, ebb_device_usage *usage);
    /* Has a free range of `size_bytes` at hand for the current stream, with no more than
     * `limit_bytes` reserved. The cache goes back to the driver only if that takes it, and the
     * status is EBB_NO_MEMORY if even that is not enough. May be NULL: then there is no cache. */
    ebb_status (*reserve)(void *context, size_t size_bytes, size_t limit_bytes);

    /* Puts the sum of squares of a whole, usable gradient on `stream`, and keeps the result, on the
     * device, in place of this owner's last. */
    ebb_status (*sum_squares)(void *context, void *owner, ebb_device_stream stream);

    /* For a caller that queues its work on the host: hands all of it to the driver, so that what
     * we put on its streams next comes after it. A failure counts as the driver's. May be NULL. */
    ebb_status (*submit)(void *context);
} ebb_device_callbacks;

/* ---- Opening and closing ---- */

#define EBB_DEVICE_FEWEST_PAGES 8

typedef struct ebb_device_options {
    ebb_driver *driver; /* outlives it */
    ebb_device_callbacks callbacks;
    size_t device_bytes; /* the budget for what usage() reports */
    size_t
        margin_bytes; /* kept free where possible, up to half the budget; SIZE_MAX: the default */
    /* The most that the allocator reserves beyond a request. A budget of fewer than
     * EBB_DEVICE_FEWEST_PAGES such pages caps only what is handed out. */
    size_t page_bytes;
    /* Pinned memory takes what RAM's budget has left, and shrinks when the rest of the
     * process grows. It stays open until ebb_device_close(). May be NULL. */
    ebb_ram *host;
    size_t pinned_bytes;  /* a further limit on pinned memory; 0 for none */
    size_t segment_bytes; /* the most that one transfer moves, a power of two; 0: by the budgets */
    ebb_queue_options disk;
} ebb_device_options;

/* The default for the policy's `smallest_bytes`: a smaller transfer is mostly latency. */
#define EBB_DEVICE_SMALLEST_BYTES ((size_t)512 << 10)

ebb_status ebb_device_open(const ebb_device_options *options, ebb_device **device);

static inline ebb_sched *ebb_device_sched(ebb_device *device) {
    return (ebb_sched *)device;
}

/* Lifts the budgets and brings back the parameters and gradients, if obtain() grants them all with
 * room to compute in, and then what it can of the activations. Otherwise both budgets stay, and
 * blocks go on making way for each other. Every call goes on working. Closes even if it fails. */
ebb_status ebb_device_close(ebb_device *device, ebb_device_stream stream);

/* Whether blocks may still be sent away to make room. */
bool ebb_device_is_paging(ebb_device *device);

/* Waits for the transfers, and frees every block, hold, saved range and job. Takes NULL. Never
 * call it, or anything else here, in a forked child. */
void ebb_device_destroy(ebb_device *device);

/* ---- Blocks ---- */

typedef struct ebb_device_storage {
    void *owner; /* not NULL; keeps the memory alive until disown() */
    /* 0: a block of zeros that has no memory yet. Fill it with ebb_device_transfer(). */
    ebb_device_address address;
    size_t size_bytes;
    bool fixed; /* it never leaves: others use it unannounced, as DDP does its buckets */
} ebb_device_storage;

/* Makes a block of one storage, which was allocated on `stream` and moves as a whole. Call it once
 * for a storage, however many views that has. An activation needs no key, and stays until
 * EBB_LET_GO; any other block may leave from the next call on. This one moves nothing. */
ebb_status ebb_device_adopt(ebb_device *device, ebb_device_stream stream,
                            ebb_device_storage storage, ebb_identity identity, ebb_block **block);

/* One array of optimizer state, all zeros. It has a piece for each segment, and so no one address:
 * it is reached by tasks and by ebb_device_transfer(). */
ebb_status ebb_device_make_state(ebb_device *device, size_t size_bytes, bool is_mappable,
                                 ebb_block **block);

/* Copies part of any block, wherever it is, to any host memory, or with `write` from there. It
 * stays within the budgets, brings nothing to the device, and is complete on return. */
ebb_status ebb_device_transfer(ebb_device *device, ebb_device_stream stream, ebb_block *block,
                               size_t offset_bytes, size_t size_bytes, void *host, bool write);

/* The caller will overwrite this range, so its copies, which may be damaged, are never read again.
 * Until then its bytes are unspecified. A segment that it covers only in part is left as it is. */
ebb_status ebb_device_discard(ebb_device *device, ebb_block *block, size_t offset_bytes,
                              size_t size_bytes);

/* Whether the latest read from disk of some part of it has failed. */
bool ebb_device_is_damaged(ebb_device *device, const ebb_block *block);

/* Sends blocks away until the caller can allocate `size_bytes` within the budget, as far as they
 * can. For loading a model (0, after each adoption), for code that runs without hooks, and for any
 * large allocation that is known beforehand. */
ebb_status ebb_device_make_room(ebb_device *device, ebb_device_stream stream, size_t size_bytes);

/* Whether tasks are to run on the host. One with an operand that is no block cannot. */
bool ebb_device_runs_tasks_on_host(ebb_device *device);

/* Sees to it that the latest sum_squares() for this gradient describes it as it is now. Gradients
 * are summed as they leave, so this seldom fetches one. */
ebb_status ebb_device_sum_squares(ebb_device *device, ebb_device_stream stream,
                                  ebb_block *gradient);

#endif
