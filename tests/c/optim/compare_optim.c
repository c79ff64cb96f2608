/* Every variant of the optimizer's kernels gives the bits of the plain one. */
#include <math.h>
#include <string.h>

#include "base/crc32c.h"
#include "base/half.h"
#include "base/numbers.h"
#include "comparing.h"
#include "optim/kernels.h"

#define GUARD_BYTES ((size_t)128)

static const size_t lengths[] = {0,  1,  3,  4,  5,  7,  8,  9,   15,    16,    17,
                                 31, 32, 33, 63, 64, 65, 97, 999, 16384, 16385, 65536 + 41};

static const struct {
    ebb_dtype parameter, gradient;
} types[] = {{EBB_F32, EBB_F32},
             {EBB_BF16, EBB_BF16},
             {EBB_BF16, EBB_F32},
             {EBB_F16, EBB_F16},
             {EBB_F16, EBB_F32}};

enum {
    PARAMETER,
    GRADIENT,
    EXP_AVG,
    EXP_AVG_SQ,
    MAX_EXP_AVG_SQ,
    MASTER,
    ARRAYS
};

/* All arrays lie in one buffer between guard bytes, so comparing buffers checks those too. */
typedef struct problem {
    ebb_adamw_options options;
    size_t count;
    bool amsgrad;
    ebb_dtype dtypes[ARRAYS];
    size_t offsets[ARRAYS];
    size_t size_bytes;
    char *bytes;
} problem;

/* Of every result of the plain kernels. Stored runs depend on these bits, on every machine. */
static uint32_t digest;
#define EXPECTED_DIGEST 0x7bbcc9b2U

/* Mostly ordinary values, among denormals, ties, limits, infinities and NaN of any payload. */
static float random_value(void) {
    static const uint32_t edges[] = {0,          1,          0x007fffff, 0x00800000, 0x33000000,
                                     0x33000001, 0x387fc000, 0x3f808000, 0x3f818000, 0x3f801000,
                                     0x3f803000, 0x477fefff, 0x477ff000, 0x7f7fffff, 0x7f800000,
                                     0x7f800001, 0x7fc00000, 0x7fffffff};
    uint32_t bits = random_bits();
    switch (random_bits() >> 28) {
    case 0:
        return ebb_f32_from_bits(bits);
    case 1:
        return ebb_f32_from_bits((bits & 0x80000000) | edges[(bits >> 8) % LENGTH_OF(edges)]);
    default:
        return (float)(int32_t)bits * 0x1p-31F;
    }
}

static void *element(const problem *p, char *bytes, int array, size_t index) {
    return bytes + p->offsets[array] + index * ebb_dtype_bytes(p->dtypes[array]);
}

static void fill(problem *p) {
    memset(p->bytes, 0xa5, p->size_bytes);
    for (size_t i = 0; i < p->count; i++) {
        float weight = random_value();
        for (int array = 0; array < ARRAYS; array++) {
            float value = random_value();
            if (array == PARAMETER || (array == MASTER && random_bits() >> 30)) {
                value = weight;
            } else if (array == EXP_AVG_SQ || array == MAX_EXP_AVG_SQ) {
                value = fabsf(value);
            }
            ebb_store_from_f32(element(p, p->bytes, array, i), p->dtypes[array], 0, value);
        }
        if (random_bits() >> 28 == 0) { /* any pattern, such as a signalling NaN of 16 bits */
            uint32_t bits = random_bits();
            memcpy(element(p, p->bytes, PARAMETER, i), &bits,
                   ebb_dtype_bytes(p->dtypes[PARAMETER]));
        }
    }
}

static problem make_problem(size_t count, size_t type, bool amsgrad) {
    problem p = {.options = {sizeof p.options, 1e-2, 0.9, 0.999, 1e-8, 0.1, 0.37, 1, 0, 0},
                 .count = count,
                 .amsgrad = amsgrad,
                 .dtypes = {types[type].parameter, types[type].gradient}};
    p.options.step += random_bits() >> 24;
    p.options.beta1 = random_bits() >> 30 ? 0.9 : 0.3;
    p.options.maximize = random_bits() >> 31;
    if (random_bits() >> 30 == 0) { /* the edge values then reach the final rounding unchanged */
        p.options.lr = 0;
    }
    for (int array = 0; array < ARRAYS; array++) {
        size_t element_bytes = ebb_dtype_bytes(p.dtypes[array]);
        p.offsets[array] = p.size_bytes + GUARD_BYTES + (random_bits() >> 27) * element_bytes;
        p.size_bytes = ebb_round_up(p.offsets[array] + count * element_bytes + GUARD_BYTES, 64);
    }
    p.bytes = malloc(p.size_bytes);
    require(p.bytes, "out of memory");
    fill(&p);
    return p;
}

static void update_range(ebb_isa isa, const problem *p, char *bytes, size_t begin, size_t end) {
    ebb_adamw_arrays arrays = {
        .struct_size = sizeof arrays,
        .count = end - begin,
        .dtype = p->dtypes[PARAMETER],
        .gradient_dtype = p->dtypes[GRADIENT],
        .parameter = element(p, bytes, PARAMETER, begin),
        .gradient = element(p, bytes, GRADIENT, begin),
        .exp_avg = element(p, bytes, EXP_AVG, begin),
        .exp_avg_sq = element(p, bytes, EXP_AVG_SQ, begin),
        .max_exp_avg_sq = p->amsgrad ? element(p, bytes, MAX_EXP_AVG_SQ, begin) : NULL,
        .master = p->dtypes[PARAMETER] != EBB_F32 ? element(p, bytes, MASTER, begin) : NULL};
    require(ebb_adamw_update_on(isa, &p->options, &arrays) == EBB_OK, "%s", ebb_last_error());
}

