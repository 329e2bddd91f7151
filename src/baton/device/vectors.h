// Vectors of float32 as wide as the processor's, for the C kernels.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef int64_t Int;
typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));

// Runs its body on each vector of a row. LOAD and STORE mind a last one that is not full.
#define VECTORS(width, ...)                                                        \
    {                                                                              \
        Int at = 0;                                                                \
        for (const Int count = LANES; at + LANES <= width; at += LANES) __VA_ARGS__ \
        for (const Int count = width - at; at < width; at += LANES) __VA_ARGS__    \
    }
#define LOAD(row) load(row + at, count, 0)
#define STORE(row, value) ({ const Vec stored = value; memcpy(row + at, &stored, 4 * count); })

INLINE Vec load(const float *from, Int count, float padding) {
    if (count == LANES) return *(const Vec *)from;
    Vec loaded = (Vec){0} + padding;
    memcpy(&loaded, from, 4 * count);
    return loaded;
}

INLINE Vec choose(Bits is_first, Vec first, Vec second) {
    return (Vec)((is_first & (Bits)first) | (~is_first & (Bits)second));
}

// 2^n times a Taylor series of the rest, to float32's precision. NaN stays NaN.
INLINE Vec exponential(Vec x) {
    const Vec zero = {0};
    x = choose(x < -80.0f, zero - 80.0f, choose(x > 80.0f, zero + 80.0f, x));
    Bits n = __builtin_convertvector(x * 1.44269504f + 127.5f, Bits);
    Vec whole = __builtin_convertvector(n - 127, Vec), sum = zero + 1.0f;
    Vec rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    UNROLLED for (int term = 7; term > 0; term--) sum = 1.0f + sum * (rest * (1.0f / term));
    return sum * (Vec)(n << 23);
}

INLINE float total(Vec x) {
    union { Vec all; Four part[LANES / 4]; } parts = {x};
    Four sum = parts.part[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += parts.part[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}
