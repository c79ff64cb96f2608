/* Several swap files as one range of offsets: stripe n lies in file n modulo their number. */
#ifndef EBB_IO_STRIPES_H
#define EBB_IO_STRIPES_H

#include "io/swap_file.h"

typedef struct ebb_stripes {
    ebb_swap_file *files;
    size_t file_count;
    size_t stripe_bytes;
} ebb_stripes;

/* Consecutive bytes of one file. */
typedef struct ebb_file_range {
    ebb_swap_file *file;
    uint64_t offset;
    uint64_t size_bytes;
} ebb_file_range;

/* From `offset` to the end of its stripe. */
ebb_file_range ebb_stripes_locate(const ebb_stripes *stripes, uint64_t offset);

/* The part of a range that lies in one file. It may be empty. */
ebb_file_range ebb_stripes_part(const ebb_stripes *stripes, size_t file_index, uint64_t offset,
                                uint64_t size_bytes);

#endif
