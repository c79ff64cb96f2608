/* Copies, sums and dot products of rows, on vectors. */
#ifndef EBB_MOE_LANES_ROWS_H
#define EBB_MOE_LANES_ROWS_H

#include "moe/lanes.h"

enum {
    /* Memory delivers most when each row is read in long runs: as long as the registers allow. */
    BLOCK_VECTORS = LANES == 8 ? 8 : 16,
    BLOCK_COLUMNS = BLOCK_VECTORS * LANES,
    LINE_BYTES = 64,
    /* Rows lie anywhere, so the processor cannot guess what comes next by itself. */
    PREFETCH_BYTES = 4096
};

static inline bool is_aligned(const void *address) {
    return (uintptr_t)address % sizeof(floats) == 0;
}

TARGET static void copy(void *to, const void *from, size_t size_bytes, bool stream) {
    size_t done = 0;
    if (stream && is_aligned(to)) {
        for (; done + sizeof(floats) <= size_bytes; done += sizeof(floats)) {
            stream_floats((char *)to + done, load((const char *)from + done, EBB_F32, 0));
        }
    }
    memcpy((char *)to + done, (const char *)from + done, size_bytes - done);
}

/* Walks over the blocks in the order that sum_block() reads them, and on into the next sum. */
typedef struct lookahead {
    const int64_t *rows;
    size_t count;
    size_t next_count;
    size_t term;
    size_t column;
} lookahead;

INLINE const char *next_block(lookahead *ahead, const ebb_moe_matrix *matrix, ebb_dtype dtype) {
    if (ahead->count == 0) {
        return matrix->data;
    }
    int64_t row = ahead->rows[ahead->term];
    size_t start = row < 0 ? 0 : (size_t)row * matrix->row_stride + ahead->column;
    if (++ahead->term == ahead->count) {
        ahead->term = 0;
        ahead->column += BLOCK_COLUMNS;
        if (ahead->column + BLOCK_COLUMNS > matrix->columns) {
            *ahead = (lookahead){.rows = ahead->rows + ahead->count, .count = ahead->next_count};
        }
    }
    return (const char *)matrix->data + start * ebb_dtype_bytes(dtype);
}

/* Sums `vectors` vectors from `column` on. Only whole blocks have a lookahead. */
INLINE void sum_block(ebb_dtype dtype, void *to, const ebb_row_terms *terms, size_t column,
                      size_t vectors, lookahead *ahead, bool stream) {
    floats totals[BLOCK_VECTORS] = {{0}};
    for (size_t i = 0; i < terms->count; i++) {
        const char *coming = ahead ? next_block(ahead, terms->matrix, dtype) : NULL;
        if (terms->rows[i] < 0) {
            continue;
        }
        size_t start = (size_t)terms->rows[i] * terms->matrix->row_stride + column;
        float weight = terms->weights ? terms->weights[i] : 1;
#pragma GCC unroll 16
        for (size_t v = 0; v < vectors; v++) {
            size_t offset_bytes = v * LANES * ebb_dtype_bytes(dtype);
            if (ahead && offset_bytes % LINE_BYTES == 0) {
                __builtin_prefetch(coming + offset_bytes);
            }
            totals[v] += weight * load(terms->matrix->data, dtype, start + v * LANES);
        }
    }
#pragma GCC unroll 16
    for (size_t v = 0; v < vectors; v++) {
        store(to, dtype, column + v * LANES, totals[v], stream);
    }
}

/* Its arguments are copies, which the stores cannot alias. */
INLINE void sum_as(ebb_dtype dtype, void *to, ebb_row_terms terms, ebb_moe_matrix matrix,
                   bool stream) {
    terms.matrix = &matrix;
    size_t done = 0;
    if (matrix.columns >= BLOCK_COLUMNS) {
        lookahead ahead = {
            .rows = terms.rows, .count = terms.count, .next_count = terms.next_count};
        for (size_t i = 0; i < PREFETCH_BYTES / (BLOCK_COLUMNS * ebb_dtype_bytes(dtype)); i++) {
            next_block(&ahead, &matrix, dtype);
        }
        for (; done + BLOCK_COLUMNS <= matrix.columns; done += BLOCK_COLUMNS) {
            sum_block(dtype, to, &terms, done, BLOCK_VECTORS, &ahead, stream);
        }
    }
    for (; done + LANES <= matrix.columns; done += LANES) {
        sum_block(dtype, to, &terms, done, 1, NULL, stream);
    }
}

TARGET static void sum(void *to, const ebb_row_terms *terms, bool stream) {
    const ebb_moe_matrix *matrix = terms->matrix;
    WITH_CONSTANT_DTYPE(sum_as, matrix->dtype, to, *terms, *matrix, stream && is_aligned(to));
    ebb_moe_sum_from(to, terms, matrix->columns / LANES * LANES);
}

INLINE float slot_backward_as(ebb_dtype dtype, ebb_slot_job job, bool stream) {
    floats totals[EBB_MOE_LANES / LANES] = {{0}};
    size_t row_bytes = job.columns * ebb_dtype_bytes(dtype);
    size_t lead_bytes = ebb_min(PREFETCH_BYTES, row_bytes);
    size_t done = 0;
    for (; done + EBB_MOE_LANES <= job.columns; done += EBB_MOE_LANES) {
        size_t coming = done * ebb_dtype_bytes(dtype) + lead_bytes;
        __builtin_prefetch(coming < row_bytes ? (const char *)job.row + coming
                                              : (const char *)job.next_row + (coming - row_bytes));
#pragma GCC unroll 4
        for (size_t v = 0; v < EBB_MOE_LANES / LANES; v++) {
            floats gradient = load(job.gradient, dtype, done + v * LANES);
            totals[v] += gradient * load(job.row, dtype, done + v * LANES);
            if (job.grad_row) {
                store(job.grad_row, dtype, done + v * LANES, job.weight * gradient, stream);
            }
        }
    }
    float sums[EBB_MOE_LANES];
    memcpy(sums, totals, sizeof sums);
    return ebb_moe_slot_backward_from(&job, done, sums);
}

TARGET static float slot_backward(const ebb_slot_job *job, bool stream) {
    stream = stream && is_aligned(job->grad_row);
    return WITH_CONSTANT_DTYPE(slot_backward_as, job->dtype, *job, stream);
}

#endif
