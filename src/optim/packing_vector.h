/* The second half of kernels_vector.h: state to and from its packed forms, in whole groups. */
#ifndef EBB_OPTIM_PACKING_VECTOR_H
#define EBB_OPTIM_PACKING_VECTOR_H

#include "base/half.h"

/* In elements. These loops run a tile at a time, so they ask for a later tile's. */
#define PACKED_AHEAD 512

INLINE size_t whole_groups_end(const ebb_adamw_arrays *arrays) {
    return arrays->count - arrays->count % EBB_STATE_GROUP;
}

INLINE floats magnitude(floats values) {
    return (floats)((words)values & 0x7fffffff);
}

TARGET static void join(const ebb_adamw_arrays *arrays, size_t begin) {
    const ebb_adamw_arrays a = *arrays;
    size_t end = whole_groups_end(&a);
    for (size_t i = begin; i < end; i += LANES) {
        words high = (words)load_and_prefetch(a.parameter, EBB_BF16, i, PACKED_AHEAD);
        ints low = (ints)load_and_prefetch(a.master_low, EBB_BF16, i, PACKED_AHEAD) >> 16;
        store(a.master, EBB_F32, i, (floats)(high + (words)low));
    }
    if (end < a.count) {
        ebb_optim_plain.join(arrays, end);
    }
}

TARGET static bool split(const ebb_adamw_arrays *arrays, size_t begin) {
    const ebb_adamw_arrays a = *arrays;
    size_t end = whole_groups_end(&a);
    words ties = {0};
    for (size_t i = begin; i < end; i += LANES) {
        words bits = (words)load(a.master, EBB_F32, i);
        words is_tie = (words)EBB_IS_LOW_TIE(bits); /* which is -1 */
        halves low = narrow((bits + is_tie) & 0xffff);
        memcpy(a.master_low + i, &low, sizeof low);
        ties |= is_tie;
    }
    return (end < a.count && ebb_optim_plain.split(arrays, end)) || any_set(ties);
}

TARGET static void decode(const ebb_adamw_arrays *arrays, size_t begin) {
    const ebb_adamw_arrays a = *arrays;
    size_t end = whole_groups_end(&a);
    for (size_t i = begin; i < end; i += LANES) {
        const float *scales = &a.moment_scales[i / EBB_STATE_GROUP * 2];
        ints signed_code = (ints)(load_bytes(a.exp_avg_codes + i) << 24) >> 24;
        floats code = __builtin_convertvector(signed_code, floats);
        floats root = __builtin_convertvector((ints)load_bytes(a.exp_avg_sq_codes + i), floats);
        root *= 1.0F / 255;
        store(a.exp_avg, EBB_F32, i, code / (254 - magnitude(code)) * scales[0]);
        store(a.exp_avg_sq, EBB_F32, i, root * root * scales[1]);
    }
    if (end < a.count) {
        ebb_optim_plain.decode(arrays, end);
    }
}

INLINE float scale_of(const float *group) {
    words most = (words){0} + EBB_LEAST_SCALE_BITS;
    for (size_t i = 0; i < EBB_STATE_GROUP; i += LANES) {
        most = larger(most, (words)magnitude(load(group, EBB_F32, i)));
    }
    uint32_t bits = largest_of(most);
    return ebb_f32_from_bits(bits < 0x7f800000 ? bits : EBB_NAN_BITS);
}

INLINE words code_of(floats values) {
    return (words)(values + EBB_ROUNDER) & ~is_nan(values) & 0xff;
}

TARGET static void encode(const ebb_adamw_arrays *arrays, size_t begin) {
    const ebb_adamw_arrays a = *arrays;
    size_t end = whole_groups_end(&a);
    /* All scales first: each is a long chain, and so they run side by side. */
    for (size_t first = begin; first < end; first += EBB_STATE_GROUP) {
        float *scales = &a.moment_scales[first / EBB_STATE_GROUP * 2];
        scales[0] = scale_of(a.exp_avg + first);
        scales[1] = scale_of(a.exp_avg_sq + first);
    }
    for (size_t first = begin; first < end; first += EBB_STATE_GROUP) {
        const float *scales = &a.moment_scales[first / EBB_STATE_GROUP * 2];
        const float inverses[] = {1 / scales[0], 1 / scales[1]};
        for (size_t i = first; i < first + EBB_STATE_GROUP; i += LANES) {
            floats m = load(a.exp_avg, EBB_F32, i) * inverses[0];
            floats v = magnitude(load(a.exp_avg_sq, EBB_F32, i));
            words code = code_of(255 * square_root(v * inverses[1]));
            store_bytes(a.exp_avg_codes + i, code_of(254 * m / (1 + magnitude(m))));
            store_bytes(a.exp_avg_sq_codes + i, larger(code, (words)(v != 0) & 1));
        }
    }
    if (end < a.count) {
        ebb_optim_plain.encode(arrays, end);
    }
}

#endif
