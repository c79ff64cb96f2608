#include "io/swap_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "os/file.h"

/* For what other programs write between two checks, and for the filesystem's own records. */
#define SPARE_ROOM_BYTES (256 * EBB_MIB)

typedef struct amount {
    char text[32];
} amount;

static amount in_words(uint64_t size_bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)size_bytes;
    size_t unit = 0;
    while (value >= 1024) {
        value /= 1024;
        unit++;
    }
    amount words;
    (void)snprintf(words.text, sizeof words.text, "%.*f %s", unit > 0, value, units[unit]);
    return words;
}

static ebb_status fail_to_create(const char *folder, int errnum) {
    switch (errnum) {
    case ENOENT:
        return ebb_fail(EBB_IO, "the swap folder '%s' does not exist", folder);
    case ENOTDIR:
        return ebb_fail(EBB_IO, "the swap folder '%s' is not a folder", folder);
    case EROFS:
    case EACCES:
    case EPERM:
        return ebb_fail_errno(EBB_IO, errnum, "the swap folder '%s' is read-only", folder);
    case ENOSPC:
    case EDQUOT:
        return ebb_fail_errno(EBB_DISK_FULL, errnum, "the disk of the swap folder '%s' is full",
                              folder);
    default:
        return ebb_fail_errno(EBB_IO, errnum, "cannot create a swap file in '%s'", folder);
    }
}

/* Some filesystems accept the flag and refuse the transfers, so only a write can tell. */
static bool switch_to_direct(const ebb_swap_file *file) {
    if (ebb_os_file_set_direct(file->descriptor, true) < 0) {
        return false;
    }
    void *zeros = aligned_alloc(file->alignment_bytes, file->alignment_bytes);
    if (!zeros) {
        return false;
    }
    memset(zeros, 0, file->alignment_bytes);
    int64_t result = ebb_os_file_write(file->descriptor, zeros, file->alignment_bytes, 0);
    (void)ebb_os_file_resize(file->descriptor, 0);
    free(zeros);
    return result != -EINVAL && result != -EOPNOTSUPP;
}

static ebb_status prepare(ebb_swap_file *file, bool try_direct) {
    if (!file->folder) {
        return ebb_out_of_memory("a swap file");
    }
    ebb_os_file_facts facts;
    int result = ebb_os_file_inspect(file->descriptor, &facts);
    if (result < 0) {
        return fail_to_create(file->folder, -result);
    }
    file->device = facts.device;
    file->in_memory = facts.in_memory;
    file->copies_on_write = facts.copies_on_write;
    if (file->copies_on_write) {
        ebb_os_file_prefer_overwriting(file->descriptor);
    }
    file->alignment_bytes = ebb_os_file_alignment_bytes(file->descriptor);
    file->direct = try_direct && switch_to_direct(file);
    result = file->direct ? 0 : ebb_os_file_set_direct(file->descriptor, false);
    return result < 0 ? fail_to_create(file->folder, -result) : EBB_OK;
}

ebb_status ebb_swap_file_open(ebb_swap_file *file, const char *folder, bool try_direct) {
    int descriptor = ebb_os_file_open_unnamed(folder);
    if (descriptor < 0) {
        /* Filesystems refuse O_TMPFILE in several ways. A real fault shows again here. */
        descriptor = ebb_os_file_create_and_unlink(folder);
    }
    if (descriptor < 0) {
        return fail_to_create(folder, -descriptor);
    }
    *file = (ebb_swap_file){.folder = strdup(folder), .descriptor = descriptor};
    pthread_mutex_init(&file->growth, NULL);
    ebb_status status = prepare(file, try_direct);
    if (status != EBB_OK) {
        ebb_swap_file_close(file);
    }
    return status;
}

void ebb_swap_file_close(ebb_swap_file *file) {
    ebb_os_file_close(file->descriptor);
    pthread_mutex_destroy(&file->growth);
    free(file->folder);
}

