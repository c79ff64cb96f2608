#include "optim/kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define TARGET
#define WIDTH 4
#define UPDATE_AHEAD 1024

typedef float32x4_t floats;
typedef float64x2_t doubles;
typedef uint32x4_t words;

static inline floats square_root(floats values) {
    return vsqrtq_f32(values);
}

static inline bool any_set(words mask) {
    return vmaxvq_u32(mask) != 0;
}

static inline words load_halves(const uint16_t *halves) {
    return vmovl_u16(vld1_u16(halves));
}

static inline void store_halves(uint16_t *halves, words values) {
    vst1_u16(halves, vmovn_u32(values));
}

static inline floats load_f16(const uint16_t *halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

static inline void store_f16(uint16_t *halves, floats values) {
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

static inline floats round_to_f16(floats values) {
    return vcvt_f32_f16(vcvt_f16_f32(values));
}

static inline void add_square(floats values, doubles sums[2]) {
    doubles low = vcvt_f64_f32(vget_low_f32(values));
    doubles high = vcvt_high_f64_f32(values);
    sums[0] = vfmaq_f64(sums[0], low, low);
    sums[1] = vfmaq_f64(sums[1], high, high);
}

#include "optim/kernels_vector.h"

const ebb_optim_kernels ebb_optim_neon = {update, add_squares, scale};
#endif
