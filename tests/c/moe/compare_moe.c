/* Every variant of the mixture-of-experts kernels gives the bits of the plain one, and the public
 * functions give the same bits with any number of threads. */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "comparing.h"
#include "moe/kernels.h"
#include "os/cpu.h"

#define GUARD_BYTES ((size_t)128)

static size_t random_below(size_t limit) {
    return random_bits() % limit;
}

/* Plain values, many ties, or those among limits, infinities and NaN. */
static float random_value(size_t kind) {
    static const float odd[] = {0.0F,  -0.0F,  INFINITY, -INFINITY, NAN,    -NAN,
                                88.9F, -88.9F, -103.5F,  65504.0F,  1e-40F, 3e38F};
    if (kind == 2 && random_below(24) == 0) {
        return odd[random_below(LENGTH_OF(odd))];
    }
    return kind == 1 ? (float)random_below(5) - 2 : (float)(drand48() * 16 - 8);
}

static void *allocate(size_t size_bytes) {
    size_bytes = ebb_round_up(size_bytes + GUARD_BYTES, EBB_MOE_VECTOR_BYTES);
    void *bytes = aligned_alloc(EBB_MOE_VECTOR_BYTES, size_bytes);
    require(bytes, "%zu bytes", size_bytes);
    return memset(bytes, 0x25, size_bytes);
}

static ebb_moe_matrix blank_matrix(ebb_dtype dtype, size_t rows, size_t columns, size_t gap) {
    void *data = allocate(rows * (columns + gap) * ebb_dtype_bytes(dtype));
    return (ebb_moe_matrix){data, dtype, rows, columns, columns + gap};
}

static ebb_moe_matrix random_matrix(ebb_dtype dtype, size_t rows, size_t columns, size_t kind) {
    ebb_moe_matrix matrix = blank_matrix(dtype, rows, columns, random_below(3));
    for (size_t i = 0; i < rows * matrix.row_stride; i++) {
        ebb_store_from_f32(matrix.data, dtype, i, random_value(kind));
    }
    return matrix;
}

static bool same_number(float a, float b) {
    return ebb_f32_bits(a) == ebb_f32_bits(b) || (isnan(a) && isnan(b));
}

/* The gaps between the rows and the guard bytes count too. */
static bool same_matrix(const ebb_moe_matrix *a, const ebb_moe_matrix *b) {
    size_t count = a->rows * a->row_stride + GUARD_BYTES / ebb_dtype_bytes(a->dtype);
    for (size_t i = 0; i < count; i++) {
        if (!same_number(ebb_load_as_f32(a->data, a->dtype, i),
                         ebb_load_as_f32(b->data, b->dtype, i))) {
            return false;
        }
    }
    return true;
}

static ebb_route_job random_job(void) {
    ebb_route_job job = {.score = (ebb_moe_score)random_below(3), .scale = 2.5F};
    size_t groups = 1 + random_below(6);
    size_t group_size = 1 + random_below(18);
    job.topk = 1 + random_below(ebb_min(groups * group_size, 12));
    if (random_below(2)) {
        job.num_groups = groups;
        job.group_topk = 1 + random_below(groups);
        job.topk = job.group_topk + random_below(job.group_topk * (group_size - 1) + 1);
    }
    job.logits = random_matrix((ebb_dtype)random_below(3), 1 + random_below(40),
                               groups * group_size, random_below(3));
    return job;
}

typedef struct routed {
    int64_t *choices;
    ebb_moe_matrix weights;
    ebb_moe_matrix grad_logits;
} routed;

static routed route_with(const ebb_moe_kernels *kernels, ebb_route_job job) {
    size_t tokens = job.logits.rows;
    routed result = {allocate(tokens * job.topk * sizeof(int64_t)),
                     blank_matrix(EBB_F32, tokens, job.topk, 0),
                     blank_matrix(job.logits.dtype, tokens, job.logits.columns, 1)};
    void *scratch = allocate(ebb_route_scratch_bytes(&job));
    job.choices = result.choices;
    job.weights = result.weights.data;
    job.grad_logits = result.grad_logits;
    kernels->route(&job, 0, tokens, scratch);
    kernels->route_backward(&job, 0, tokens, scratch);
    free(scratch);
    return result;
}

static void free_routed(routed *result) {
    free(result->choices);
    free(result->weights.data);
    free(result->grad_logits.data);
}

