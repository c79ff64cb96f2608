/* The disk queue's interface: checks arguments, and ties files, backlog and engine together. */
#include "ebbtide/queue.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/options.h"
#include "io/engine.h"
#include "io/queue_files.h"
#include "os/file.h"

#define DEFAULT_BLOCK_BYTES (2 * EBB_MIB)
#define DEFAULT_DEPTH 8
#define DEFAULT_MOST_THREADS 32

#define MOST_FOLDERS 256
#define MOST_IN_FLIGHT 16384
#define MOST_THREADS 1024
#define LARGEST_BLOCK_BYTES EBB_GIB /* Linux moves less than 2 GiB in one call */
#define LARGEST_STRIPE_BYTES ((size_t)1 << 48)

struct ebb_queue {
    ebb_stripes stripes;
    ebb_queue_info info; /* the members that never change */
    ebb_backlog backlog;
    ebb_crew *crew;
    uint32_t gathered_count; /* requests that the engine may be sleeping through */
};

static ebb_status check_at_most(const char *name, size_t value, size_t limit) {
    if (value > limit) {
        return ebb_fail(EBB_INVALID, "%s is %zu, but can be at most %zu", name, value, limit);
    }
    return EBB_OK;
}

static ebb_status check_aligned(const ebb_queue *queue, const char *name, uint64_t value) {
    if (value % queue->info.alignment_bytes != 0) {
        return ebb_fail(EBB_INVALID, "%s is %" PRIu64 ", which is not a multiple of %zu", name,
                        value, queue->info.alignment_bytes);
    }
    return EBB_OK;
}

static ebb_status check_options(const ebb_queue_options *options) {
    if (!options->folders || options->folder_count == 0) {
        return ebb_fail(EBB_INVALID, "a disk queue needs at least one folder");
    }
    EBB_TRY(check_at_most("folder_count", options->folder_count, MOST_FOLDERS));
    for (size_t i = 0; i < options->folder_count; i++) {
        if (!options->folders[i] || options->folders[i][0] == '\0') {
            return ebb_fail(EBB_INVALID, "the name of swap folder %zu is empty", i);
        }
    }
    EBB_TRY(check_at_most("engine", options->engine, EBB_ENGINE_THREADS));
    EBB_TRY(check_at_most("block_bytes", options->block_bytes, LARGEST_BLOCK_BYTES));
    EBB_TRY(check_at_most("stripe_bytes", options->stripe_bytes, LARGEST_STRIPE_BYTES));
    EBB_TRY(check_at_most("depth", options->depth, MOST_IN_FLIGHT / options->folder_count));
    return check_at_most("threads", options->threads, MOST_THREADS);
}

static ebb_status open_files(ebb_queue *queue, const ebb_queue_options *options) {
    ebb_stripes *stripes = &queue->stripes;
    stripes->files = calloc(options->folder_count, sizeof *stripes->files);
    if (!stripes->files) {
        return ebb_out_of_memory("swap files");
    }
    queue->info.direct = true;
    for (size_t i = 0; i < options->folder_count; i++) {
        ebb_swap_file *file = &stripes->files[i];
        EBB_TRY(ebb_swap_file_open(file, options->folders[i], !options->buffered));
        stripes->file_count++;
        queue->info.alignment_bytes = ebb_max(queue->info.alignment_bytes, file->alignment_bytes);
        queue->info.direct &= file->direct;
        queue->info.in_memory |= file->in_memory;
    }
    return EBB_OK;
}

static size_t or_default(size_t value, size_t default_value) {
    return value != 0 ? value : default_value;
}

static ebb_status choose_sizes(ebb_queue *queue, const ebb_queue_options *options) {
    ebb_queue_info *info = &queue->info;
    info->block_bytes = or_default(options->block_bytes, DEFAULT_BLOCK_BYTES);
    info->stripe_bytes = or_default(options->stripe_bytes, info->block_bytes);
    info->depth = (uint32_t)or_default(options->depth, DEFAULT_DEPTH);
    info->threads = (uint32_t)or_default(
        options->threads, ebb_min(info->depth * options->folder_count, DEFAULT_MOST_THREADS));
    queue->stripes.stripe_bytes = info->stripe_bytes;
    EBB_TRY(check_aligned(queue, "block_bytes", info->block_bytes));
    return check_aligned(queue, "stripe_bytes", info->stripe_bytes);
}

static ebb_status try_engine(ebb_queue *queue, ebb_engine engine) {
    queue->info.engine = engine;
    return ebb_crew_start(&queue->backlog, engine, queue->info.threads, &queue->crew);
}