/* A copy of the problem's buffer, updated in two calls. */
static char *updated(ebb_isa isa, const problem *p, size_t cut) {
    char *bytes = malloc(p->size_bytes);
    require(bytes, "out of memory");
    memcpy(bytes, p->bytes, p->size_bytes);
    update_range(isa, p, bytes, 0, cut);
    update_range(isa, p, bytes, cut, p->count);
    return bytes;
}

static void compare_updates(const problem *p) {
    use_threads(1);
    char *wanted = updated(EBB_ISA_PLAIN, p, 0);
    digest = ebb_crc32c(digest, wanted, p->size_bytes);
    size_t cuts[] = {0, random_bits() % (p->count + 1)};
    for (ebb_isa isa = 0; isa < EBB_ISA_COUNT; isa++) {
        for (size_t c = 0; c < LENGTH_OF(cuts) && ebb_os_has_isa(isa); c++) {
            use_threads(2 + (int)c);
            char *got = updated(isa, p, cuts[c]);
            require(memcmp(got, wanted, p->size_bytes) == 0,
                    "%s, %zu elements cut at %zu, types %d and %d", ebb_isa_name(isa), p->count,
                    cuts[c], p->dtypes[PARAMETER], p->dtypes[GRADIENT]);
            free(got);
        }
    }
    free(wanted);
}

/* Scaling in place and then updating gives the bits of one update with `round_gradient`. */
static void compare_scaling(problem p) {
    double factor = p.options.gradient_scale;
    p.options.round_gradient = 1;
    char *wanted = updated(EBB_ISA_PLAIN, &p, 0);
    require(ebb_scale_on(EBB_ISA_PLAIN, element(&p, wanted, GRADIENT, 0), p.dtypes[GRADIENT],
                         p.count, factor) == EBB_OK,
            "%s", ebb_last_error());
    for (int run = 0; run < 2 * EBB_ISA_COUNT; run++) {
        ebb_isa isa = run / 2;
        bool scales_first = run % 2;
        if (!ebb_os_has_isa(isa)) {
            continue;
        }
        char *got = memcpy(malloc(p.size_bytes), p.bytes, p.size_bytes);
        p.options.gradient_scale = scales_first ? 1 : factor;
        update_range(isa, &p, got, 0, scales_first ? 0 : p.count);
        (void)ebb_scale_on(isa, element(&p, got, GRADIENT, 0), p.dtypes[GRADIENT], p.count, factor);
        update_range(isa, &p, got, 0, scales_first ? p.count : 0);
        require(memcmp(got, wanted, p.size_bytes) == 0, "%s, scaling %zu elements of type %d",
                ebb_isa_name(isa), p.count, p.dtypes[GRADIENT]);
        free(got);
    }
    free(wanted);
}

/* With `wild`, nearly every long sum is infinite or NaN. Without, the order of adding shows. */
static void compare_sums(size_t count, ebb_dtype dtype, bool wild) {
    size_t element_bytes = ebb_dtype_bytes(dtype);
    char *buffer = malloc((1 + count) * element_bytes);
    require(buffer, "out of memory");
    char *values = buffer + element_bytes;
    for (size_t i = 0; i < count; i++) {
        float value = random_value();
        ebb_store_from_f32(values, dtype, i, wild || fabsf(value) < 1e3F ? value : 1e-3F);
    }
    union {
        double sums[5];
        unsigned char bytes[5 * sizeof(double)];
    } wanted, got;
    use_threads(1);
    memset(&wanted, 0xa5, sizeof wanted);
    require(ebb_sum_squares_on(EBB_ISA_PLAIN, values, dtype, count, wanted.sums) == EBB_OK, "sums");
    digest = ebb_crc32c(digest, &wanted, sizeof wanted);
    use_threads(3);
    for (ebb_isa isa = 0; isa < EBB_ISA_COUNT; isa++) {
        if (ebb_os_has_isa(isa)) {
            memset(&got, 0xa5, sizeof got);
            require(ebb_sum_squares_on(isa, values, dtype, count, got.sums) == EBB_OK &&
                        memcmp(got.bytes, wanted.bytes, sizeof got.bytes) == 0,
                    "%s, %zu elements of type %d", ebb_isa_name(isa), count, dtype);
        }
    }
    free(buffer);
}

int main(void) {
    srand48(1);
    for (size_t n = 0; n < LENGTH_OF(lengths); n++) {
        for (size_t variation = 0; variation < 2 * LENGTH_OF(types); variation++) {
            problem p = make_problem(lengths[n], variation / 2, variation % 2);
            compare_updates(&p);
            compare_scaling(p);
            free(p.bytes);
        }
        for (ebb_dtype dtype = EBB_F32; dtype <= EBB_F16; dtype++) {
            compare_sums(lengths[n], dtype, true);
            compare_sums(3 * lengths[n], dtype, false);
        }
    }
    require(digest == EXPECTED_DIGEST, "the plain kernels now give %#x", digest);
    for (ebb_isa isa = 0; isa < EBB_ISA_COUNT; isa++) {
        printf("AdamW, %s: %s\n", ebb_isa_name(isa),
               ebb_os_has_isa(isa) ? "same bits" : "skipped, not on this processor");
    }
    return 0;
}
