#include "optim/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET EBB_TARGET_AVX512
#define WIDTH 16
#define UPDATE_AHEAD 1024

typedef __m512 floats;
typedef __m512d doubles;
typedef uint32_t words __attribute__((vector_size(sizeof(floats))));

TARGET static inline floats square_root(floats values) {
    return _mm512_sqrt_ps(values);
}

TARGET static inline bool any_set(words mask) {
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
}

TARGET static inline words load_halves(const void *halves) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
}

TARGET static inline void store_halves(void *halves, words values) {
    _mm256_storeu_si256(halves, _mm512_cvtepi32_epi16((__m512i)values));
}

TARGET static inline floats load_f16(const void *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

/* With a mask, because GCC's unmasked macro trips -Wconversion in unoptimised builds. */
TARGET static inline __m256i to_f16(floats values) {
    return _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}

TARGET static inline void store_f16(void *halves, floats values) {
    _mm256_storeu_si256(halves, to_f16(values));
}

TARGET static inline floats round_to_f16(floats values) {
    return _mm512_cvtph_ps(to_f16(values));
}

TARGET static inline void add_square(floats values, doubles sums[2]) {
    doubles low = _mm512_cvtps_pd(_mm512_castps512_ps256(values));
    doubles high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1));
    sums[0] = _mm512_fmadd_pd(low, low, sums[0]);
    sums[1] = _mm512_fmadd_pd(high, high, sums[1]);
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_avx512 = {update, add_squares, scale};
#endif