static ebb_status start_engine(ebb_queue *queue, ebb_engine wanted) {
    if (wanted != EBB_ENGINE_AUTO) {
        return try_engine(queue, wanted);
    }
    /* A buffered write ends with a wait for the disk, which would hold up the ring's one thread. */
    bool has_ring = queue->info.direct && try_engine(queue, EBB_ENGINE_URING) == EBB_OK;
    return has_ring ? EBB_OK : try_engine(queue, EBB_ENGINE_THREADS);
}

static ebb_status set_up(ebb_queue *queue, const ebb_queue_options *options) {
    EBB_TRY(open_files(queue, options));
    EBB_TRY(choose_sizes(queue, options));
    ebb_backlog_init(&queue->backlog, &queue->stripes, queue->info.block_bytes,
                     queue->info.depth * (uint32_t)options->folder_count);
    ebb_status status = start_engine(queue, options->engine);
    if (status != EBB_OK) {
        ebb_backlog_destroy(&queue->backlog);
    }
    return status;
}

ebb_status ebb_queue_open(const ebb_queue_options *options, ebb_queue **queue) {
    EBB_TRY(ebb_check_given(queue, "the place for the queue"));
    *queue = NULL;
    ebb_queue_options ours;
    EBB_TRY(ebb_options_copy(&ours, sizeof ours, options, "ebb_queue_options"));
    EBB_TRY(check_options(&ours));
    ebb_queue *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return ebb_out_of_memory("a disk queue");
    }
    ebb_status status = set_up(opened, &ours);
    if (status != EBB_OK) {
        ebb_queue_close(opened);
        return status;
    }
    *queue = opened;
    return EBB_OK;
}

void ebb_queue_close(ebb_queue *queue) {
    if (!queue) {
        return;
    }
    if (queue->crew) {
        ebb_queue_start_gathered(queue);
        ebb_crew_stop(queue->crew);
        ebb_backlog_destroy(&queue->backlog);
    }
    for (size_t i = 0; i < queue->stripes.file_count; i++) {
        ebb_swap_file_close(&queue->stripes.files[i]);
    }
    free(queue->stripes.files);
    free(queue);
}

static ebb_status check_range(uint64_t offset, uint64_t size_bytes) {
    EBB_TRY(check_at_most("offset", offset, INT64_MAX));
    return check_at_most("size_bytes", size_bytes, INT64_MAX - offset);
}

ebb_status ebb_queue_reserve(ebb_queue *queue, uint64_t offset, uint64_t size_bytes) {
    EBB_TRY(ebb_check_given(queue, "the queue"));
    EBB_TRY(check_range(offset, size_bytes));
    for (size_t i = 0; i < queue->stripes.file_count; i++) {
        ebb_file_range part = ebb_stripes_part(&queue->stripes, i, offset, size_bytes);
        if (part.size_bytes > 0) {
            EBB_TRY(ebb_swap_file_reserve(part.file, part.offset, part.size_bytes));
        }
    }
    return EBB_OK;
}

static ebb_status check_request(const ebb_queue *queue, const ebb_request *request) {
    EBB_TRY(check_at_most("direction", request->direction, EBB_WRITE));
    if (!request->buffer && request->size_bytes > 0) {
        return ebb_fail(EBB_INVALID, "the buffer is NULL");
    }
    EBB_TRY(check_aligned(queue, "the buffer's address", (uintptr_t)request->buffer));
    EBB_TRY(check_aligned(queue, "size_bytes", request->size_bytes));
    EBB_TRY(check_aligned(queue, "offset", request->offset));
    return check_range(request->offset, request->size_bytes);
}

static void expect_write(ebb_queue *queue, const ebb_request *request) {
    for (size_t i = 0; i < queue->stripes.file_count; i++) {
        ebb_file_range part =
            ebb_stripes_part(&queue->stripes, i, request->offset, request->size_bytes);
        if (part.size_bytes > 0) {
            ebb_swap_file_expect_write(part.file, part.offset + part.size_bytes);
        }
    }
}

static ebb_status enqueue(ebb_queue *queue, const ebb_request *requests, size_t count,
                          ebb_ticket *tickets, bool *room) {
    EBB_TRY(ebb_check_given(queue, "the queue"));
    if (count > 0 && (!requests || !tickets)) {
        return ebb_fail(EBB_INVALID, "the requests or the place for their tickets is NULL");
    }
    for (size_t i = 0; i < count; i++) {
        if (check_request(queue, &requests[i]) != EBB_OK) {
            return ebb_fail(EBB_INVALID, "request %zu: %s", i, ebb_last_error());
        }
        if (requests[i].direction == EBB_WRITE) {
            expect_write(queue, &requests[i]);
        }
    }
    return ebb_backlog_add(&queue->backlog, requests, count, tickets, room);
}

