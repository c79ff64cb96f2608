/* The loops that the vector variants share. A variant defines the following, then includes this:
 *
 *   UPDATE_AHEAD  how many elements ahead the update prefetches
 *   doubles       a vector as large as `floats`
 *   square_root(floats), any_set(words)
 *   add_square(floats, doubles[2])     widens first, so the square is exact and may be fused
 *   load_bytes(address), store_bytes(address, words)     each byte is the low one of a word
 *   larger(words, words), largest_of(words) */
#ifndef EBB_OPTIM_KERNELS_VECTOR_H
#define EBB_OPTIM_KERNELS_VECTOR_H

#include "base/lanes.h"
#include "optim/kernels.h"

#define SUM_AHEAD 1024

/* The processor's own prefetcher starts anew at every page. Asking past the end is harmless. */
INLINE floats load_and_prefetch(const void *array, ebb_dtype dtype, size_t i, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)array + (i + ahead) * ebb_dtype_bytes(dtype)));
    return load(array, dtype, i);
}

INLINE floats load_next(const void *array, ebb_dtype dtype, size_t i) {
    return load_and_prefetch(array, dtype, i, UPDATE_AHEAD);
}

/* The only NaN that these two keep is one_nan()'s. */
INLINE floats rounded_to(ebb_dtype dtype, floats values) {
    return dtype == EBB_BF16 ? (floats)(round_to_bf16(values) & 0xffff0000)
                             : from_f16(to_f16(values));
}

INLINE void store(void *array, ebb_dtype dtype, size_t i, floats values) {
    if (dtype == EBB_F32) {
        memcpy((float *)array + i, &values, sizeof values);
    } else {
        halves narrowed = dtype == EBB_F16 ? to_f16(values) : narrow(round_to_bf16(values) >> 16);
        memcpy((uint16_t *)array + i, &narrowed, sizeof narrowed);
    }
}

INLINE words is_nan(floats values) {
    return (words)(values != values); /* NOLINT(misc-redundant-expression) */
}

INLINE floats choose(words mask, floats where_set, floats elsewhere) {
    return (floats)(((words)where_set & mask) | ((words)elsewhere & ~mask));
}

INLINE floats one_nan(floats values) {
    return choose(is_nan(values), (floats)((words){0} + EBB_NAN_BITS), values);
}

INLINE floats load_weight(const ebb_adamw_arrays *arrays, ebb_dtype dtype, size_t i) {
    floats parameter = load_next(arrays->parameter, dtype, i);
    if (dtype == EBB_F32) {
        return parameter;
    }
    floats master = load_next(arrays->master, EBB_F32, i);
    words rounded = (words)rounded_to(dtype, master);
    return choose((words)(rounded == (words)parameter) & ~is_nan(master), master, parameter);
}

INLINE void update_as(ebb_dtype dtype, ebb_dtype gradient_dtype, const ebb_adamw_factors *factors,
                      const ebb_adamw_arrays *arrays, size_t begin, size_t end) {
    /* Copies, which the compiler knows that no store changes. */
    const ebb_adamw_factors f = *factors;
    const ebb_adamw_arrays a = *arrays;
    for (size_t i = begin; i < end; i += LANES) {
        floats g = load_next(a.gradient, gradient_dtype, i) * f.gradient_scale;
        if (gradient_dtype != EBB_F32 && f.round_gradient) {
            g = rounded_to(gradient_dtype, gradient_dtype == EBB_BF16 ? one_nan(g) : g);
        }
        floats m = load_next(a.exp_avg, EBB_F32, i);
        m = (f.from_gradient ? g : m) + f.blend * (g - m);
        floats v = f.beta2 * load_next(a.exp_avg_sq, EBB_F32, i) + f.one_minus_beta2 * g * g;
        floats weight = load_weight(&a, dtype, i);
        floats u = v;
        if (a.max_exp_avg_sq) {
            floats largest = load_next(a.max_exp_avg_sq, EBB_F32, i);
            u = one_nan(choose((words)(largest > v) | is_nan(largest), largest, v));
            store(a.max_exp_avg_sq, EBB_F32, i, u);
        }
        floats change = f.step_size * m / (square_root(u) * f.root_correction + f.eps);
        weight = weight * f.decay - change;
        /* A NaN in either moment reaches the weight, so one test serves all three. */
        if (__builtin_expect(any_set(is_nan(weight)), 0)) {
            m = one_nan(m);
            v = one_nan(v);
            weight = one_nan(weight);
        }
        store(a.exp_avg, EBB_F32, i, m);
        store(a.exp_avg_sq, EBB_F32, i, v);
        store(a.parameter, dtype, i, weight);
        if (dtype != EBB_F32) {
            store(a.master, EBB_F32, i, weight);
        }
    }
}

TARGET static void update(const ebb_adamw_factors *factors, const ebb_adamw_arrays *arrays,
                          size_t begin, size_t end) {
    size_t tail = end - (end - begin) % LANES;
    if (arrays->dtype == EBB_F32) {
        update_as(EBB_F32, EBB_F32, factors, arrays, begin, tail);
    } else if (arrays->gradient_dtype == EBB_BF16) {
        update_as(EBB_BF16, EBB_BF16, factors, arrays, begin, tail);
    } else if (arrays->gradient_dtype == EBB_F16) {
        update_as(EBB_F16, EBB_F16, factors, arrays, begin, tail);
    } else if (arrays->dtype == EBB_BF16) {
        update_as(EBB_BF16, EBB_F32, factors, arrays, begin, tail);
    } else {
        update_as(EBB_F16, EBB_F32, factors, arrays, begin, tail);
    }
    if (tail < end) {
        ebb_optim_plain.update(factors, arrays, tail, end);
    }
}

INLINE void add_squares_as(ebb_dtype dtype, const void *values, size_t begin, size_t end,
                           double lanes[EBB_SUM_LANES]) {
    doubles sums[EBB_SUM_LANES / LANES][2];
    memcpy(sums, lanes, sizeof sums);
    for (size_t i = begin; i < end; i += EBB_SUM_LANES) {
#pragma GCC unroll 8
        for (size_t k = 0; k < EBB_SUM_LANES / LANES; k++) {
            add_square(load_and_prefetch(values, dtype, i + k * LANES, SUM_AHEAD), sums[k]);
        }
    }
    memcpy(lanes, sums, sizeof sums);
}

TARGET static void add_squares(const void *values, ebb_dtype dtype, size_t begin, size_t end,
                               double lanes[EBB_SUM_LANES]) {
    size_t tail = end - end % EBB_SUM_LANES;
    WITH_CONSTANT_DTYPE(add_squares_as, dtype, values, begin, tail, lanes);
    if (tail < end) {
        ebb_optim_plain.add_squares(values, dtype, tail, end, lanes);
    }
}

INLINE void scale_as(ebb_dtype dtype, void *values, size_t begin, size_t end, float factor) {
    for (size_t i = begin; i < end; i += LANES) {
        store(values, dtype, i, one_nan(load_next(values, dtype, i) * factor));
    }
}

TARGET static void scale(void *values, ebb_dtype dtype, size_t begin, size_t end, float factor) {
    size_t tail = end - (end - begin) % LANES;
    WITH_CONSTANT_DTYPE(scale_as, dtype, values, begin, tail, factor);
    ebb_optim_plain.scale(values, dtype, tail, end, factor);
}

#include "optim/packing_vector.h"

#define VECTOR_KERNELS \
    { update, add_squares, scale, join, split, decode, encode }

#endif
