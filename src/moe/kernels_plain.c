/* The reference: one token and one element at a time. The other variants give the same bits. */
#include <string.h>

#include "moe/arithmetic.h"
#include "moe/kernels.h"

typedef struct workspace {
    float *scores;       /* [E] */
    int32_t *keys;       /* [E] */
    int32_t *group_keys; /* [groups] */
    int32_t *best_keys;  /* [k] */
    int32_t *best;       /* [k] */
    float *chosen;       /* [k] */
} workspace;

static workspace divide_scratch(const ebb_route_job *job, void *scratch) {
    workspace space = {.scores = scratch};
    space.keys = (int32_t *)(space.scores + job->logits.columns);
    space.group_keys = space.keys + job->logits.columns;
    space.best_keys = space.group_keys + job->num_groups;
    space.best = space.best_keys + job->topk;
    space.chosen = (float *)(space.best + job->topk);
    return space;
}

static void softmax(float *values, size_t count) {
    float largest = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        largest = values[i] > largest ? values[i] : largest;
    }
    float total = 0;
    for (size_t i = 0; i < count; i++) {
        values[i] = ebb_exp(values[i] - largest);
        total += values[i];
    }
    for (size_t i = 0; i < count; i++) {
        values[i] /= total;
    }
}

static float sigmoid_total(const float *chosen, size_t topk) {
    float total = 0;
    for (size_t j = 0; j < topk; j++) {
        total += chosen[j];
    }
    return total + EBB_MOE_SIGMOID_EPSILON;
}

static void compute_scores(const ebb_route_job *job, size_t token, float *scores) {
    const char *row = ebb_matrix_row(&job->logits, token);
    for (size_t e = 0; e < job->logits.columns; e++) {
        float logit = ebb_load_as_f32(row, job->logits.dtype, e);
        scores[e] = job->score == EBB_MOE_SIGMOID ? ebb_sigmoid(logit) : logit;
    }
    if (job->score == EBB_MOE_PRE_SOFTMAX) {
        softmax(scores, job->logits.columns);
    }
}

/* Leaves the greatest `wanted` keys and their places in the workspace, greatest first. */
static void select_best(const int32_t *keys, size_t count, size_t wanted, const workspace *space) {
    for (size_t j = 0; j < wanted; j++) {
        space->best_keys[j] = EBB_KEY_EXCLUDED;
        space->best[j] = 0;
    }
    for (size_t i = 0; i < count; i++) {
        for (size_t j = wanted; j-- > 0 && keys[i] > space->best_keys[j];) {
            if (j + 1 < wanted) {
                space->best_keys[j + 1] = space->best_keys[j];
                space->best[j + 1] = space->best[j];
            }
            space->best_keys[j] = keys[i];
            space->best[j] = (int32_t)i;
        }
    }
}

static void exclude_weak_groups(const ebb_route_job *job, const workspace *space) {
    size_t group_size = job->logits.columns / job->num_groups;
    size_t summed = job->topk / job->group_topk;
    for (size_t g = 0; g < job->num_groups; g++) {
        select_best(space->keys + g * group_size, group_size, summed, space);
        float total = 0;
        for (size_t j = 0; j < summed; j++) {
            total += ebb_key_score(space->best_keys[j]);
        }
        space->group_keys[g] = ebb_rank_key(total);
    }
    select_best(space->group_keys, job->num_groups, job->group_topk, space);
    for (size_t g = 0; g < job->num_groups; g++) {
        bool takes_part = false;
        for (size_t j = 0; j < job->group_topk; j++) {
            takes_part |= space->best[j] == (int32_t)g;
        }
        for (size_t e = g * group_size; !takes_part && e < (g + 1) * group_size; e++) {
            space->keys[e] = EBB_KEY_EXCLUDED;
        }
    }
}

static void choose_experts(const ebb_route_job *job, const workspace *space) {
    for (size_t e = 0; e < job->logits.columns; e++) {
        float bias = job->expert_bias ? job->expert_bias[e] : 0;
        space->keys[e] = ebb_rank_key(space->scores[e] + bias);
    }
    if (job->num_groups) {
        exclude_weak_groups(job, space);
    }
    select_best(space->keys, job->logits.columns, job->topk, space);
}

static void normalise(const ebb_route_job *job, float *chosen) {
    if (job->score == EBB_MOE_SOFTMAX) {
        softmax(chosen, job->topk);
    } else if (job->score == EBB_MOE_SIGMOID && job->topk > 1) {
        float total = sigmoid_total(chosen, job->topk);
        for (size_t j = 0; j < job->topk; j++) {
            chosen[j] /= total;
        }
    }
}

