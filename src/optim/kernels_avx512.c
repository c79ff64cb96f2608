#include "optim/kernels.h"

#if defined(__x86_64__)
#define LANES 16
#define UPDATE_AHEAD 1024
#include "base/lanes.h"

typedef __m512d doubles;

INLINE floats square_root(floats values) {
    return _mm512_sqrt_ps(values);
}

INLINE bool any_set(words mask) {
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
}

INLINE void add_square(floats values, doubles sums[2]) {
    doubles low = _mm512_cvtps_pd(_mm512_castps512_ps256(values));
    doubles high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1));
    sums[0] = _mm512_fmadd_pd(low, low, sums[0]);
    sums[1] = _mm512_fmadd_pd(high, high, sums[1]);
}

INLINE words load_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE void store_bytes(void *to, words values) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE words larger(words a, words b) {
    return (words)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

INLINE uint32_t largest_of(words values) {
    return _mm512_reduce_max_epu32((__m512i)values);
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_avx512 = VECTOR_KERNELS;
#endif
