#include "ebbtide/staging.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/options.h"
#include "os/buffer.h"

#define LARGEST_TOTAL_BYTES ((size_t)1 << 56)

typedef struct buffer {
    char *data;
    size_t used_bytes;
    ebb_staging_set *set; /* NULL while it is free */
    struct buffer *next;  /* in its set */
} buffer;

struct ebb_staging_set {
    ebb_staging *staging;
    buffer *buffers;
    size_t buffer_count;
    ebb_request *requests;
    ebb_ticket *tickets;
    size_t request_count;
    size_t request_capacity;
    ebb_queue *queue;  /* not NULL from a start to its wait */
    size_t done_count; /* the first so many tickets are known to be done */
};

struct ebb_staging {
    pthread_mutex_t lock; /* guards info.free_count and each buffer's `set` */
    ebb_staging_info info;
    buffer buffers[];
};

static ebb_status plan_layout(const ebb_staging_options *options, ebb_staging_info *info) {
    size_t alignment_bytes = options->alignment_bytes;
    if (alignment_bytes > EBB_HUGE_PAGE_BYTES || (alignment_bytes & (alignment_bytes - 1)) != 0) {
        return ebb_fail(EBB_INVALID, "alignment_bytes is %zu, not a power of two up to 2 MiB",
                        alignment_bytes);
    }
    alignment_bytes = ebb_max(alignment_bytes, ebb_os_memory_page_bytes());
    size_t units = ebb_divide_up(options->buffer_bytes, alignment_bytes);
    if (options->buffer_count == 0 || units == 0 ||
        units > LARGEST_TOTAL_BYTES / alignment_bytes / options->buffer_count) {
        return ebb_fail(EBB_INVALID, "there cannot be %zu staging buffers of %zu bytes",
                        options->buffer_count, options->buffer_bytes);
    }
    *info = (ebb_staging_info){.buffer_count = options->buffer_count,
                               .buffer_bytes = units * alignment_bytes,
                               .alignment_bytes = alignment_bytes,
                               .free_count = options->buffer_count};
    return EBB_OK;
}

ebb_status ebb_staging_open(const ebb_staging_options *options, ebb_staging **staging) {
    EBB_TRY(ebb_check_given(staging, "the place for the staging buffers"));
    *staging = NULL;
    ebb_staging_options ours;
    ebb_staging_info info;
    EBB_TRY(ebb_options_copy(&ours, sizeof ours, options, "ebb_staging_options"));
    EBB_TRY(plan_layout(&ours, &info));
    ebb_staging *opened = calloc(1, sizeof *opened + info.buffer_count * sizeof(buffer));
    info.memory = opened ? ebb_os_buffer_map(info.buffer_count * info.buffer_bytes) : NULL;
    if (!info.memory) {
        free(opened);
        return ebb_fail(EBB_NO_MEMORY, "out of memory for %zu staging buffers of %zu bytes",
                        info.buffer_count, info.buffer_bytes);
    }
    pthread_mutex_init(&opened->lock, NULL);
    opened->info = info;
    for (size_t i = 0; i < info.buffer_count; i++) {
        opened->buffers[i].data = (char *)info.memory + i * info.buffer_bytes;
    }
    *staging = opened;
    return EBB_OK;
}

void ebb_staging_close(ebb_staging *staging) {
    if (!staging) {
        return;
    }
    const ebb_staging_info *info = &staging->info;
    for (size_t i = 0; i < info->buffer_count; i++) {
        (void)ebb_staging_give_back(staging->buffers[i].set);
    }
    ebb_os_buffer_unmap(info->memory, info->buffer_count * info->buffer_bytes);
    pthread_mutex_destroy(&staging->lock);
    free(staging);
}

ebb_status ebb_staging_describe(ebb_staging *staging, ebb_staging_info *info) {
    EBB_TRY(ebb_check_given(staging, "the ebb_staging"));
    pthread_mutex_lock(&staging->lock);
    ebb_staging_info ours = staging->info;
    pthread_mutex_unlock(&staging->lock);
    return ebb_options_fill(info, &ours, sizeof ours, "ebb_staging_info");
}

