#include "io/stripes.h"

#include "base/numbers.h"

/* How many of the bytes before `offset` lie in one file. */
static uint64_t bytes_before(const ebb_stripes *stripes, size_t file_index, uint64_t offset) {
    uint64_t row_bytes = stripes->stripe_bytes * stripes->file_count;
    uint64_t in_last_row = ebb_excess(offset % row_bytes, file_index * stripes->stripe_bytes);
    return offset / row_bytes * stripes->stripe_bytes + ebb_min(in_last_row, stripes->stripe_bytes);
}

ebb_file_range ebb_stripes_locate(const ebb_stripes *stripes, uint64_t offset) {
    size_t file_index = offset / stripes->stripe_bytes % stripes->file_count;
    return (ebb_file_range){.file = &stripes->files[file_index],
                            .offset = bytes_before(stripes, file_index, offset),
                            .size_bytes = stripes->stripe_bytes - offset % stripes->stripe_bytes};
}

ebb_file_range ebb_stripes_part(const ebb_stripes *stripes, size_t file_index, uint64_t offset,
                                uint64_t size_bytes) {
    uint64_t start = bytes_before(stripes, file_index, offset);
    uint64_t end = bytes_before(stripes, file_index, offset + size_bytes);
    return (ebb_file_range){
        .file = &stripes->files[file_index], .offset = start, .size_bytes = end - start};
}
