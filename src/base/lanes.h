/* Vectors of LANES numbers, in the compiler's vector extension, and their way to and from arrays.
 *
 * A kernel's file picks its instruction set by defining LANES: 16 for AVX-512, 8 for AVX2 and 4 for
 * NEON. That gives it TARGET, the attribute for its functions, and `halves`, which are LANES 16-bit
 * elements side by side. */
#ifndef EBB_BASE_LANES_H
#define EBB_BASE_LANES_H

#include <stdbool.h>
#include <string.h>

#include "base/numbers.h"
#include "os/cpu.h"

typedef float floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), may_alias));

#define INLINE TARGET static inline __attribute__((always_inline))

#if LANES == 16
#include <immintrin.h>
#define TARGET EBB_TARGET_AVX512
typedef __m256i halves;

INLINE words widen(halves values) {
    return (words)_mm512_cvtepu16_epi32(values);
}

INLINE halves narrow(words values) {
    return _mm512_cvtepi32_epi16((__m512i)values);
}

INLINE floats from_f16(halves values) {
    return _mm512_cvtph_ps(values);
}

/* With a mask, because GCC's unmasked macro trips -Wconversion in unoptimised builds. */
INLINE halves to_f16(floats values) {
    return _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}

#elif LANES == 8
#include <immintrin.h>
#define TARGET EBB_TARGET_AVX2
typedef __m128i halves;

INLINE words widen(halves values) {
    return (words)_mm256_cvtepu16_epi32(values);
}

INLINE halves narrow(words values) {
    __m128i high = _mm256_extracti128_si256((__m256i)values, 1);
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values), high);
}

INLINE floats from_f16(halves values) {
    return _mm256_cvtph_ps(values);
}

INLINE halves to_f16(floats values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

#else
#include <arm_neon.h>
#define TARGET
typedef uint16x4_t halves;

INLINE words widen(halves values) {
    return vmovl_u16(values);
}

INLINE halves narrow(words values) {
    return vmovn_u32(values);
}

INLINE floats from_f16(halves values) {
    return vcvt_f32_f16(vreinterpret_f16_u16(values));
}

INLINE halves to_f16(floats values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values));
}
#endif

INLINE floats load(const void *array, ebb_dtype dtype, size_t index) {
    const char *from = (const char *)array + index * ebb_dtype_bytes(dtype);
    if (dtype == EBB_F32) {
        floats values;
        memcpy(&values, from, sizeof values);
        return values;
    }
    halves values;
    memcpy(&values, from, sizeof values);
    return dtype == EBB_BF16 ? (floats)(widen(values) << 16) : from_f16(values);
}

/* Leaves the nearest bf16 in the high half of each word. A NaN's payload may carry out of it. */
INLINE words round_to_bf16(floats values) {
    words bits = (words)values;
    return bits + 0x7fff + (bits >> 16 & 1);
}

/* Calls function(dtype, ...) with a constant type, so that its loops do not test it. */
#define WITH_CONSTANT_DTYPE(function, dtype, ...)            \
    ((dtype) == EBB_F32    ? function(EBB_F32, __VA_ARGS__)  \
     : (dtype) == EBB_BF16 ? function(EBB_BF16, __VA_ARGS__) \
                           : function(EBB_F16, __VA_ARGS__))

#endif
