/* What the processor can do, found at run time. */
#ifndef EBB_OS_CPU_H
#define EBB_OS_CPU_H

#include <stdbool.h>

/* Of the sets that one processor has, a later one is better. */
typedef enum ebb_isa {
    EBB_ISA_PLAIN,
    EBB_ISA_NEON,
    EBB_ISA_AVX2,
    EBB_ISA_AVX512,
    EBB_ISA_COUNT
} ebb_isa;

/* Mark the functions that use a set: each names exactly what ebb_os_has_isa() checks. NEON needs no
 * mark, as every AArch64 processor has it. */
#define EBB_TARGET_AVX2 __attribute__((target("avx2,fma,f16c")))
#define EBB_TARGET_AVX512 \
    __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))

/* Fills an array, indexed by ebb_isa, with the addresses of NAME_plain, NAME_avx2 and so on. */
#if defined(__x86_64__)
#define EBB_VARIANTS(name) \
    { &name##_plain, NULL, &name##_avx2, &name##_avx512 }
#elif defined(__aarch64__)
#define EBB_VARIANTS(name) \
    { &name##_plain, &name##_neon }
#else
#define EBB_VARIANTS(name) \
    { &name##_plain }
#endif

bool ebb_os_has_isa(ebb_isa isa);
ebb_isa ebb_os_best_isa(void);

/* "plain", "neon", "avx2" or "avx512". */
const char *ebb_isa_name(ebb_isa isa);

/* SSE4.2, or the CRC extension of ARMv8. */
bool ebb_os_has_crc32c(void);

#endif
