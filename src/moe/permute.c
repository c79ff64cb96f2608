/* Permute, unpermute and their gradients. Each goes token by token, so that it reads or writes a
 * token once, and no two threads write to one row. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "moe/checks.h"
#include "moe/kernels.h"

/* Less is not worth waking threads for. */
#define THREADED_BYTES (128 * EBB_KIB)
/* A larger output would leave the cache before it is used, so it is written straight to memory.
 * That spares reading each line first. */
#define STREAMED_BYTES (16 * EBB_MIB)
/* Threads take this many tokens at a time: drops and fillers make the work uneven. */
#define TOKENS_PER_TURN 32

static size_t row_bytes(const ebb_moe_matrix *matrix) {
    return matrix->columns * ebb_dtype_bytes(matrix->dtype);
}

static size_t matrix_bytes(const ebb_moe_matrix *matrix) {
    return matrix->rows * row_bytes(matrix);
}

typedef struct row_job {
    const ebb_moe_kernels *kernels;
    bool stream;
    const ebb_moe_matrix *tokens; /* or their gradient */
    const ebb_moe_matrix *rows;   /* or, backward through permute, their gradient */
    const ebb_moe_matrix *grad_rows;
    /* Token t has the entries starts[t]..starts[t+1]-1, or with no `starts`, `topk` of them. */
    const int64_t *entry_rows;
    const int64_t *starts;
    size_t topk;
    const float *weights;
    float *grad_weights;
} row_job;

typedef void token_step(const row_job *job, size_t token);

static void for_each_token(token_step *step, row_job job, const ebb_moe_matrix *output) {
    job.kernels = ebb_moe_kernels_for(ebb_os_best_isa());
    job.stream = output && matrix_bytes(output) >= STREAMED_BYTES;
    size_t tokens = job.tokens->rows;
#pragma omp parallel if (matrix_bytes(job.tokens) >= THREADED_BYTES)
    {
#pragma omp for schedule(dynamic, TOKENS_PER_TURN) nowait
        for (size_t token = 0; token < tokens; token++) {
            step(&job, token);
        }
#if defined(__x86_64__)
        __builtin_ia32_sfence(); /* after streaming */
#endif
    }
}

static void copy_to_rows(const row_job *job, size_t token) {
    for (int64_t entry = job->starts[token]; entry < job->starts[token + 1]; entry++) {
        job->kernels->copy(ebb_matrix_row(job->rows, (size_t)job->entry_rows[entry]),
                           ebb_matrix_row(job->tokens, token), row_bytes(job->rows), job->stream);
    }
}

static size_t first_entry(const row_job *job, size_t token) {
    token = ebb_min(token, job->tokens->rows);
    return job->starts ? (size_t)job->starts[token] : token * job->topk;
}

static void sum_from_rows(const row_job *job, size_t token) {
    size_t first = first_entry(job, token);
    size_t end = first_entry(job, token + 1);
    ebb_row_terms terms = {.matrix = job->rows, .count = end - first};
    if (terms.count) {
        terms.rows = job->entry_rows + first;
        terms.weights = job->weights ? job->weights + first : NULL;
        terms.next_count = first_entry(job, token + 2) - end;
    }
    job->kernels->sum(ebb_matrix_row(job->tokens, token), &terms, job->stream);
}

static float differentiate_slot(const row_job *job, size_t token, size_t slot) {
    if (job->entry_rows[slot] < 0 || job->tokens->columns == 0) {
        return 0;
    }
    size_t row = (size_t)job->entry_rows[slot];
    const char *gradient = ebb_matrix_row(job->tokens, token);
    ebb_slot_job arrays = {.gradient = gradient,
                           /* An unwanted dot product costs nothing if it reads no other memory. */
                           .row = job->grad_weights ? ebb_matrix_row(job->rows, row) : gradient,
                           .grad_row = job->grad_rows ? ebb_matrix_row(job->grad_rows, row) : NULL,
                           .weight = job->weights ? job->weights[slot] : 1,
                           .dtype = job->tokens->dtype,
                           .columns = job->tokens->columns};
    bool has_next = slot + 1 < job->tokens->rows * job->topk && job->entry_rows[slot + 1] >= 0;
    arrays.next_row = job->grad_weights && has_next
                          ? ebb_matrix_row(job->rows, (size_t)job->entry_rows[slot + 1])
                          : gradient;
    return job->kernels->slot_backward(&arrays, job->stream);
}

static void differentiate_slots(const row_job *job, size_t token) {
    for (size_t slot = token * job->topk; slot < (token + 1) * job->topk; slot++) {
        float grad_weight = differentiate_slot(job, token, slot);
        if (job->grad_weights) {
            job->grad_weights[slot] = grad_weight;
        }
    }
}

