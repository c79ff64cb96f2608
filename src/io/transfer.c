#include "io/transfer.h"

#include <errno.h>

#include "base/error.h"
#include "io/retry.h"
#include "os/file.h"

enum {
    STOPPED_SHORT = -1 /* in place of an errno: an attempt moved nothing, and gave no reason */
};

/* Without O_DIRECT, the bytes would otherwise stay in memory, only under another name. */
static int leave_page_cache(const ebb_transfer *transfer) {
    const ebb_file_range *range = &transfer->range;
    int result = 0;
    if (transfer->direction == EBB_WRITE) {
        result = ebb_os_file_write_out(range->file->descriptor, range->offset, range->size_bytes);
    }
    ebb_os_file_drop_cache(range->file->descriptor, range->offset, range->size_bytes);
    return -result;
}

static bool end(ebb_transfer *transfer, int errnum) {
    const ebb_file_range *range = &transfer->range;
    int cache_errnum = range->file->direct ? 0 : leave_page_cache(transfer);
    /* The kernel cuts a write short at the limit, and may then refuse it as unaligned. */
    bool over_limit = errnum != 0 && transfer->direction == EBB_WRITE &&
                      range->offset + range->size_bytes > ebb_os_file_limit_bytes();
    transfer->errnum = over_limit ? EFBIG : errnum != 0 ? errnum : cache_errnum;
    return true;
}

static bool retry(ebb_transfer *transfer, int errnum) {
    return !ebb_may_retry(&transfer->retries) && end(transfer, errnum);
}

bool ebb_transfer_advance(ebb_transfer *transfer, int64_t result) {
    if (result == -EINTR || result == -EAGAIN) {
        return retry(transfer, (int)-result);
    }
    if (result <= 0) {
        return end(transfer, result == 0 ? STOPPED_SHORT : (int)-result);
    }
    /* O_DIRECT can resume only at a boundary, so a ragged end is moved again. */
    const ebb_swap_file *file = transfer->range.file;
    size_t moved_bytes =
        (size_t)result - (file->direct ? (size_t)result % file->alignment_bytes : 0);
    if (moved_bytes == 0) {
        return retry(transfer, STOPPED_SHORT);
    }
    transfer->retries = 0;
    transfer->moved_bytes += moved_bytes;
    return transfer->moved_bytes == transfer->range.size_bytes && end(transfer, 0);
}

ebb_status ebb_transfer_fail(const ebb_transfer *transfer) {
    const ebb_file_range *range = &transfer->range;
    bool reading = transfer->direction == EBB_READ;
    const char *verb = reading ? "read" : "write";
    if (transfer->errnum != STOPPED_SHORT) {
        return ebb_swap_file_fail(range->file, transfer->errnum, verb, range->size_bytes);
    }
    return ebb_fail(EBB_IO, "a %s in the swap folder '%s' stopped short, at %zu of %zu bytes%s",
                    verb, range->file->folder, transfer->moved_bytes, (size_t)range->size_bytes,
                    reading ? ": was that range ever reserved or written?" : "");
}
