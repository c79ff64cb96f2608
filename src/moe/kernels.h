/* The inner loops, as one table for each instruction set. Their arguments are already checked. */
#ifndef EBB_MOE_KERNELS_H
#define EBB_MOE_KERNELS_H

#include <stdbool.h>

#include "base/numbers.h"
#include "ebbtide/moe.h"
#include "os/cpu.h"

enum {
    /* The widest vector. A dot product keeps this many partial sums on every instruction set. */
    EBB_MOE_LANES = 16,
    EBB_MOE_VECTOR_BYTES = EBB_MOE_LANES * sizeof(float)
};

#define EBB_MOE_SIGMOID_EPSILON 1e-20F

/* One call of the router, forward or backward. */
typedef struct ebb_route_job {
    ebb_moe_matrix logits;
    ebb_moe_score score;
    size_t topk;
    size_t num_groups; /* 0: no groups */
    size_t group_topk;
    const float *expert_bias;
    float scale;
    int64_t *choices; /* [T, k]: written forward, read backward */
    float *weights;   /* forward only */
    const uint8_t *kept;
    const float *grad_weights;
    ebb_moe_matrix grad_logits;
} ebb_route_job;

/* Routes the tokens first..end-1. `scratch` is aligned, and holds ebb_route_scratch_bytes(). */
typedef void ebb_route_kernel(const ebb_route_job *job, size_t first, size_t end, void *scratch);

static inline size_t ebb_route_scratch_bytes(const ebb_route_job *job) {
    return (2 * job->logits.columns + job->num_groups + 3 * job->topk) * EBB_MOE_VECTOR_BYTES;
}

/* The sum of weights[i] * matrix[rows[i]]. Negative rows are skipped; NULL weights are all 1. */
typedef struct ebb_row_terms {
    const ebb_moe_matrix *matrix;
    const int64_t *rows;
    const float *weights;
    size_t count;
    size_t next_count; /* this many more of `rows` belong to the next sum, and may be prefetched */
} ebb_row_terms;

/* Backward through one slot: the dot product of `gradient` and `row`, and in the same pass, unless
 * it is NULL, grad_row = weight * gradient. */
typedef struct ebb_slot_job {
    const void *gradient;
    const void *row;
    void *grad_row;
    float weight;
    ebb_dtype dtype;
    size_t columns;
    const void *next_row; /* worth prefetching */
} ebb_slot_job;

/* With `stream`, a kernel may write past the caches. Its thread needs a fence when it ends. */
typedef struct ebb_moe_kernels {
    ebb_route_kernel *route;
    ebb_route_kernel *route_backward;
    void (*copy)(void *to, const void *from, size_t size_bytes, bool stream);
    void (*sum)(void *to, const ebb_row_terms *terms, bool stream);
    float (*slot_backward)(const ebb_slot_job *job, bool stream);
} ebb_moe_kernels;

extern const ebb_moe_kernels ebb_moe_plain, ebb_moe_neon, ebb_moe_avx2, ebb_moe_avx512;

static inline const ebb_moe_kernels *ebb_moe_kernels_for(ebb_isa isa) {
    static const ebb_moe_kernels *const variants[EBB_ISA_COUNT] = EBB_VARIANTS(ebb_moe);
    return variants[isa];
}

/* The plain kernels, for the columns that are left after the last whole vector. */
void ebb_moe_sum_from(void *to, const ebb_row_terms *terms, size_t first);
float ebb_moe_slot_backward_from(const ebb_slot_job *job, size_t first, float sums[EBB_MOE_LANES]);

static inline char *ebb_matrix_row(const ebb_moe_matrix *matrix, size_t row) {
    return (char *)matrix->data + row * matrix->row_stride * ebb_dtype_bytes(matrix->dtype);
}

#endif