static void compare_routing(const ebb_moe_kernels *kernels, const char *name, int trial) {
    ebb_route_job job = random_job();
    size_t slots = job.logits.rows * job.topk;
    ebb_moe_matrix bias = random_matrix(EBB_F32, 1, job.logits.columns, random_below(2));
    ebb_moe_matrix grad_weights = random_matrix(EBB_F32, 1, slots, 0);
    uint8_t *kept = allocate(slots);
    for (size_t slot = 0; slot < slots; slot++) {
        kept[slot] = random_below(4) != 0;
    }
    job.expert_bias = job.score == EBB_MOE_SIGMOID && random_below(2) ? bias.data : NULL;
    job.grad_weights = grad_weights.data;
    job.kept = kept;

    routed wanted = route_with(&ebb_moe_plain, job);
    routed got = route_with(kernels, job);
    require(memcmp(got.choices, wanted.choices, slots * sizeof(int64_t) + GUARD_BYTES) == 0,
            "%s, trial %d", name, trial);
    require(same_matrix(&got.weights, &wanted.weights), "%s, trial %d", name, trial);
    require(same_matrix(&got.grad_logits, &wanted.grad_logits), "%s, trial %d", name, trial);
    free_routed(&wanted);
    free_routed(&got);
    free(kept);
    free(grad_weights.data);
    free(bias.data);
    free(job.logits.data);
}

enum {
    SOURCE_ROWS = 6,
    RESULT_ROWS = 4
};

/* Fills each row of `results` through another kernel, and returns a dot product. */
static float work_on_rows(const ebb_moe_kernels *kernels, const ebb_row_terms *terms,
                          const ebb_moe_matrix *results, bool stream) {
    const ebb_moe_matrix *source = terms->matrix;
    ebb_row_terms unweighted = {source, terms->rows, NULL, terms->count / 2, terms->count / 2};
    ebb_slot_job slot = {.gradient = ebb_matrix_row(source, 0),
                         .row = ebb_matrix_row(source, 1),
                         .grad_row = ebb_matrix_row(results, 3),
                         .weight = 0.3F,
                         .dtype = source->dtype,
                         .columns = source->columns,
                         .next_row = source->data};
    kernels->sum(ebb_matrix_row(results, 0), terms, stream);
    kernels->sum(ebb_matrix_row(results, 1), &unweighted, stream);
    kernels->copy(ebb_matrix_row(results, 2), ebb_matrix_row(source, 2),
                  source->columns * ebb_dtype_bytes(source->dtype), stream);
    float dot = kernels->slot_backward(&slot, stream);
    slot.grad_row = NULL;
    require(same_number(dot, kernels->slot_backward(&slot, stream)), "without grad_row");
    return dot;
}

static void compare_rows(const ebb_moe_kernels *kernels, const char *name, size_t columns) {
    for (size_t variation = 0; variation < 12; variation++) {
        ebb_dtype dtype = (ebb_dtype)(variation % 3);
        bool stream = variation / 3 % 2;
        size_t gap = variation / 6 ? 1 : ebb_round_up(columns, 32) - columns;
        ebb_moe_matrix source = random_matrix(dtype, SOURCE_ROWS, columns, 2 * random_below(2));
        int64_t rows[8];
        float weights[8];
        ebb_row_terms terms = {&source, rows, weights, random_below(LENGTH_OF(rows) + 1), 0};
        for (size_t i = 0; i < terms.count; i++) {
            rows[i] = (int64_t)random_below(SOURCE_ROWS + 1) - 1;
            weights[i] = random_value(0);
        }
        ebb_moe_matrix wanted = blank_matrix(dtype, RESULT_ROWS, columns, gap);
        ebb_moe_matrix got = blank_matrix(dtype, RESULT_ROWS, columns, gap);
        float wanted_dot = work_on_rows(&ebb_moe_plain, &terms, &wanted, stream);
        float got_dot = work_on_rows(kernels, &terms, &got, stream);
        require(same_number(got_dot, wanted_dot) && same_matrix(&got, &wanted),
                "%s, %zu columns, variation %zu", name, columns, variation);
        free(got.data);
        free(wanted.data);
        free(source.data);
    }
}

enum {
    TOKENS = 1003,
    EXPERTS = 64,
    TOPK = 3,
    WIDTH = 70,
    SLOTS = TOKENS * TOPK
};

