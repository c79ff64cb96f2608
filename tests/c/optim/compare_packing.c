/* Packed state: a master weight loses no bit, codes lose little, and the variants agree. */
#include <math.h>
#include <string.h>

#include "base/crc32c.h"
#include "base/half.h"
#include "comparing.h"
#include "optim/kernels.h"

enum {
    MOST = 16384 + 3 * EBB_STATE_GROUP,
    GROUPS = MOST / EBB_STATE_GROUP
};

static const size_t lengths[] = {1, 7, 31, 32, 33, 64, 255, 256, 257, 999, MOST - 5};

/* What lies past the count must not change either. */
typedef struct state {
    float gradient[MOST], exp_avg[MOST], exp_avg_sq[MOST], master[MOST], scales[2 * GROUPS];
    uint16_t parameter[MOST];
    int16_t low[MOST];
    int8_t codes[MOST];
    uint8_t square_codes[MOST], ties[GROUPS + 1];
} state;

static state start, wanted, got;

typedef enum form {
    WIDE = 1,
    LOW = 2,
    TIES = 4,
    CODES = 8
} form;

/* Of the plain kernels' codes. Stored runs depend on these bits, on every machine. */
static uint32_t digest;
#define EXPECTED_DIGEST 0xe9761253U

static ebb_adamw_arrays arrays_of(state *s, unsigned forms, size_t begin, size_t end) {
    bool has_moments = forms & WIDE || !(forms & CODES);
    size_t group = begin / EBB_STATE_GROUP;
    return (ebb_adamw_arrays){.struct_size = sizeof(ebb_adamw_arrays),
                              .count = end - begin,
                              .dtype = EBB_BF16,
                              .parameter = s->parameter + begin,
                              .gradient = s->gradient + begin,
                              .exp_avg = has_moments ? s->exp_avg + begin : NULL,
                              .exp_avg_sq = has_moments ? s->exp_avg_sq + begin : NULL,
                              .master = forms & WIDE || !(forms & LOW) ? s->master + begin : NULL,
                              .master_low = forms & LOW ? s->low + begin : NULL,
                              .master_ties = forms & TIES ? s->ties + group : NULL,
                              .exp_avg_codes = forms & CODES ? s->codes + begin : NULL,
                              .exp_avg_sq_codes = forms & CODES ? s->square_codes + begin : NULL,
                              .moment_scales = forms & CODES ? s->scales + 2 * group : NULL};
}

static void convert(ebb_isa isa, state *s, unsigned forms, size_t count, bool packs) {
    ebb_adamw_arrays arrays = arrays_of(s, forms | WIDE, 0, count);
    require(ebb_adamw_convert_on(isa, &arrays, packs) == EBB_OK, "%s", ebb_last_error());
}

/* In the first step nothing moves, so that the ties come out as they went in. */
static void update(ebb_isa isa, state *s, unsigned forms, size_t cut, size_t count) {
    for (uint64_t step = 1; step <= 3; step++) {
        ebb_adamw_options options = {
            sizeof options, step > 1 ? 1e-3 : 0, 0.9, 0.99, 1e-8, 0.1, 1, step, 0, 0};
        ebb_adamw_arrays parts[] = {arrays_of(s, forms, 0, cut), arrays_of(s, forms, cut, count)};
        for (size_t i = 0; i < LENGTH_OF(parts); i++) {
            require(ebb_adamw_update_on(isa, &options, &parts[i]) == EBB_OK, "%s",
                    ebb_last_error());
        }
    }
}

static float random_value(float size) {
    return (float)(int32_t)random_bits() * 0x1p-31F * size;
}

/* A quarter of the weights are ties. Groups are of any size, from denormal to infinite. */
static void fill(void) {
    static const uint32_t edges[] = {0, 0x80000000, 0x8000, 0x7f7f8000, 0x7f800000, 0x7fc00000};
    static const float sizes[] = {0, 1e-44F, 1e-31F, 1e-20F, 1e-3F, 1e-3F, 1, 1e19F};
    memset(&start, 0, sizeof start);
    for (size_t i = 0, size = 0; i < MOST; i++) {
        uint32_t bits = ebb_f32_bits(random_value(1));
        bits = random_bits() >> 30 ? bits : (bits & 0xffff0000) | 0x8000;
        bits = random_bits() >> 28 ? bits : edges[random_bits() % LENGTH_OF(edges)];
        start.master[i] = ebb_f32_from_bits(bits);
        start.parameter[i] = ebb_f32_to_bf16(start.master[i]);
        size = i % EBB_STATE_GROUP ? size : random_bits() >> 29;
        start.gradient[i] = random_bits() >> 23 ? random_value(sizes[size]) : INFINITY;
        start.exp_avg[i] = random_value(sizes[size]);
        start.exp_avg_sq[i] = start.exp_avg[i] * random_value(sizes[size]);
        start.exp_avg_sq[i] = fabsf(start.exp_avg_sq[i]);
    }
}

