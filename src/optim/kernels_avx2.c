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

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_avx2 = {update, add_squares, scale};
#endif
