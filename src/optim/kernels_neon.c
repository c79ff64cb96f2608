#include "optim/kernels.h"

#if defined(__aarch64__)
#define LANES 4
#define UPDATE_AHEAD 1024
#include "base/lanes.h"

typedef float64x2_t doubles;

INLINE floats square_root(floats values) {
    return vsqrtq_f32(values);
}

INLINE bool any_set(words mask) {
    return vmaxvq_u32(mask) != 0;
}

INLINE void add_square(floats values, doubles sums[2]) {
    doubles low = vcvt_f64_f32(vget_low_f32(values));
    doubles high = vcvt_high_f64_f32(values);
    sums[0] = vfmaq_f64(sums[0], low, low);
    sums[1] = vfmaq_f64(sums[1], high, high);
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_neon = {update, add_squares, scale};
#endif