static int allocate(ebb_swap_file *file, uint64_t offset, uint64_t size_bytes) {
    ebb_os_file_facts facts;
    int result = ebb_os_file_inspect(file->descriptor, &facts);
    if (result < 0) {
        return result;
    }
    /* A hopeless fallocate would fill the disk, for every other program too, before it failed. */
    uint64_t taken_bytes = ebb_min(facts.allocated_bytes, ebb_excess(file->end_offset, offset));
    if (ebb_excess(size_bytes, taken_bytes) > facts.free_bytes) {
        return -ENOSPC;
    }
    uint64_t end_offset = ebb_max(file->end_offset, offset + size_bytes);
    result = ebb_os_file_allocate(file->descriptor, offset, size_bytes);
    if (result == -EOPNOTSUPP || result == -ENOSYS) {
        /* The space is there for now, and the range can be read and mapped. */
        result = ebb_os_file_resize(file->descriptor, end_offset);
    }
    if (result == 0) {
        file->end_offset = end_offset;
    } else {
        (void)ebb_os_file_resize(file->descriptor, file->end_offset); /* frees a partial success */
    }
    return result;
}

ebb_status ebb_swap_file_reserve(ebb_swap_file *file, uint64_t offset, uint64_t size_bytes) {
    pthread_mutex_lock(&file->growth);
    int result = allocate(file, offset, size_bytes);
    pthread_mutex_unlock(&file->growth);
    return result < 0 ? ebb_swap_file_fail(file, -result, "reserve", size_bytes) : EBB_OK;
}

void ebb_swap_file_expect_write(ebb_swap_file *file, uint64_t end_offset) {
    if (end_offset > file->end_offset) {
        pthread_mutex_lock(&file->growth);
        file->end_offset = ebb_max(file->end_offset, end_offset);
        pthread_mutex_unlock(&file->growth);
    }
}

ebb_status ebb_swap_file_drop_cache(const ebb_swap_file *file) {
    int result = ebb_os_file_write_out(file->descriptor, 0, 0);
    ebb_os_file_drop_cache(file->descriptor, 0, 0);
    return result < 0 ? ebb_swap_file_fail(file, -result, "write out", file->end_offset) : EBB_OK;
}

uint64_t ebb_swap_file_free_bytes(const ebb_swap_file *file, size_t sharers) {
    ebb_os_file_facts facts;
    if (ebb_os_file_inspect(file->descriptor, &facts) < 0) {
        return UINT64_MAX;
    }
    return ebb_min(facts.free_bytes / sharers,
                   ebb_excess(ebb_os_file_limit_bytes(), facts.allocated_bytes));
}

ebb_status ebb_swap_file_check_room(const ebb_swap_file *file, uint64_t size_bytes) {
    ebb_os_file_facts facts;
    uint64_t wanted_bytes = size_bytes + SPARE_ROOM_BYTES;
    if (!file->copies_on_write || ebb_os_file_inspect(file->descriptor, &facts) < 0 ||
        facts.free_bytes >= wanted_bytes) {
        return EBB_OK;
    }
    amount wanted = in_words(wanted_bytes);
    amount left = in_words(facts.free_bytes);
    return ebb_fail(EBB_DISK_FULL,
                    "the disk of the swap folder '%s' is full, or nearly: its filesystem copies on "
                    "write, so %s must stay free, and only %s is",
                    file->folder, wanted.text, left.text);
}

ebb_status ebb_swap_file_fail(const ebb_swap_file *file, int errnum, const char *verb,
                              uint64_t size_bytes) {
    amount size = in_words(size_bytes);
    if (errnum != ENOSPC && errnum != EDQUOT && errnum != EFBIG) {
        return ebb_fail_errno(EBB_IO, errnum, "cannot %s %s in the swap folder '%s'", verb,
                              size.text, file->folder);
    }
    uint64_t free_bytes = ebb_swap_file_free_bytes(file, 1);
    amount left = free_bytes > INT64_MAX ? (amount){"an unknown amount"} : in_words(free_bytes);
    uint64_t limit_bytes = ebb_os_file_limit_bytes();
    ebb_set_message(errnum, "the disk of the swap folder '%s' is full: cannot %s %s, with %s free",
                    file->folder, verb, size.text, left.text);
    if (errnum == EFBIG && limit_bytes != UINT64_MAX) {
        amount limit = in_words(limit_bytes);
        ebb_set_message(0, "%s (the file size limit, ulimit -f, is %s)", ebb_last_error(),
                        limit.text);
    }
    return EBB_DISK_FULL;
}
