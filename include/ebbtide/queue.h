/* The disk queue: asynchronous reads and writes on private swap space.
 *
 * A queue owns one swap file in each of its folders. The files have no name, so a crash leaves
 * nothing behind. Together they form one range of byte offsets, striped over the folders.
 * Transfers go on in the background, with no further call. Reads and writes wait in separate
 * lines, each first in, first out, which share the depth evenly, so neither starves the other.
 * Requests that overlap are not ordered against each other.
 * Every function but ebb_queue_close() may be called from any thread. */
#ifndef EBBTIDE_QUEUE_H
#define EBBTIDE_QUEUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ebbtide/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ebb_queue ebb_queue;

/* Names one request until it has been waited for. Never 0. */
typedef uint64_t ebb_ticket;

typedef enum ebb_engine {
    EBB_ENGINE_AUTO = 0, /* io_uring where it and O_DIRECT are available, else threads */
    EBB_ENGINE_URING = 1,
    EBB_ENGINE_THREADS = 2
} ebb_engine;

/* Zero selects the default for every member but the first three. */
typedef struct ebb_queue_options {
    size_t struct_size; /* sizeof(ebb_queue_options) */
    const char *const *folders;
    size_t folder_count;
    size_t block_bytes;  /* requests are cut into transfers of at most this size */
    size_t stripe_bytes; /* this many consecutive bytes lie in one folder */
    ebb_engine engine;
    uint32_t depth;    /* this many transfers for each folder are in flight, over all folders */
    uint32_t threads;  /* workers of the thread engine */
    uint32_t buffered; /* nonzero: do not try O_DIRECT */
} ebb_queue_options;

typedef enum ebb_direction {
    EBB_READ = 0,
    EBB_WRITE = 1
} ebb_direction;

/* `buffer`, `size_bytes` and `offset` are multiples of ebb_queue_info.alignment_bytes. */
typedef struct ebb_request {
    ebb_direction direction;
    void *buffer;
    size_t size_bytes;
    uint64_t offset;
} ebb_request;

typedef struct ebb_queue_info {
    size_t struct_size; /* sizeof(ebb_queue_info), set by the caller */
    size_t alignment_bytes;
    size_t block_bytes;
    size_t stripe_bytes;
    ebb_engine engine; /* never EBB_ENGINE_AUTO */
    uint32_t depth;
    uint32_t threads;
    bool direct;    /* every folder takes O_DIRECT */
    bool in_memory; /* a folder is on tmpfs or ramfs, where swapping saves nothing */
    /* Completed transfers, and the time during which any was in flight. Time shared by both
     * directions is split between them, so bytes over time is the rate of that direction alone. */
    uint64_t read_bytes;
    uint64_t written_bytes;
    uint64_t read_ns;
    uint64_t write_ns;
} ebb_queue_info;

/* Opens a queue on folders that exist. On failure `*queue` is NULL. */
EBB_API ebb_status ebb_queue_open(const ebb_queue_options *options, ebb_queue **queue);

/* Waits for every transfer, then frees the queue and its swap space. Takes NULL. */
EBB_API void ebb_queue_close(ebb_queue *queue);

/* Sets disk space aside for a range, so that writing there cannot find the disk full; what the
 * range holds is kept, and the rest of it reads as zeros. A filesystem without fallocate is only
 * checked for room, and one that copies on write may still run out. This may wait for the transfers
 * in flight, so reserve in large steps. */
EBB_API ebb_status ebb_queue_reserve(ebb_queue *queue, uint64_t offset, uint64_t size_bytes);

/* Starts `count` requests and returns at once, with a ticket for each. On failure none has
 * started. A buffer stays the caller's, who leaves it alone until its ticket has been waited for.
 */
EBB_API ebb_status ebb_queue_submit(ebb_queue *queue, const ebb_request *requests, size_t count,
                                    ebb_ticket *tickets);

/* Whether ebb_queue_wait() would return at once. Takes no lock and makes no system call. */
EBB_API bool ebb_queue_done(ebb_queue *queue, ebb_ticket ticket);

/* Waits for a request, returns its outcome and retires the ticket. Even after a failure nothing
 * touches the buffer any more. */
EBB_API ebb_status ebb_queue_wait(ebb_queue *queue, ebb_ticket ticket);

EBB_API ebb_status ebb_queue_describe(ebb_queue *queue, ebb_queue_info *info);

#ifdef __cplusplus
}
#endif

#endif
