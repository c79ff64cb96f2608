/* The kernels on NEON. Its processors notice long writes by themselves, so nothing streams. */
#include "moe/kernels.h"

#if defined(__aarch64__)
#define LANES 4
#include "moe/lanes_route.h"
#include "moe/lanes_rows.h"

INLINE ints where_greater(ints a, ints b, ints yes, ints no) {
    return vbslq_s32(vcgtq_s32(a, b), yes, no);
}

INLINE floats larger(floats a, floats b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE floats smaller(floats a, floats b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

INLINE floats zip_low(floats a, floats b) {
    return vzip1q_f32(a, b);
}

INLINE floats zip_high(floats a, floats b) {
    return vzip2q_f32(a, b);
}

INLINE void stream_floats(void *to, floats values) {
    memcpy(to, &values, sizeof values);
}

INLINE void stream_halves(void *to, halves values) {
    memcpy(to, &values, sizeof values);
}

const ebb_moe_kernels ebb_moe_neon = {route, route_backward, copy, sum, slot_backward};
#endif