/* Takes the lowest free buffers, which tend to be neighbours. Needs the lock. */
static void take_buffers(ebb_staging *staging, ebb_staging_set *set, size_t count) {
    buffer **link = &set->buffers;
    for (buffer *candidate = staging->buffers; set->buffer_count < count; candidate++) {
        if (!candidate->set) {
            *candidate = (buffer){.data = candidate->data, .set = set};
            *link = candidate;
            link = &candidate->next;
            set->buffer_count++;
        }
    }
    staging->info.free_count -= count;
}

static ebb_status lend(ebb_staging *staging, size_t least, size_t most, ebb_staging_set **set) {
    EBB_TRY(ebb_check_given(set, "the place for the set"));
    *set = NULL;
    EBB_TRY(ebb_check_given(staging, "the ebb_staging"));
    if (least == 0 || least > staging->info.buffer_count) {
        return ebb_fail(EBB_INVALID, "cannot lend %zu staging buffers: a set has from 1 to %zu",
                        least, staging->info.buffer_count);
    }
    ebb_staging_set *lent = calloc(1, sizeof *lent);
    if (!lent) {
        return ebb_out_of_memory("a set of staging buffers");
    }
    lent->staging = staging;
    pthread_mutex_lock(&staging->lock);
    size_t free_count = staging->info.free_count;
    if (free_count >= least) {
        take_buffers(staging, lent, ebb_min(free_count, most));
    }
    pthread_mutex_unlock(&staging->lock);
    if (free_count < least) {
        free(lent);
        return ebb_fail(EBB_BUSY, "%zu staging buffers are free, of the %zu needed", free_count,
                        least);
    }
    *set = lent;
    return EBB_OK;
}

ebb_status ebb_staging_lend(ebb_staging *staging, size_t count, ebb_staging_set **set) {
    return lend(staging, count, count, set);
}

ebb_status ebb_staging_lend_all(ebb_staging *staging, ebb_staging_set **set) {
    return lend(staging, 1, SIZE_MAX, set);
}

ebb_status ebb_staging_give_back(ebb_staging_set *set) {
    if (!set) {
        return EBB_OK;
    }
    ebb_status status = ebb_staging_wait(set);
    ebb_staging *staging = set->staging;
    pthread_mutex_lock(&staging->lock);
    for (buffer *lent = set->buffers; lent; lent = lent->next) {
        lent->set = NULL;
    }
    staging->info.free_count += set->buffer_count;
    pthread_mutex_unlock(&staging->lock);
    free(set->requests);
    free(set->tickets);
    free(set);
    return status;
}

size_t ebb_staging_buffer_count(const ebb_staging_set *set) {
    return set ? set->buffer_count : 0;
}

static ebb_status check_at_rest(const ebb_staging_set *set) {
    EBB_TRY(ebb_check_given(set, "the set"));
    if (set->queue) {
        return ebb_fail(EBB_INVALID, "the set has a transfer that has not been waited for");
    }
    return EBB_OK;
}

static ebb_status check_tensor(const ebb_staging_info *info, size_t size_bytes, uint64_t offset) {
    if (size_bytes > info->buffer_bytes) {
        return ebb_fail(EBB_INVALID, "%zu bytes exceed a staging buffer of %zu: cut them in chunks",
                        size_bytes, info->buffer_bytes);
    }
    if (offset % info->alignment_bytes != 0) {
        return ebb_fail(EBB_INVALID, "offset is %" PRIu64 ", which is not a multiple of %zu",
                        offset, info->alignment_bytes);
    }
    return EBB_OK;
}

static buffer *find_room(const ebb_staging_set *set, size_t padded_bytes) {
    buffer *found = set->buffers;
    while (found && padded_bytes > set->staging->info.buffer_bytes - found->used_bytes) {
        found = found->next;
    }
    return found;
}