static void route(const ebb_route_job *job, size_t first, size_t end, void *scratch) {
    workspace space = divide_scratch(job, scratch);
    for (size_t token = first; token < end; token++) {
        compute_scores(job, token, space.scores);
        choose_experts(job, &space);
        for (size_t j = 0; j < job->topk; j++) {
            space.chosen[j] = space.scores[space.best[j]];
        }
        normalise(job, space.chosen);
        for (size_t j = 0; j < job->topk; j++) {
            job->choices[token * job->topk + j] = space.best[j];
            job->weights[token * job->topk + j] = space.chosen[j] * job->scale;
        }
    }
}

static float slot_gradient(const ebb_route_job *job, size_t slot) {
    return (job->kept[slot] ? job->grad_weights[slot] : 0) * job->scale;
}

static void differentiate_token(const ebb_route_job *job, size_t token, const workspace *space) {
    size_t topk = job->topk;
    const int64_t *choices = job->choices + token * topk;
    compute_scores(job, token, space->scores);
    for (size_t j = 0; j < topk; j++) {
        space->chosen[j] = space->scores[choices[j]];
    }
    float total = sigmoid_total(space->chosen, topk);
    normalise(job, space->chosen);
    float mean = 0;
    for (size_t j = 0; j < topk; j++) {
        mean += space->chosen[j] * slot_gradient(job, token * topk + j);
    }

    char *row = ebb_matrix_row(&job->grad_logits, token);
    for (size_t e = 0; e < job->logits.columns; e++) {
        float unchosen = job->score == EBB_MOE_PRE_SOFTMAX ? space->scores[e] * -mean : 0;
        ebb_store_from_f32(row, job->grad_logits.dtype, e, unchosen);
    }
    for (size_t j = 0; j < topk; j++) {
        float gradient = slot_gradient(job, token * topk + j);
        if (job->score == EBB_MOE_SIGMOID) {
            float s = space->scores[choices[j]];
            gradient = (topk > 1 ? (gradient - mean) / total : gradient) * (1.0F - s) * s;
        } else {
            gradient = space->chosen[j] * (gradient - mean);
        }
        ebb_store_from_f32(row, job->grad_logits.dtype, (size_t)choices[j], gradient);
    }
}

static void route_backward(const ebb_route_job *job, size_t first, size_t end, void *scratch) {
    workspace space = divide_scratch(job, scratch);
    for (size_t token = first; token < end; token++) {
        differentiate_token(job, token, &space);
    }
}

void ebb_moe_sum_from(void *to, const ebb_row_terms *terms, size_t first) {
    const ebb_moe_matrix *matrix = terms->matrix;
    for (size_t column = first; column < matrix->columns; column++) {
        float total = 0;
        for (size_t i = 0; i < terms->count; i++) {
            if (terms->rows[i] >= 0) {
                const char *row = ebb_matrix_row(matrix, (size_t)terms->rows[i]);
                float weight = terms->weights ? terms->weights[i] : 1;
                total += weight * ebb_load_as_f32(row, matrix->dtype, column);
            }
        }
        ebb_store_from_f32(to, matrix->dtype, column, total);
    }
}

float ebb_moe_slot_backward_from(const ebb_slot_job *job, size_t first, float sums[EBB_MOE_LANES]) {
    for (size_t i = first; i < job->columns; i++) {
        float gradient = ebb_load_as_f32(job->gradient, job->dtype, i);
        sums[i % EBB_MOE_LANES] += gradient * ebb_load_as_f32(job->row, job->dtype, i);
        if (job->grad_row) {
            ebb_store_from_f32(job->grad_row, job->dtype, i, job->weight * gradient);
        }
    }
    float total = 0;
    for (size_t lane = 0; lane < EBB_MOE_LANES; lane++) {
        total += sums[lane];
    }
    return total;
}

static void copy(void *to, const void *from, size_t size_bytes, bool stream) {
    (void)stream;
    memcpy(to, from, size_bytes);
}

static void sum(void *to, const ebb_row_terms *terms, bool stream) {
    (void)stream;
    ebb_moe_sum_from(to, terms, 0);
}

static float slot_backward(const ebb_slot_job *job, bool stream) {
    (void)stream;
    float sums[EBB_MOE_LANES] = {0};
    return ebb_moe_slot_backward_from(job, 0, sums);
}

const ebb_moe_kernels ebb_moe_plain = {route, route_backward, copy, sum, slot_backward};