typedef struct whole_pass {
    int64_t indices[SLOTS], slot_rows[SLOTS], row_tokens[2 * SLOTS];
    int64_t counts[EXPERTS], rows_per_expert[EXPERTS];
    uint8_t kept[SLOTS];
    float weights[SLOTS], grad_weights[SLOTS], grad_logits[TOKENS * EXPERTS];
    float rows[2 * SLOTS * WIDTH], output[TOKENS * WIDTH];
    float grad_rows[2 * SLOTS * WIDTH], grad_tokens[TOKENS * WIDTH];
} whole_pass;

static ebb_moe_matrix dense(float *data, size_t rows, size_t columns) {
    return (ebb_moe_matrix){data, EBB_F32, rows, columns, columns};
}

static whole_pass *run_whole_pass(const ebb_moe_matrix *logits, const ebb_moe_matrix *tokens,
                                  int threads) {
    use_threads(threads);
    whole_pass *p = allocate(sizeof *p);
    ebb_moe_router router = {
        sizeof router,       EXPERTS, TOPK, .scaling_factor = 1, .capacity_factor = 1,
        .pad_to_capacity = 1};
    ebb_moe_routing routing = {sizeof routing, p->indices,         p->weights, p->kept,
                               p->counts,      p->rows_per_expert, NULL};
    require(!ebb_moe_route(&router, logits, &routing), "%s", ebb_last_error());
    size_t count = EXPERTS * (size_t)p->rows_per_expert[0];
    ebb_moe_layout layout = {sizeof layout, TOKENS,        EXPERTS,     TOPK,
                             count,         p->row_tokens, p->slot_rows};
    ebb_moe_matrix rows = dense(p->rows, count, WIDTH);
    ebb_moe_matrix grad_rows = dense(p->grad_rows, count, WIDTH);
    ebb_moe_matrix output = dense(p->output, TOKENS, WIDTH);
    ebb_moe_matrix grad_tokens = dense(p->grad_tokens, TOKENS, WIDTH);
    ebb_moe_matrix grad_logits = dense(p->grad_logits, TOKENS, EXPERTS);
    bool failed = ebb_moe_sort(&routing, &layout) ||
                  ebb_moe_permute(tokens, p->row_tokens, &rows) ||
                  ebb_moe_unpermute(&rows, p->slot_rows, p->weights, TOPK, &output) ||
                  ebb_moe_unpermute_backward(&output, &rows, p->slot_rows, p->weights, TOPK,
                                             &grad_rows, p->grad_weights) ||
                  ebb_moe_permute_backward(&grad_rows, p->row_tokens, &grad_tokens) ||
                  ebb_moe_route_backward(&router, logits, &routing, p->grad_weights, &grad_logits);
    require(!failed, "%s", ebb_last_error());
    return p;
}

static void compare_thread_counts(void) {
    ebb_moe_matrix logits = random_matrix(EBB_F32, TOKENS, EXPERTS, 0);
    ebb_moe_matrix tokens = random_matrix(EBB_F32, TOKENS, WIDTH, 0);
    void *wanted = run_whole_pass(&logits, &tokens, 1);
    for (int threads = 2; threads <= 7; threads++) {
        void *got = run_whole_pass(&logits, &tokens, threads);
        require(memcmp(got, wanted, sizeof(whole_pass)) == 0, "%d threads", threads);
        free(got);
    }
    free(wanted);
    free(tokens.data);
    free(logits.data);
}

int main(void) {
    static const size_t widths[] = {1,  3,  4,  5,  7,  8,   9,   15,  16,  17,  31,
                                    32, 33, 63, 64, 65, 255, 256, 257, 512, 1093};
    srand48(1);
    for (ebb_isa isa = EBB_ISA_PLAIN + 1; isa < EBB_ISA_COUNT; isa++) {
        const char *name = ebb_isa_name(isa);
        if (!ebb_os_has_isa(isa)) {
            printf("MoE, %s: skipped, not on this processor\n", name);
            continue;
        }
        require(ebb_moe_kernels_for(isa) != &ebb_moe_plain, "%s", name);
        for (int trial = 0; trial < 1500; trial++) {
            compare_routing(ebb_moe_kernels_for(isa), name, trial);
        }
        for (size_t i = 0; i < LENGTH_OF(widths); i++) {
            compare_rows(ebb_moe_kernels_for(isa), name, widths[i]);
        }
        printf("MoE, %s: same bits\n", name);
    }
    compare_thread_counts();
    return 0;
}