static bool are_same(const void *a, const void *b, size_t size_bytes) {
    return memcmp(a, b, size_bytes) == 0;
}

static void compare_with_whole_masters(ebb_isa isa, size_t cut, size_t count) {
    wanted = got = start;
    update(EBB_ISA_PLAIN, &wanted, 0, 0, count);
    convert(isa, &got, LOW | TIES, count, true);
    update(isa, &got, LOW | TIES, cut, count);
    convert(isa, &got, LOW | TIES, count, false);
    require(are_same(&got, &wanted, offsetof(state, low)), "%s, %zu", ebb_isa_name(isa), count);
}

static void compare_with_plain(ebb_isa isa, unsigned forms, size_t cut, size_t count) {
    wanted = got = start;
    convert(EBB_ISA_PLAIN, &wanted, forms, count, true);
    update(EBB_ISA_PLAIN, &wanted, forms, 0, count);
    convert(isa, &got, forms, count, true);
    update(isa, &got, forms, cut, count);
    require(are_same(&got, &wanted, sizeof got), "%s, %zu", ebb_isa_name(isa), count);
    digest = isa == EBB_ISA_PLAIN ? ebb_crc32c(digest, &got, sizeof got) : digest;
}

static void check_codes(ebb_isa isa, size_t count) {
    got = start;
    convert(isa, &got, CODES, count, true);
    convert(isa, &got, CODES, count, false);
    for (size_t i = 0; i < count; i++) {
        const float *scales = &got.scales[i / EBB_STATE_GROUP * 2];
        float root_error = fabsf(sqrtf(got.exp_avg_sq[i]) - sqrtf(start.exp_avg_sq[i]));
        require(fabsf(got.exp_avg[i] - start.exp_avg[i]) <= scales[0] / 126, "%zu", i);
        require(root_error <= sqrtf(scales[1]) / 254, "%zu", i);
        require((got.exp_avg_sq[i] > 0) == (start.exp_avg_sq[i] > 0), "%zu", i);
    }
    wanted = got;
    convert(isa, &got, CODES, count, true);
    require(are_same(&got, &wanted, sizeof got), "%s, packed again", ebb_isa_name(isa));
}

/* Zeros over any remainders, and lists of ties that lead anywhere. */
static void check_overwritten(ebb_isa isa, size_t count) {
    got = start;
    for (size_t i = 0; i < count; i++) {
        got.parameter[i] = (uint16_t)(random_bits() & 0x8000);
        got.low[i] = (int16_t)(random_bits() >> (i % 2 ? 16 : 26));
        got.ties[i / EBB_STATE_GROUP] = (uint8_t)(random_bits() >> 26);
    }
    convert(isa, &got, LOW | TIES, count, false);
    for (size_t i = 0; i < count; i++) {
        require(ebb_f32_to_bf16(got.master[i]) == got.parameter[i], "%zu", i);
    }
}

int main(void) {
    use_threads(2);
    for (ebb_isa isa = 0; isa < EBB_ISA_COUNT; isa++) {
        srand48(1);
        for (size_t n = 0; n < LENGTH_OF(lengths) && ebb_os_has_isa(isa); n++) {
            size_t count = lengths[n];
            size_t cut = count / 100 * EBB_STATE_GROUP % 1024;
            fill();
            compare_with_whole_masters(isa, cut, count);
            compare_with_plain(isa, CODES, cut, count);
            compare_with_plain(isa, CODES | LOW, cut, count);
            compare_with_plain(isa, CODES | LOW | TIES, 0, count);
            check_codes(isa, count);
            check_overwritten(isa, count);
        }
        printf("Packed state, %s: %s\n", ebb_isa_name(isa),
               ebb_os_has_isa(isa) ? "same bits" : "skipped, not on this processor");
    }
    require(digest == EXPECTED_DIGEST, "the plain kernels now give %#x", digest);
    return 0;
}
