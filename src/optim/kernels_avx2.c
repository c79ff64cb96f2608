#include "optim/kernels.h"

#if defined(__x86_64__)
#define LANES 8
#define UPDATE_AHEAD 128
#include "base/lanes.h"

typedef __m256d doubles;

INLINE floats square_root(floats values) {
    return _mm256_sqrt_ps(values);
}

INLINE bool any_set(words mask) {
    return _mm256_movemask_ps((floats)mask) != 0;
}

INLINE void add_square(floats values, doubles sums[2]) {
    doubles low = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
    doubles high = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
    sums[0] = _mm256_fmadd_pd(low, low, sums[0]);
    sums[1] = _mm256_fmadd_pd(high, high, sums[1]);
}

INLINE words load_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE void store_bytes(void *to, words values) {
    halves narrowed = narrow(values);
    _mm_storel_epi64(to, _mm_packus_epi16(narrowed, narrowed));
}

INLINE words larger(words a, words b) {
    return (words)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

INLINE uint32_t largest_of(words values) {
    values = larger(values, (words)_mm256_permute2x128_si256((__m256i)values, (__m256i)values, 1));
    values = larger(values, (words)_mm256_shuffle_epi32((__m256i)values, 0x4e));
    return larger(values, (words)_mm256_shuffle_epi32((__m256i)values, 0xb1))[0];
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_avx2 = VECTOR_KERNELS;
#endif
