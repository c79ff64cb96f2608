/* A named file, written or read once from start to end, and checksummed on the way. However large
 * the file and the calls, the page cache holds only a few slices of it. For one thread at a time.
 */
#ifndef EBB_IO_STREAM_H
#define EBB_IO_STREAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ebbtide/status.h"

#define EBB_STREAM_SLICE_BYTES ((size_t)8 << 20)

typedef struct ebb_stream ebb_stream;

/* With `create`, makes a new file and reserves its space; a file that a failure leaves is the
 * caller's to remove. Otherwise opens one that should have this size: any other is EBB_CORRUPT. */
ebb_status ebb_stream_open(const char *path, uint64_t size_bytes, bool create, ebb_stream **opened);

/* Writes the next bytes of a new file, or reads those of an old one. */
ebb_status ebb_stream_move(ebb_stream *stream, bool writing, void *data, size_t size_bytes);

/* Makes the file durable. It must have been written to its end. */
ebb_status ebb_stream_finish(ebb_stream *stream);

/* The CRC-32C of what has passed since the previous call. */
uint32_t ebb_stream_take_crc32c(ebb_stream *stream);

/* All that can be done with a stream after a failure. Takes NULL too. */
void ebb_stream_close(ebb_stream *stream);

#endif
