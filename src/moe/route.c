/* Routing: checks the call, and shares the tokens out among the threads. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/options.h"
#include "moe/capacity.h"
#include "moe/checks.h"
#include "moe/kernels.h"
#include "os/thread.h"

/* Less than this is not worth waking a thread for. */
#define LOGITS_PER_THREAD 8192

static ebb_status check_groups(const ebb_moe_router *router) {
    int64_t groups = router->num_groups;
    int64_t chosen = router->group_topk;
    if (groups < 1 || router->num_experts % groups != 0) {
        return ebb_fail(EBB_INVALID,
                        "num_groups is %" PRId64 ", which does not divide the %" PRId64 " experts",
                        groups, router->num_experts);
    }
    if (chosen < 1 || chosen > groups) {
        return ebb_fail(EBB_INVALID,
                        "group_topk is %" PRId64 ", outside 1..num_groups (%" PRId64 ")", chosen,
                        groups);
    }
    if (router->topk < chosen) {
        return ebb_fail(EBB_INVALID, "topk (%" PRId64 ") is less than group_topk (%" PRId64 ")",
                        router->topk, chosen);
    }
    int64_t candidates = router->num_experts / groups * chosen;
    if (router->topk > candidates) {
        return ebb_fail(EBB_INVALID,
                        "topk is %" PRId64 ", but the chosen groups hold only %" PRId64 " experts",
                        router->topk, candidates);
    }
    return EBB_OK;
}

static ebb_status check_capacity(const ebb_moe_router *router) {
    if (router->capacity_factor < 0 || isnan(router->capacity_factor)) {
        return ebb_fail(EBB_INVALID, "capacity_factor must be positive, not %g",
                        router->capacity_factor);
    }
    if (router->pad_to_capacity && router->capacity_factor == 0) {
        return ebb_fail(EBB_INVALID, "pad_to_capacity needs a capacity_factor");
    }
    if ((unsigned)router->drop_policy > EBB_MOE_KEEP_EARLIEST) {
        return ebb_fail(EBB_INVALID, "unknown drop_policy %d", (int)router->drop_policy);
    }
    return EBB_OK;
}

static ebb_status read_router(ebb_moe_router *router, const ebb_moe_router *theirs) {
    EBB_TRY(ebb_options_copy(router, sizeof *router, theirs, "ebb_moe_router"));
    if (router->num_experts > INT32_MAX) {
        return ebb_fail(EBB_INVALID, "%" PRId64 " experts are too many", router->num_experts);
    }
    if (router->topk < 1 || router->topk > router->num_experts) {
        return ebb_fail(EBB_INVALID,
                        "topk is %" PRId64 ", outside 1..the number of experts (%" PRId64 ")",
                        router->topk, router->num_experts);
    }
    if ((unsigned)router->score > EBB_MOE_SIGMOID) {
        return ebb_fail(EBB_INVALID, "unknown score function %d", (int)router->score);
    }
    if (router->expert_bias && router->score != EBB_MOE_SIGMOID) {
        return ebb_fail(EBB_INVALID, "expert_bias works with the sigmoid only, not with softmax");
    }
    if (!isfinite(router->scaling_factor)) {
        return ebb_fail(EBB_INVALID, "scaling_factor must be finite, not %g",
                        router->scaling_factor);
    }
    EBB_TRY(check_capacity(router));
    return router->num_groups || router->group_topk ? check_groups(router) : EBB_OK;
}

ebb_status ebb_moe_check_router(const ebb_moe_router *router) {
    ebb_moe_router ours;
    return read_router(&ours, router);
}

/* What forward and backward have in common. */
static ebb_status read_call(ebb_moe_router *router, ebb_moe_routing *routing, ebb_route_job *job,
                            const ebb_moe_router *their_router, const ebb_moe_matrix *logits,
                            const ebb_moe_routing *their_routing) {
    EBB_TRY(read_router(router, their_router));
    EBB_TRY(ebb_options_copy(routing, sizeof *routing, their_routing, "ebb_moe_routing"));
    EBB_TRY(ebb_check_matrix(logits, "logits"));
    if (logits->columns != (size_t)router->num_experts) {
        return ebb_fail(EBB_INVALID, "logits has %zu columns, but there are %" PRId64 " experts",
                        logits->columns, router->num_experts);
    }
    *job = (ebb_route_job){.logits = *logits,
                           .score = router->score,
                           .topk = (size_t)router->topk,
                           .num_groups = (size_t)router->num_groups,
                           .group_topk = (size_t)router->group_topk,
                           .expert_bias = router->expert_bias,
                           .scale = (float)router->scaling_factor,
                           .choices = router->fix_router ? routing->choices : routing->indices,
                           .weights = routing->weights,
                           .kept = routing->kept};
    EBB_TRY(ebb_check_array(job->choices, logits->rows, job->topk,
                            router->fix_router ? "choices" : "indices"));
    return ebb_check_array(job->kept, logits->rows, job->topk, "kept");
}

