/* The kernels on AVX-512. */
#include "moe/kernels.h"

#if defined(__x86_64__)
#define LANES 16
#include "moe/lanes_route.h"
#include "moe/lanes_rows.h"

INLINE ints where_greater(ints a, ints b, ints yes, ints no) {
    __mmask16 greater = _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b);
    return (ints)_mm512_mask_blend_epi32(greater, (__m512i)no, (__m512i)yes);
}

INLINE floats larger(floats a, floats b) {
    return _mm512_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b) {
    return _mm512_min_ps(a, b);
}

static const ints LOW_PAIRS = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};

INLINE floats zip_low(floats a, floats b) {
    return _mm512_permutex2var_ps(a, (__m512i)LOW_PAIRS, b);
}

INLINE floats zip_high(floats a, floats b) {
    return _mm512_permutex2var_ps(a, (__m512i)(LOW_PAIRS + LANES / 2), b);
}

INLINE void stream_floats(void *to, floats values) {
    _mm512_stream_ps(to, values);
}

INLINE void stream_halves(void *to, halves values) {
    _mm256_stream_si256(to, values);
}

const ebb_moe_kernels ebb_moe_avx512 = {route, route_backward, copy, sum, slot_backward};
#endif
