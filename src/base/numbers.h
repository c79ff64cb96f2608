/* Sizes and the arithmetic on them. */
#ifndef EBB_BASE_NUMBERS_H
#define EBB_BASE_NUMBERS_H

#include <stddef.h>
#include <stdint.h>

#include "ebbtide/dtype.h"

#define EBB_KIB ((size_t)1 << 10)
#define EBB_MIB ((size_t)1 << 20)
#define EBB_GIB ((size_t)1 << 30)

static inline size_t ebb_min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t ebb_max(size_t a, size_t b) {
    return a > b ? a : b;
}

/* a - b, or 0 where that would be negative. */
static inline size_t ebb_excess(size_t a, size_t b) {
    return a > b ? a - b : 0;
}

static inline size_t ebb_divide_up(size_t value, size_t unit) {
    return value / unit + (value % unit != 0);
}

static inline size_t ebb_round_up(size_t value, size_t unit) {
    return ebb_divide_up(value, unit) * unit;
}

static inline size_t ebb_in_mib(size_t size_bytes) {
    return ebb_divide_up(size_bytes, EBB_MIB);
}

static inline size_t ebb_dtype_bytes(ebb_dtype dtype) {
    return dtype == EBB_F32 ? 4 : 2;
}

/* 0 while the amount is too small to go by. */
static inline double ebb_per_second(uint64_t amount, uint64_t least_amount, uint64_t duration_ns) {
    return amount >= least_amount && duration_ns > 0 ? 1e9 * (double)amount / (double)duration_ns
                                                     : 0;
}

#endif
