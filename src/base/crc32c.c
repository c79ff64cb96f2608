/* A CRC is a remainder of polynomials over GF(2), kept here with x^0 in the highest bit. It is
 * linear, so the parts of a buffer can be summed apart and joined:
 *
 *     crc(A B) = crc(A) * x^(8 * size of B) + crc(B) */
#include "base/crc32c.h"

#include <pthread.h>
#include <string.h>

#include "base/numbers.h"
#include "os/cpu.h"

/* The processor's instructions, under one name on both architectures. */
#if defined(__x86_64__)
#include <nmmintrin.h>
#define EBB_TARGET_CRC32C __attribute__((target("sse4.2")))
#define ebb_crc32c_byte _mm_crc32_u8
#define ebb_crc32c_word _mm_crc32_u64
/* As wide as the instruction's operand: narrowing it would cost a move in every round. */
typedef uint64_t ebb_crc32c_register;

#elif defined(__aarch64__)
#if defined(__clang__) /* its older headers hide the intrinsics unless a flag enables them */
#define EBB_TARGET_CRC32C __attribute__((target("crc")))
#define ebb_crc32c_byte __builtin_arm_crc32cb
#define ebb_crc32c_word __builtin_arm_crc32cd
#else
#include <arm_acle.h>
#define EBB_TARGET_CRC32C __attribute__((target("+crc")))
#define ebb_crc32c_byte __crc32cb
#define ebb_crc32c_word __crc32cd
#endif
typedef uint32_t ebb_crc32c_register;
#endif

#define POLYNOMIAL 0x82f63b78U
#define X_TO_THE(power) (0x80000000U >> (power))

/* The instruction takes three cycles, and a core starts up to three in each. */
#define STREAMS 8
/* Below this, joining the streams costs more than they save. */
#define LEAST_STREAM_BYTES ((size_t)512)
#define CACHE_LINE_BYTES 64
#define PREFETCH_BYTES 256
#define PIECE_BYTES (256 * EBB_KIB)

static pthread_once_t tables_made = PTHREAD_ONCE_INIT;
static uint32_t byte_then_zeros[8][256]; /* [n][b]: the remainder of byte b, then n zero bytes */
static uint32_t shift_factors[64];       /* [n]: x^(8 * 2^n) */

static uint32_t times_x(uint32_t value) {
    return (value >> 1) ^ (POLYNOMIAL & -(value & 1));
}

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a != 0; a <<= 1, b = times_x(b)) {
        product ^= b & -(a >> 31);
    }
    return product;
}

static void make_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (size_t zeros = 0; zeros < 8; zeros++) {
            remainder = multiply(X_TO_THE(8), remainder);
            byte_then_zeros[zeros][byte] = remainder;
        }
    }
    shift_factors[0] = X_TO_THE(8);
    for (size_t n = 1; n < 64; n++) {
        shift_factors[n] = multiply(shift_factors[n - 1], shift_factors[n - 1]);
    }
}

/* crc * x^(8 * size_bytes) */
static uint32_t shift(uint32_t crc, size_t size_bytes) {
    pthread_once(&tables_made, make_tables);
    for (; size_bytes != 0; size_bytes &= size_bytes - 1) {
        crc = multiply(crc, shift_factors[__builtin_ctzll(size_bytes)]);
    }
    return crc;
}

uint32_t ebb_crc32c_plain(uint32_t crc, const void *data, size_t size_bytes) {
    pthread_once(&tables_made, make_tables);
    const unsigned char *bytes = data;
    uint32_t remainder = ~crc;
    for (; size_bytes >= 8; size_bytes -= 8, bytes += 8) {
        uint64_t carried = remainder;
        remainder = 0;
        for (size_t i = 0; i < 8; i++, carried >>= 8) {
            remainder ^= byte_then_zeros[7 - i][(carried ^ bytes[i]) & 0xff];
        }
    }
    for (; size_bytes > 0; size_bytes--, bytes++) {
        remainder = (remainder >> 8) ^ byte_then_zeros[0][(remainder ^ *bytes) & 0xff];
    }
    return ~remainder;
}

#if defined(EBB_TARGET_CRC32C)
static uint64_t word_at(const unsigned char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static inline __attribute__((always_inline)) void prefetch_streams(uintptr_t first,
                                                                   size_t stream_bytes) {
    for (size_t i = 0; i < STREAMS; i++) {
        __builtin_prefetch((const void *)(first + i * stream_bytes));
    }
}

/* Covers STREAMS runs of `stream_bytes` side by side. */
EBB_TARGET_CRC32C static uint32_t over_streams(uint32_t remainder, const unsigned char *bytes,
                                               size_t stream_bytes) {
    ebb_crc32c_register streams[STREAMS] = {remainder};
    for (size_t offset = 0; offset < stream_bytes; offset += 8) {
        if (offset % CACHE_LINE_BYTES == 0) {
            prefetch_streams((uintptr_t)bytes + offset + PREFETCH_BYTES, stream_bytes);
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < STREAMS; i++) {
            streams[i] = ebb_crc32c_word(streams[i], word_at(bytes + i * stream_bytes + offset));
        }
    }
    uint32_t factor = shift(X_TO_THE(0), stream_bytes);
    remainder = 0;
    for (size_t i = 0; i < STREAMS; i++) {
        remainder = multiply(remainder, factor) ^ (uint32_t)streams[i];
    }
    return remainder;
}

EBB_TARGET_CRC32C static uint32_t with_instructions(uint32_t crc, const unsigned char *bytes,
                                                    size_t size_bytes) {
    ebb_crc32c_register remainder = ~crc;
    size_t stream_bytes = size_bytes / STREAMS / 8 * 8;
    size_t offset = 0;
    if (stream_bytes >= LEAST_STREAM_BYTES) {
        remainder = over_streams(~crc, bytes, stream_bytes);
        offset = STREAMS * stream_bytes;
    }
    for (; offset + 8 <= size_bytes; offset += 8) {
        remainder = ebb_crc32c_word(remainder, word_at(bytes + offset));
    }
    for (; offset < size_bytes; offset++) {
        remainder = ebb_crc32c_byte((uint32_t)remainder, bytes[offset]);
    }
    return ~(uint32_t)remainder;
}
#endif

uint32_t ebb_crc32c(uint32_t crc, const void *data, size_t size_bytes) {
#if defined(EBB_TARGET_CRC32C)
    if (ebb_os_has_crc32c()) {
        return with_instructions(crc, data, size_bytes);
    }
#endif
    return ebb_crc32c_plain(crc, data, size_bytes);
}

uint32_t ebb_crc32c_threaded(uint32_t crc, const void *data, size_t size_bytes) {
    if (size_bytes <= PIECE_BYTES) {
        return ebb_crc32c(crc, data, size_bytes);
    }
    uint32_t sum = shift(crc, size_bytes);
#pragma omp parallel for schedule(guided) reduction(^ : sum)
    for (size_t begin = 0; begin < size_bytes; begin += PIECE_BYTES) {
        size_t end = ebb_min(begin + PIECE_BYTES, size_bytes);
        sum ^= shift(ebb_crc32c(0, (const char *)data + begin, end - begin), size_bytes - end);
    }
    return sum;
}