static size_t count_threads(const ebb_route_job *job) {
    size_t useful = job->logits.rows * job->logits.columns / LOGITS_PER_THREAD;
    return ebb_max(1, ebb_min(useful, (size_t)omp_get_max_threads()));
}

static void *allocate_scratch(const ebb_route_job *job, size_t threads, size_t least_bytes) {
    size_t size_bytes = ebb_max(threads * ebb_route_scratch_bytes(job), least_bytes);
    return aligned_alloc(EBB_MOE_VECTOR_BYTES, ebb_round_up(size_bytes, EBB_MOE_VECTOR_BYTES));
}

static void run(ebb_route_kernel *kernel, const ebb_route_job *job, size_t threads, char *scratch) {
    size_t tokens = job->logits.rows;
    size_t share = ebb_round_up(ebb_divide_up(tokens, threads), EBB_MOE_LANES);
#pragma omp parallel for schedule(static) if (threads > 1)
    for (size_t part = 0; part < threads; part++) {
        kernel(job, part * share, ebb_min((part + 1) * share, tokens),
               scratch + part * ebb_route_scratch_bytes(job));
    }
}

static void assign_in_turn(int64_t *indices, size_t slots, int64_t experts) {
    int64_t expert = 0;
    for (size_t slot = 0; slot < slots; slot++) {
        indices[slot] = expert;
        expert = expert + 1 < experts ? expert + 1 : 0;
    }
}

static void count_slots(const int64_t *indices, size_t slots, int64_t *counts, size_t experts) {
    memset(counts, 0, experts * sizeof *counts);
    for (size_t slot = 0; slot < slots; slot++) {
        counts[indices[slot]]++;
    }
}

ebb_status ebb_moe_route(const ebb_moe_router *router, const ebb_moe_matrix *logits,
                         const ebb_moe_routing *routing) {
    ebb_moe_router options;
    ebb_moe_routing arrays;
    ebb_route_job job;
    EBB_TRY(read_call(&options, &arrays, &job, router, logits, routing));
    size_t tokens = logits->rows;
    EBB_TRY(ebb_check_array(arrays.indices, tokens, job.topk, "indices"));
    EBB_TRY(ebb_check_array(arrays.weights, tokens, job.topk, "weights"));
    EBB_TRY(ebb_check_array(arrays.counts, 1, logits->columns, "counts"));
    EBB_TRY(ebb_check_array(arrays.rows_per_expert, 1, logits->columns, "rows_per_expert"));

    size_t threads = count_threads(&job);
    void *scratch = allocate_scratch(&job, threads, ebb_moe_drop_scratch_bytes(&options, tokens));
    if (!scratch) {
        return ebb_out_of_memory("routing");
    }
    run(ebb_moe_kernels_for(ebb_os_best_isa())->route, &job, threads, scratch);
    if (options.fix_router) {
        assign_in_turn(arrays.indices, tokens * job.topk, options.num_experts);
    }
    count_slots(arrays.indices, tokens * job.topk, arrays.counts, logits->columns);
    ebb_moe_drop_excess(&options, tokens, &arrays, scratch);
    free(scratch);
    return EBB_OK;
}

ebb_status ebb_moe_route_backward(const ebb_moe_router *router, const ebb_moe_matrix *logits,
                                  const ebb_moe_routing *routing, const float *grad_weights,
                                  const ebb_moe_matrix *grad_logits) {
    ebb_moe_router options;
    ebb_moe_routing arrays;
    ebb_route_job job;
    EBB_TRY(read_call(&options, &arrays, &job, router, logits, routing));
    EBB_TRY(ebb_check_indices(job.choices, logits->rows, job.topk, 0, logits->columns, "indices"));
    EBB_TRY(ebb_check_array(grad_weights, logits->rows, job.topk, "grad_weights"));
    EBB_TRY(ebb_check_output(grad_logits, "grad_logits", logits, "logits"));
    if (grad_logits->rows != logits->rows) {
        return ebb_fail(EBB_INVALID, "grad_logits has %zu rows, but logits has %zu",
                        grad_logits->rows, logits->rows);
    }
    job.grad_weights = grad_weights;
    job.grad_logits = *grad_logits;

    size_t threads = count_threads(&job);
    void *scratch = allocate_scratch(&job, threads, 0);
    if (!scratch) {
        return ebb_out_of_memory("the gradient of routing");
    }
    run(ebb_moe_kernels_for(ebb_os_best_isa())->route_backward, &job, threads, scratch);
    free(scratch);
    return EBB_OK;
}