/* Lists the rows of each token, in order, and takes `step` for each token. */
static ebb_status follow_row_tokens(token_step *step, const ebb_moe_matrix *tokens,
                                    const ebb_moe_matrix *rows, const int64_t *row_tokens,
                                    const ebb_moe_matrix *output) {
    EBB_TRY(ebb_check_indices(row_tokens, rows->rows, 1, 0, tokens->rows, "row_tokens"));
    if (matrix_bytes(output) == 0) {
        return EBB_OK;
    }
    int64_t *starts = calloc(tokens->rows + 1 + rows->rows, sizeof *starts);
    if (!starts) {
        return ebb_out_of_memory("the rows of each token");
    }
    int64_t *entry_rows = starts + tokens->rows + 1;
    for (size_t row = 0; row < rows->rows; row++) {
        starts[row_tokens[row]]++;
    }
    for (size_t token = 0; token < tokens->rows; token++) {
        starts[token + 1] += starts[token];
    }
    for (size_t row = rows->rows; row-- > 0;) {
        entry_rows[--starts[row_tokens[row]]] = (int64_t)row;
    }
    row_job job = {.tokens = tokens, .rows = rows, .entry_rows = entry_rows, .starts = starts};
    for_each_token(step, job, output);
    free(starts);
    return EBB_OK;
}

ebb_status ebb_moe_permute(const ebb_moe_matrix *tokens, const int64_t *row_tokens,
                           const ebb_moe_matrix *rows) {
    EBB_TRY(ebb_check_matrix(tokens, "tokens"));
    EBB_TRY(ebb_check_output(rows, "rows", tokens, "tokens"));
    return follow_row_tokens(copy_to_rows, tokens, rows, row_tokens, rows);
}

ebb_status ebb_moe_permute_backward(const ebb_moe_matrix *grad_rows, const int64_t *row_tokens,
                                    const ebb_moe_matrix *grad_tokens) {
    EBB_TRY(ebb_check_matrix(grad_rows, "grad_rows"));
    EBB_TRY(ebb_check_output(grad_tokens, "grad_tokens", grad_rows, "grad_rows"));
    return follow_row_tokens(sum_from_rows, grad_tokens, grad_rows, row_tokens, grad_tokens);
}

ebb_status ebb_moe_unpermute(const ebb_moe_matrix *rows, const int64_t *slot_rows,
                             const float *weights, size_t topk, const ebb_moe_matrix *tokens) {
    EBB_TRY(ebb_check_matrix(rows, "rows"));
    EBB_TRY(ebb_check_output(tokens, "tokens", rows, "rows"));
    EBB_TRY(ebb_check_indices(slot_rows, tokens->rows, topk, -1, rows->rows, "slot_rows"));
    row_job job = {
        .tokens = tokens, .rows = rows, .entry_rows = slot_rows, .topk = topk, .weights = weights};
    if (matrix_bytes(tokens) > 0) {
        for_each_token(sum_from_rows, job, tokens);
    }
    return EBB_OK;
}

static ebb_status clear_rows_without_slots(const ebb_moe_matrix *grad_rows,
                                           const int64_t *slot_rows, size_t slots) {
    bool *has_slot = calloc(grad_rows->rows + 1, sizeof *has_slot);
    if (!has_slot) {
        return ebb_out_of_memory("the list of rows in use");
    }
    size_t unused = grad_rows->rows;
    for (size_t slot = 0; slot < slots; slot++) {
        int64_t row = slot_rows[slot];
        if (row >= 0 && has_slot[row]) {
            free(has_slot);
            return ebb_fail(EBB_INVALID, "two slots share row %" PRId64, row);
        }
        if (row >= 0) {
            has_slot[row] = true;
            unused--;
        }
    }
    size_t unused_bytes = unused * row_bytes(grad_rows);
    size_t rows = unused_bytes ? grad_rows->rows : 0;
#pragma omp parallel for schedule(static) if (unused_bytes >= THREADED_BYTES)
    for (size_t row = 0; row < rows; row++) {
        if (!has_slot[row]) {
            memset(ebb_matrix_row(grad_rows, row), 0, row_bytes(grad_rows));
        }
    }
    free(has_slot);
    return EBB_OK;
}

ebb_status ebb_moe_unpermute_backward(const ebb_moe_matrix *grad_tokens, const ebb_moe_matrix *rows,
                                      const int64_t *slot_rows, const float *weights, size_t topk,
                                      const ebb_moe_matrix *grad_rows, float *grad_weights) {
    EBB_TRY(ebb_check_matrix(grad_tokens, "grad_tokens"));
    size_t tokens = grad_tokens->rows;
    if (grad_weights) {
        EBB_TRY(ebb_check_matrix_like(rows, "rows", grad_tokens, "grad_tokens"));
        EBB_TRY(ebb_check_indices(slot_rows, tokens, topk, -1, rows->rows, "slot_rows"));
    }
    if (grad_rows && grad_weights) {
        EBB_TRY(ebb_check_output(grad_rows, "grad_rows", rows, "rows"));
    }
    if (grad_rows) {
        EBB_TRY(ebb_check_output(grad_rows, "grad_rows", grad_tokens, "grad_tokens"));
        EBB_TRY(ebb_check_indices(slot_rows, tokens, topk, -1, grad_rows->rows, "slot_rows"));
        EBB_TRY(clear_rows_without_slots(grad_rows, slot_rows, tokens * topk));
    }
    row_job job = {.tokens = grad_tokens,
                   .rows = rows,
                   .grad_rows = grad_rows,
                   .entry_rows = slot_rows,
                   .topk = topk,
                   .weights = weights,
                   .grad_weights = grad_weights};
    if (grad_rows || grad_weights) {
        for_each_token(differentiate_slots, job, grad_rows);
    }
    return EBB_OK;
}
