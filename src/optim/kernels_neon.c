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

INLINE words load_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return widen(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE void store_bytes(void *to, words values) {
    uint8x8_t bytes = vmovn_u16(vcombine_u16(narrow(values), narrow(values)));
    memcpy(to, &bytes, LANES);
}

INLINE words larger(words a, words b) {
    return vmaxq_u32(a, b);
}

INLINE uint32_t largest_of(words values) {
    return vmaxvq_u32(values);
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_neon = VECTOR_KERNELS;
#endif
