/* The reference. Every other variant does the same roundings in the same order. */
#include <math.h>

#include "base/half.h"
#include "base/numbers.h"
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

static void join(const ebb_adamw_arrays *arrays, size_t begin) {
    for (size_t i = begin; i < arrays->count; i++) {
        uint16_t high;
        memcpy(&high, (const char *)arrays->parameter + i * sizeof high, sizeof high);
        uint32_t bits = ((uint32_t)high << 16) + (uint32_t)arrays->master_low[i];
        arrays->master[i] = ebb_f32_from_bits(bits);
    }
}

static bool split(const ebb_adamw_arrays *arrays, size_t begin) {
    bool has_tie = false;
    for (size_t i = begin; i < arrays->count; i++) {
        uint32_t bits = ebb_f32_bits(arrays->master[i]);
        has_tie |= EBB_IS_LOW_TIE(bits);
        arrays->master_low[i] = (int16_t)(bits - EBB_IS_LOW_TIE(bits));
    }
    return has_tie;
}

static void decode(const ebb_adamw_arrays *arrays, size_t begin) {
    for (size_t i = begin; i < arrays->count; i++) {
        const float *scales = &arrays->moment_scales[i / EBB_STATE_GROUP * 2];
        float code = arrays->exp_avg_codes[i];
        float root = (float)arrays->exp_avg_sq_codes[i] * (1.0F / 255);
        arrays->exp_avg[i] = code / (254 - fabsf(code)) * scales[0];
        arrays->exp_avg_sq[i] = root * root * scales[1];
    }
}

/* The largest magnitude, exactly: a rounded scale could not follow a slow decay. */
static float scale_of(const float *values, size_t count) {
    size_t bits = EBB_LEAST_SCALE_BITS;
    for (size_t i = 0; i < count; i++) {
        bits = ebb_max(bits, ebb_f32_bits(fabsf(values[i])));
    }
    return ebb_f32_from_bits(bits < ebb_f32_bits(INFINITY) ? (uint32_t)bits : EBB_NAN_BITS);
}

static uint8_t code_of(float value) {
    return isnan(value) ? 0 : (uint8_t)ebb_f32_bits(value + EBB_ROUNDER);
}

/* A second moment never rounds to zero, which would leave the first divided by eps alone. */
static void encode(const ebb_adamw_arrays *arrays, size_t begin) {
    for (size_t first = begin; first < arrays->count; first += EBB_STATE_GROUP) {
        size_t length = ebb_min(EBB_STATE_GROUP, arrays->count - first);
        float *scales = &arrays->moment_scales[first / EBB_STATE_GROUP * 2];
        scales[0] = scale_of(arrays->exp_avg + first, length);
        scales[1] = scale_of(arrays->exp_avg_sq + first, length);
        const float inverses[] = {1 / scales[0], 1 / scales[1]};
        for (size_t i = first; i < first + length; i++) {
            float m = arrays->exp_avg[i] * inverses[0];
            float v = fabsf(arrays->exp_avg_sq[i]);
            uint8_t code = code_of(255 * sqrtf(v * inverses[1]));
            arrays->exp_avg_codes[i] = (int8_t)code_of(254 * m / (1 + fabsf(m)));
            arrays->exp_avg_sq_codes[i] = code == 0 && v != 0 ? 1 : code;
        }
    }
}

const ebb_optim_kernels ebb_optim_plain = {update, add_squares, scale, join, split, decode, encode};
