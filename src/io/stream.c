#include "io/stream.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/crc32c.h"
#include "base/error.h"
#include "base/numbers.h"
#include "io/retry.h"
#include "os/file.h"

struct ebb_stream {
    int descriptor;
    uint32_t crc;
    uint32_t retries;
    uint64_t size_bytes;
    uint64_t offset;
    char path[];
};

static ebb_status fail(const ebb_stream *stream, int errnum, const char *verb) {
    if (errnum == ENOSPC || errnum == EDQUOT || errnum == EFBIG) {
        return ebb_fail_errno(EBB_DISK_FULL, errnum, "no space for the %" PRIu64 " bytes of '%s'",
                              stream->size_bytes, stream->path);
    }
    return ebb_fail_errno(EBB_IO, errnum, "cannot %s '%s'", verb, stream->path);
}

static ebb_status create_file(ebb_stream *stream) {
    stream->descriptor = ebb_os_file_create(stream->path);
    if (stream->descriptor < 0) {
        return fail(stream, -stream->descriptor, "create");
    }
    /* A hopeless reservation would fill the disk, under the swap files too, before it failed. */
    ebb_os_file_facts facts;
    int result = ebb_os_file_inspect(stream->descriptor, &facts);
    if (result == 0 && stream->size_bytes > facts.free_bytes) {
        result = -ENOSPC;
    } else if (result == 0 && stream->size_bytes > 0) {
        result = ebb_os_file_allocate(stream->descriptor, 0, stream->size_bytes);
    }
    bool cannot_reserve = result == -EOPNOTSUPP || result == -ENOSYS;
    return result == 0 || cannot_reserve ? EBB_OK : fail(stream, -result, "reserve space for");
}

static ebb_status open_file(ebb_stream *stream) {
    uint64_t size_bytes = 0;
    stream->descriptor = ebb_os_file_open(stream->path, &size_bytes);
    if (stream->descriptor < 0) {
        return fail(stream, -stream->descriptor, "open");
    }
    if (size_bytes != stream->size_bytes) {
        return ebb_fail(EBB_CORRUPT, "'%s' is damaged: it has %" PRIu64 " bytes, not %" PRIu64,
                        stream->path, size_bytes, stream->size_bytes);
    }
    return EBB_OK;
}

ebb_status ebb_stream_open(const char *path, uint64_t size_bytes, bool create,
                           ebb_stream **opened) {
    size_t path_bytes = strlen(path) + 1;
    ebb_stream *stream = calloc(1, sizeof *stream + path_bytes);
    *opened = NULL;
    if (!stream) {
        return ebb_out_of_memory("a stream");
    }
    memcpy(stream->path, path, path_bytes);
    stream->size_bytes = size_bytes;
    ebb_status status = create ? create_file(stream) : open_file(stream);
    if (status == EBB_OK) {
        *opened = stream;
    } else {
        ebb_stream_close(stream);
    }
    return status;
}

/* The disk takes this slice while the next is copied. Those before it leave the cache. */
static ebb_status after_slice_written(ebb_stream *stream) {
    uint64_t slice_offset = stream->offset - EBB_STREAM_SLICE_BYTES;
    ebb_os_file_start_write_out(stream->descriptor, slice_offset, EBB_STREAM_SLICE_BYTES);
    if (slice_offset > 0) {
        int result = ebb_os_file_write_out(stream->descriptor, 0, slice_offset);
        if (result != 0) {
            return fail(stream, -result, "write");
        }
        ebb_os_file_drop_cache(stream->descriptor, 0, slice_offset);
    }
    return EBB_OK;
}

/* Moves at most `size_bytes`, and never past the end of a slice. */
static ebb_status move_some(ebb_stream *stream, bool writing, void *data, size_t size_bytes) {
    size_t rest_of_slice = EBB_STREAM_SLICE_BYTES - stream->offset % EBB_STREAM_SLICE_BYTES;
    size_bytes = ebb_min(size_bytes, rest_of_slice);
    int64_t moved = writing
                        ? ebb_os_file_write(stream->descriptor, data, size_bytes, stream->offset)
                        : ebb_os_file_read(stream->descriptor, data, size_bytes, stream->offset);
    if ((moved == -EINTR || moved == -EAGAIN) && ebb_may_retry(&stream->retries)) {
        return EBB_OK;
    }
    stream->retries = 0;
    if (moved == 0 && !writing) {
        return ebb_fail(EBB_CORRUPT, "'%s' was cut short while it was read", stream->path);
    }
    if (moved <= 0) {
        return fail(stream, moved == 0 ? ENOSPC : (int)-moved, writing ? "write" : "read");
    }
    stream->crc = ebb_crc32c(stream->crc, data, (size_t)moved);
    stream->offset += (uint64_t)moved;
    if ((size_t)moved < rest_of_slice) {
        return EBB_OK;
    }
    if (writing) {
        return after_slice_written(stream);
    }
    ebb_os_file_drop_cache(stream->descriptor, 0, stream->offset);
    return EBB_OK;
}

ebb_status ebb_stream_move(ebb_stream *stream, bool writing, void *data, size_t size_bytes) {
    if (size_bytes > stream->size_bytes - stream->offset) {
        return ebb_fail(EBB_INVALID, "%zu bytes reach past the end of '%s'", size_bytes,
                        stream->path);
    }
    uint64_t first_offset = stream->offset;
    for (size_t done = 0; done < size_bytes; done = stream->offset - first_offset) {
        EBB_TRY(move_some(stream, writing, (char *)data + done, size_bytes - done));
    }
    return EBB_OK;
}

ebb_status ebb_stream_finish(ebb_stream *stream) {
    if (stream->offset != stream->size_bytes) {
        return ebb_fail(EBB_INVALID, "'%s' was not written to its end", stream->path);
    }
    int result = ebb_os_file_sync(stream->descriptor);
    return result == 0 ? EBB_OK : fail(stream, -result, "write");
}

uint32_t ebb_stream_take_crc32c(ebb_stream *stream) {
    uint32_t crc = stream->crc;
    stream->crc = 0;
    return crc;
}

void ebb_stream_close(ebb_stream *stream) {
    if (stream && stream->descriptor >= 0) {
        ebb_os_file_drop_cache(stream->descriptor, 0, 0);
        ebb_os_file_close(stream->descriptor);
    }
    free(stream);
}
