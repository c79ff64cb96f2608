#include "optim/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET EBB_TARGET_AVX2
#define WIDTH 8
#define UPDATE_AHEAD 128

typedef __m256 floats;
typedef __m256d doubles;
typedef uint32_t words __attribute__((vector_size(sizeof(floats))));

TARGET static inline floats square_root(floats values) {
    return _mm256_sqrt_ps(values);
}

TARGET static inline bool any_set(words mask) {
    return _mm256_movemask_ps((floats)mask) != 0;
}

TARGET static inline words load_halves(const void *halves) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(halves));
}

TARGET static inline void store_halves(void *halves, words values) {
    __m128i low = _mm256_castsi256_si128((__m256i)values);
    _mm_storeu_si128(halves, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)values, 1)));
}

TARGET static inline floats load_f16(const void *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

TARGET static inline void store_f16(void *halves, floats values) {
    _mm_storeu_si128(halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

TARGET static inline floats round_to_f16(floats values) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

TARGET static inline void add_square(floats values, doubles sums[2]) {
    doubles low = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
    doubles high = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
    sums[0] = _mm256_fmadd_pd(low, low, sums[0]);
    sums[1] = _mm256_fmadd_pd(high, high, sums[1]);
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_avx2 = {update, add_squares, scale};
#endif
