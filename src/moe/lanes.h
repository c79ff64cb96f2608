/* The arithmetic of routing, on vectors.
 *
 * The file of an instruction set defines LANES, includes this header, and defines the few functions
 * declared here. lanes_route.h and lanes_rows.h then give it its kernels. */
#ifndef EBB_MOE_LANES_H
#define EBB_MOE_LANES_H

#include "base/lanes.h"
#include "moe/arithmetic.h"
#include "moe/kernels.h"

/* a > b ? yes : no */
INLINE ints where_greater(ints a, ints b, ints yes, ints no);
/* a > b ? a : b, and a < b ? a : b. So a NaN gives b. */
INLINE floats larger(floats a, floats b);
INLINE floats smaller(floats a, floats b);
/* a0 b0 a1 b1 ..., from the low halves or from the high halves. */
INLINE floats zip_low(floats a, floats b);
INLINE floats zip_high(floats a, floats b);
/* Store past the caches. `to` is aligned to what is stored. */
INLINE void stream_floats(void *to, floats values);
INLINE void stream_halves(void *to, halves values);

INLINE floats splat(float value) {
    return value - (floats){0};
}

INLINE ints splat_int(int32_t value) {
    return value + (ints){0};
}

INLINE ints where_nan(floats values, ints yes, ints no) {
    return where_greater((ints)values & INT32_MAX, (ints)splat(INFINITY), yes, no);
}

INLINE halves to_bf16(floats values) {
    ints quiet = (ints)values | 0x400000;
    return narrow((words)where_nan(values, quiet, (ints)round_to_bf16(values)) >> 16);
}

INLINE void store(void *array, ebb_dtype dtype, size_t index, floats values, bool stream) {
    char *to = (char *)array + index * ebb_dtype_bytes(dtype);
    halves narrowed = dtype == EBB_F16 ? to_f16(values) : to_bf16(values);
    if (dtype == EBB_F32 && stream) {
        stream_floats(to, values);
    } else if (dtype == EBB_F32) {
        memcpy(to, &values, sizeof values);
    } else if (stream) {
        stream_halves(to, narrowed);
    } else {
        memcpy(to, &narrowed, sizeof narrowed);
    }
}

INLINE ints rank_key(floats scores) {
    ints bits = (ints)(scores + 0.0F);
    return where_nan(scores, splat_int(INT32_MAX), bits ^ (bits >> 31 & INT32_MAX));
}

INLINE floats key_score(ints keys) {
    return (floats)(keys ^ (keys >> 31 & INT32_MAX));
}

INLINE floats exponential(floats x) {
    x = smaller(splat(EBB_EXP_INFINITE_ABOVE), larger(splat(EBB_EXP_ZERO_BELOW), x));
    floats rounded = x * EBB_LOG2_E + EBB_EXP_ROUNDER;
    floats n = rounded - EBB_EXP_ROUNDER;
    floats r = x - n * EBB_LN2_HIGH - n * EBB_LN2_LOW;
    words exponents = (words)rounded & 0x1ff;
    words half = exponents >> 1;
    return EBB_EXP_SERIES(r) * (floats)(half << 23) * (floats)((exponents - half) << 23);
}

INLINE floats sigmoid(floats x) {
    return 1.0F / (1.0F + exponential(-x));
}

INLINE void transpose(floats square[LANES]) {
#pragma GCC unroll 4
    for (size_t span = 1; span < LANES; span *= 2) {
        floats zipped[LANES];
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip_low(square[i], square[i + LANES / 2]);
            zipped[2 * i + 1] = zip_high(square[i], square[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++) {
            square[i] = zipped[i];
        }
    }
}

#endif
