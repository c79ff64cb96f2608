/* The kernels on AVX2. */
#include "moe/kernels.h"

#if defined(__x86_64__)
#define LANES 8
#include "moe/lanes_route.h"
#include "moe/lanes_rows.h"

INLINE ints where_greater(ints a, ints b, ints yes, ints no) {
    return (ints)_mm256_blendv_ps((floats)no, (floats)yes, (floats)(a > b));
}

INLINE floats larger(floats a, floats b) {
    return _mm256_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

INLINE floats zip_low(floats a, floats b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}

INLINE floats zip_high(floats a, floats b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

INLINE void stream_floats(void *to, floats values) {
    _mm256_stream_ps(to, values);
}

INLINE void stream_halves(void *to, halves values) {
    _mm_stream_si128(to, values);
}

const ebb_moe_kernels ebb_moe_avx2 = {route, route_backward, copy, sum, slot_backward};
#endif
