/* What AdamW and the sums compute, and what they refuse. compare_optim.c covers the variants. */
#include "testing.h"

#include <fenv.h>
#include <math.h>

#include "base/half.h"
#include "ebbtide/adamw.h"

enum {
    COUNT = 37
};

typedef struct fixture {
    float parameter[COUNT], gradient[COUNT], exp_avg[COUNT], exp_avg_sq[COUNT], largest[COUNT];
    uint16_t halves[COUNT];
    ebb_adamw_options options;
    ebb_adamw_arrays arrays;
} fixture;

static float random_unit(uint64_t *seed) {
    return (float)(int32_t)random_next(seed) * 0x1p-31F;
}

static void set_up(fixture *f) {
    *f = (fixture){.options = {sizeof f->options, 1e-2, 0.9, 0.95, 1e-8, 0.1, 1, 1, 0},
                   .arrays = {sizeof f->arrays, COUNT, EBB_F32, EBB_F32, f->parameter, f->gradient,
                              f->exp_avg, f->exp_avg_sq, NULL, NULL}};
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT; i++) {
        f->parameter[i] = random_unit(&seed);
        f->gradient[i] = random_unit(&seed);
    }
}

/* The fp32 parameter becomes the master weights. */
static void use_halves(fixture *f, ebb_dtype dtype) {
    f->arrays.dtype = dtype;
    f->arrays.parameter = f->halves;
    f->arrays.master = f->parameter;
    for (size_t i = 0; i < COUNT; i++) {
        ebb_store_from_f32(f->halves, dtype, i, f->parameter[i]);
    }
}

static void follow_the_formula(int amsgrad, int maximize, double beta1) {
    fixture f;
    set_up(&f);
    ebb_adamw_options *o = &f.options;
    o->maximize = (uint64_t)maximize;
    o->beta1 = beta1;
    o->gradient_scale = 0.25;
    f.arrays.max_exp_avg_sq = amsgrad ? f.largest : NULL;
    double p[COUNT], m[COUNT] = {0}, v[COUNT] = {0}, u[COUNT] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        p[i] = f.parameter[i];
    }
    for (uint64_t seed = 2; o->step <= 100; o->step++) {
        for (size_t i = 0; i < COUNT; i++) {
            f.gradient[i] = random_unit(&seed);
            double g = (maximize ? -0.25 : 0.25) * f.gradient[i];
            double t = (double)o->step;
            m[i] = o->beta1 * m[i] + (1 - o->beta1) * g;
            v[i] = o->beta2 * v[i] + (1 - o->beta2) * g * g;
            u[i] = amsgrad ? fmax(u[i], v[i]) : v[i];
            p[i] *= 1 - o->lr * o->weight_decay;
            p[i] -= o->lr / (1 - pow(o->beta1, t)) * m[i] /
                    (sqrt(u[i] / (1 - pow(o->beta2, t))) + o->eps);
        }
        assert_ok(ebb_adamw_update(o, &f.arrays));
    }
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(fabs(f.parameter[i] - p[i]) <= 1e-6 + 1e-5 * fabs(p[i]));
        assert_true(fabs(f.exp_avg[i] - m[i]) <= 1e-7);
        assert_true(fabs(f.exp_avg_sq[i] - v[i]) <= 1e-5 * v[i]);
    }
}

static void a_hundred_steps_follow_the_formula(void **state) {
    (void)state;
    for (int flags = 0; flags < 8; flags++) {
        follow_the_formula(flags & 1, flags & 2, flags & 4 ? 0.3 : 0.9);
    }
}

static void master_weights_move_as_an_fp32_parameter_does(void **state) {
    (void)state;
    for (ebb_dtype dtype = EBB_BF16; dtype <= EBB_F16; dtype++) {
        fixture wide, narrow;
        set_up(&wide);
        set_up(&narrow);
        use_halves(&narrow, dtype);
        for (wide.options.lr = 1e-5; wide.options.step <= 50; wide.options.step++) {
            assert_ok(ebb_adamw_update(&wide.options, &wide.arrays));
            assert_ok(ebb_adamw_update(&wide.options, &narrow.arrays));
        }
        use_halves(&wide, dtype);
        assert_memory_equal(narrow.parameter, wide.parameter, sizeof wide.parameter);
        assert_memory_equal(narrow.halves, wide.halves, sizeof wide.halves);
    }
}

static void master_weights_follow_an_edited_parameter(void **state) {
    (void)state;
    fixture f;
    set_up(&f);
    use_halves(&f, EBB_BF16);
    float untouched = f.parameter[0];
    f.halves[1] = ebb_f32_to_bf16(5);
    f.halves[2] = ebb_f32_to_bf16(-0.0F);
    f.parameter[2] = ebb_f32_from_bits(0x7fffffff); /* careless rounding turns this NaN into -0 */
    f.options.lr = 0;
    assert_ok(ebb_adamw_update(&f.options, &f.arrays));
    assert_true(f.parameter[0] == untouched && f.parameter[1] == 5 && f.parameter[2] == 0);
}

static void the_callers_floating_point_settings_are_ignored_and_kept(void **state) {
    (void)state;
    fixture usual, upward;
    set_up(&usual);
    set_up(&upward);
    assert_ok(ebb_adamw_update(&usual.options, &usual.arrays));
    fesetround(FE_UPWARD);
    assert_ok(ebb_adamw_update(&usual.options, &upward.arrays));
    assert_int_equal(fegetround(), FE_UPWARD);
    fesetround(FE_TONEAREST);
    assert_memory_equal(upward.parameter, usual.parameter, sizeof usual.parameter);
}