static ebb_status grow_requests(ebb_staging_set *set) {
    size_t capacity = ebb_max(16, 2 * set->request_capacity);
    ebb_request *requests = realloc(set->requests, capacity * sizeof *requests);
    if (requests) {
        set->requests = requests;
    }
    ebb_ticket *tickets = requests ? realloc(set->tickets, capacity * sizeof *tickets) : NULL;
    if (!tickets) {
        return ebb_out_of_memory("the tensors of a staging set");
    }
    set->tickets = tickets;
    set->request_capacity = capacity;
    return EBB_OK;
}

static ebb_status add_request(ebb_staging_set *set, char *data, size_t size_bytes,
                              uint64_t offset) {
    if (set->request_count > 0) {
        ebb_request *last = &set->requests[set->request_count - 1];
        if ((char *)last->buffer + last->size_bytes == data &&
            last->offset + last->size_bytes == offset) {
            last->size_bytes += size_bytes;
            return EBB_OK;
        }
    }
    if (set->request_count == set->request_capacity) {
        EBB_TRY(grow_requests(set));
    }
    set->requests[set->request_count++] =
        (ebb_request){.buffer = data, .size_bytes = size_bytes, .offset = offset};
    return EBB_OK;
}

ebb_status ebb_staging_pack(ebb_staging_set *set, const void *source, size_t size_bytes,
                            uint64_t offset, ebb_staging_view *view) {
    EBB_TRY(check_at_rest(set));
    EBB_TRY(ebb_check_given(view, "the place for the view"));
    EBB_TRY(check_tensor(&set->staging->info, size_bytes, offset));
    size_t padded_bytes = ebb_round_up(size_bytes, set->staging->info.alignment_bytes);
    buffer *home = find_room(set, padded_bytes);
    if (!home) {
        return ebb_fail(EBB_BUSY, "no buffer of the set has room for %zu bytes", padded_bytes);
    }
    char *data = home->data + home->used_bytes;
    EBB_TRY(add_request(set, data, padded_bytes, offset));
    home->used_bytes += padded_bytes;
    if (source) {
        memmove(data, source, size_bytes);
    }
    memset(data + size_bytes, 0, padded_bytes - size_bytes);
    *view =
        (ebb_staging_view){.data = data, .size_bytes = size_bytes, .padded_bytes = padded_bytes};
    return EBB_OK;
}

ebb_status ebb_staging_start(ebb_staging_set *set, ebb_queue *queue, ebb_direction direction) {
    EBB_TRY(check_at_rest(set));
    for (size_t i = 0; i < set->request_count; i++) {
        set->requests[i].direction = direction;
    }
    EBB_TRY(ebb_queue_submit(queue, set->requests, set->request_count, set->tickets));
    set->queue = queue;
    set->done_count = 0;
    return EBB_OK;
}

bool ebb_staging_done(ebb_staging_set *set) {
    if (!set || !set->queue) {
        return true;
    }
    while (set->done_count < set->request_count &&
           ebb_queue_done(set->queue, set->tickets[set->done_count])) {
        set->done_count++;
    }
    return set->done_count == set->request_count;
}

ebb_status ebb_staging_wait(ebb_staging_set *set) {
    EBB_TRY(ebb_check_given(set, "the set"));
    ebb_error first = {.status = EBB_OK};
    for (size_t i = 0; set->queue && i < set->request_count; i++) {
        ebb_error_keep(&first, ebb_queue_wait(set->queue, set->tickets[i]));
    }
    set->queue = NULL;
    return ebb_error_raise(&first);
}

ebb_status ebb_staging_transfer(ebb_staging_set *set, ebb_queue *queue, ebb_direction direction) {
    EBB_TRY(ebb_staging_start(set, queue, direction));
    return ebb_staging_wait(set);
}

ebb_status ebb_staging_reset(ebb_staging_set *set) {
    EBB_TRY(ebb_check_given(set, "the set"));
    ebb_status status = ebb_staging_wait(set);
    for (buffer *lent = set->buffers; lent; lent = lent->next) {
        lent->used_bytes = 0;
    }
    set->request_count = 0;
    return status;
}