ebb_status ebb_queue_submit(ebb_queue *queue, const ebb_request *requests, size_t count,
                            ebb_ticket *tickets) {
    bool room = false;
    EBB_TRY(enqueue(queue, requests, count, tickets, &room));
    if (room) {
        ebb_crew_wake(queue->crew);
    }
    return EBB_OK;
}

ebb_status ebb_queue_gather(ebb_queue *queue, const ebb_request *request, ebb_ticket *ticket) {
    bool room = false;
    EBB_TRY(enqueue(queue, request, 1, ticket, &room));
    queue->gathered_count += room;
    if (queue->gathered_count >= queue->info.depth) {
        ebb_queue_start_gathered(queue);
    }
    return EBB_OK;
}

void ebb_queue_start_gathered(ebb_queue *queue) {
    if (queue->gathered_count > 0) {
        queue->gathered_count = 0;
        ebb_crew_wake(queue->crew);
    }
}

bool ebb_queue_done(ebb_queue *queue, ebb_ticket ticket) {
    return !queue || !ebb_backlog_is_running(&queue->backlog, ticket);
}

ebb_status ebb_queue_wait(ebb_queue *queue, ebb_ticket ticket) {
    EBB_TRY(ebb_check_given(queue, "the queue"));
    return ebb_backlog_wait(&queue->backlog, ticket);
}

ebb_status ebb_queue_describe(ebb_queue *queue, ebb_queue_info *info) {
    EBB_TRY(ebb_check_given(queue, "the queue"));
    ebb_queue_info ours = queue->info;
    ebb_backlog_count(&queue->backlog, &ours);
    return ebb_options_fill(info, &ours, sizeof ours, "ebb_queue_info");
}

ebb_file_place ebb_queue_locate(const ebb_queue *queue, uint64_t offset) {
    ebb_file_range range = ebb_stripes_locate(&queue->stripes, offset);
    return (ebb_file_place){.descriptor = range.file->descriptor, .offset = range.offset};
}

void ebb_queue_discard(ebb_queue *queue, uint64_t offset, uint64_t size_bytes) {
    for (size_t i = 0; i < queue->stripes.file_count; i++) {
        ebb_file_range part = ebb_stripes_part(&queue->stripes, i, offset, size_bytes);
        if (part.size_bytes > 0) {
            (void)ebb_os_file_punch(part.file->descriptor, part.offset, part.size_bytes);
        }
    }
}

ebb_status ebb_queue_drop_cache(ebb_queue *queue) {
    for (size_t i = 0; i < queue->stripes.file_count; i++) {
        EBB_TRY(ebb_swap_file_drop_cache(&queue->stripes.files[i]));
    }
    return EBB_OK;
}

/* How many of the files are on the same filesystem as this one. */
static size_t sharer_count(const ebb_stripes *stripes, const ebb_swap_file *file) {
    size_t count = 1;
    for (size_t i = 0; i < stripes->file_count; i++) {
        count += &stripes->files[i] != file && stripes->files[i].device == file->device;
    }
    return count;
}

/* The files fill evenly, so the one with the least room decides. */
uint64_t ebb_queue_free_bytes(const ebb_queue *queue) {
    const ebb_stripes *stripes = &queue->stripes;
    uint64_t least_bytes = INT64_MAX / stripes->file_count;
    for (size_t i = 0; i < stripes->file_count; i++) {
        const ebb_swap_file *file = &stripes->files[i];
        least_bytes =
            ebb_min(least_bytes, ebb_swap_file_free_bytes(file, sharer_count(stripes, file)));
    }
    return least_bytes * stripes->file_count;
}

ebb_status ebb_queue_check_room(const ebb_queue *queue, uint64_t size_bytes) {
    const ebb_stripes *stripes = &queue->stripes;
    for (size_t i = 0; i < stripes->file_count; i++) {
        const ebb_swap_file *file = &stripes->files[i];
        uint64_t part_bytes = size_bytes / stripes->file_count * sharer_count(stripes, file);
        EBB_TRY(ebb_swap_file_check_room(file, part_bytes));
    }
    return EBB_OK;
}

void ebb_queue_abandon(ebb_queue *queue) {
    ebb_crew_abandon(queue->crew);
    for (size_t i = 0; i < queue->stripes.file_count; i++) {
        ebb_os_file_close(queue->stripes.files[i].descriptor);
    }
}