#define assert_refused(change, words)                                                \
    do {                                                                             \
        fixture f;                                                                   \
        set_up(&f);                                                                  \
        (change);                                                                    \
        assert_fails(ebb_adamw_update(&f.options, &f.arrays), EBB_INVALID, (words)); \
        assert_true(f.exp_avg[0] == 0);                                              \
    } while (0)

static void wrong_arguments_are_named(void **state) {
    (void)state;
    assert_refused(f.options.struct_size = 0, "struct_size");
    assert_refused(f.options.lr = -INFINITY, "lr");
    assert_refused(f.options.lr = NAN, "lr");
    assert_refused(f.options.beta1 = 1, "beta1");
    assert_refused(f.options.beta2 = -0.1, "beta2");
    assert_refused(f.options.eps = -1e-8, "eps");
    assert_refused(f.options.weight_decay = INFINITY, "weight_decay");
    assert_refused(f.options.step = 0, "step");
    assert_refused(f.arrays.dtype = (ebb_dtype)3, "ebb_dtype");
    assert_refused(f.arrays.gradient_dtype = EBB_BF16, "gradient_dtype");
    assert_refused(f.arrays.dtype = EBB_F16, "master is NULL");
    assert_refused(f.arrays.master = f.largest, "takes no master");
    assert_refused(f.arrays.exp_avg_sq = NULL, "exp_avg_sq is NULL");
    assert_refused(f.arrays.gradient = (char *)f.gradient + 2, "gradient is not aligned");
    assert_fails(ebb_adamw_update(NULL, NULL), EBB_INVALID, "NULL");
    double sum;
    assert_fails(ebb_sum_squares(NULL, EBB_F32, 1, &sum), EBB_INVALID, "values is NULL");
    assert_fails(ebb_sum_squares(&sum, EBB_F32, 1, NULL), EBB_INVALID, "sums is NULL");
    assert_ok(ebb_sum_squares(NULL, EBB_F32, 0, NULL));
}

static void each_tile_gets_its_sum_without_overflow(void **state) {
    (void)state;
    static float values[2 * EBB_NORM_TILE + 3];
    for (size_t i = 0; i < 2 * EBB_NORM_TILE + 3; i++) {
        values[i] = i < EBB_NORM_TILE ? -3 : 0x1p100F;
    }
    double sums[4] = {0, 0, 0, -1};
    assert_ok(ebb_sum_squares(values, EBB_F32, 2 * EBB_NORM_TILE + 3, sums));
    assert_true(sums[0] == 9.0 * EBB_NORM_TILE && sums[1] == 0x1p200 * EBB_NORM_TILE);
    assert_true(sums[2] == 3 * 0x1p200 && sums[3] == -1);
}

static uint16_t narrow(ebb_dtype dtype, float value) {
    return dtype == EBB_BF16 ? ebb_f32_to_bf16(value) : ebb_f32_to_f16(value);
}

static void every_half_rounds_to_nearest_even(void **state) {
    (void)state;
    assert_true(ebb_f16_to_f32(1) == 0x1p-24F && ebb_f16_to_f32(0xfbff) == -65504);
    assert_true(ebb_bf16_to_f32(0x3fc0) == 1.5F);
    for (ebb_dtype dtype = EBB_BF16; dtype <= EBB_F16; dtype++) {
        uint16_t infinity = narrow(dtype, INFINITY);
        for (uint16_t half = 0; half < infinity; half++) {
            uint16_t around[] = {half, (uint16_t)(half + 1), (uint16_t)(half - 1)};
            float value = ebb_load_as_f32(around, dtype, 0);
            float gap = fabsf(ebb_load_as_f32(around, dtype, half + 1 < infinity ? 1 : 2) - value);
            float tie = value + gap / 2;
            assert_int_equal(narrow(dtype, -value), half | 0x8000);
            assert_int_equal(narrow(dtype, nextafterf(tie, 0)), half);
            assert_int_equal(narrow(dtype, tie), half + half % 2);
            assert_int_equal(narrow(dtype, nextafterf(tie, INFINITY)), half + 1);
        }
        assert_true(narrow(dtype, ebb_f32_from_bits(0x7f800001)) > infinity);
    }
}

static void packed_state_is_refused_unless_it_is_whole(void **state) {
    (void)state;
    fixture f;
    set_up(&f);
    int16_t low[COUNT] = {0};
    f.arrays.master_low = low;
    assert_int_equal(ebb_adamw_update(&f.options, &f.arrays), EBB_INVALID); /* not bf16 */
    use_halves(&f, EBB_BF16);
    assert_int_equal(ebb_adamw_update(&f.options, &f.arrays), EBB_INVALID); /* both forms */
    assert_int_equal(ebb_adamw_pack(&f.arrays), EBB_OK);
    f.arrays.master = NULL;
    assert_int_equal(ebb_adamw_unpack(&f.arrays), EBB_INVALID);
    assert_int_equal(ebb_adamw_update(&f.options, &f.arrays), EBB_OK);
    f.arrays.moment_scales = f.largest;
    assert_int_equal(ebb_adamw_update(&f.options, &f.arrays), EBB_INVALID); /* no codes */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hundred_steps_follow_the_formula),
        cmocka_unit_test(master_weights_move_as_an_fp32_parameter_does),
        cmocka_unit_test(master_weights_follow_an_edited_parameter),
        cmocka_unit_test(the_callers_floating_point_settings_are_ignored_and_kept),
        cmocka_unit_test(wrong_arguments_are_named),
        cmocka_unit_test(packed_state_is_refused_unless_it_is_whole),
        cmocka_unit_test(each_tile_gets_its_sum_without_overflow),
        cmocka_unit_test(every_half_rounds_to_nearest_even),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
