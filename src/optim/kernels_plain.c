/* The reference. Every other variant does the same roundings in the same order. */
#include <math.h>

#include "base/half.h"
#include "optim/kernels.h"

static float one_nan(float value) {
    return isnan(value) ? ebb_f32_from_bits(EBB_NAN_BITS) : value;
}

static float rounded_to(ebb_dtype dtype, float value) {
    union {
        float whole;
        uint16_t half;
    } element = {0};
    ebb_store_from_f32(&element, dtype, 0, one_nan(value));
    return ebb_load_as_f32(&element, dtype, 0);
}

/* The master weight if it rounds to the parameter, else the parameter. */
static float load_weight(const ebb_adamw_arrays *arrays, size_t i) {
    if (arrays->dtype != EBB_F32 && !isnan(arrays->master[i])) {
        float master = arrays->master[i];
        uint16_t rounded =
            arrays->dtype == EBB_BF16 ? ebb_f32_to_bf16(master) : ebb_f32_to_f16(master);
        if (rounded == ((const uint16_t *)arrays->parameter)[i]) {
            return master;
        }
    }
    return ebb_load_as_f32(arrays->parameter, arrays->dtype, i);
}

static void update(const ebb_adamw_factors *factors, const ebb_adamw_arrays *arrays, size_t begin,
                   size_t end) {
    const ebb_adamw_factors f = *factors;
    for (size_t i = begin; i < end; i++) {
        float g = ebb_load_as_f32(arrays->gradient, arrays->gradient_dtype, i) * f.gradient_scale;
        g = f.round_gradient ? rounded_to(arrays->gradient_dtype, g) : g;
        float m = arrays->exp_avg[i];
        m = one_nan((f.from_gradient ? g : m) + f.blend * (g - m));
        float v = one_nan(f.beta2 * arrays->exp_avg_sq[i] + f.one_minus_beta2 * g * g);
        float u = v;
        if (arrays->max_exp_avg_sq) {
            float largest = arrays->max_exp_avg_sq[i];
            u = largest > v || isnan(largest) ? one_nan(largest) : v;
            arrays->max_exp_avg_sq[i] = u;
        }
        float change = f.step_size * m / (sqrtf(u) * f.root_correction + f.eps);
        float weight = one_nan(load_weight(arrays, i) * f.decay - change);
        arrays->exp_avg[i] = m;
        arrays->exp_avg_sq[i] = v;
        ebb_store_from_f32(arrays->parameter, arrays->dtype, i, weight);
        if (arrays->dtype != EBB_F32) {
            arrays->master[i] = weight;
        }
    }
}

static void add_squares(const void *values, ebb_dtype dtype, size_t begin, size_t end,
                        double lanes[EBB_SUM_LANES]) {
    for (size_t i = begin; i < end; i++) {
        double value = ebb_load_as_f32(values, dtype, i);
        lanes[i % EBB_SUM_LANES] += value * value;
    }
}

static void scale(void *values, ebb_dtype dtype, size_t begin, size_t end, float factor) {
    for (size_t i = begin; i < end; i++) {
        ebb_store_from_f32(values, dtype, i, one_nan(ebb_load_as_f32(values, dtype, i) * factor));
    }
}

const ebb_optim_kernels ebb_optim_plain = {update, add_squares, scale};
