// Vectors of AVX2 or AVX-512. No result depends on which, or on the compiler: only `multiply_add`
// fuses, and every sum has a fixed order.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define INTRINSIC(name) _mm512_##name
typedef __m256i_u halves;
#else
#define LANES 8
#define INTRINSIC(name) _mm256_##name
typedef __m128i_u halves;
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define CACHE_LINE 64
// Below this many values, waking the other threads costs more than they save.
#define WORTH_SHARING 8192

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE vec load(const void *from) { return INTRINSIC(loadu_ps)(from); }
INLINE vec splat(float x) { return INTRINSIC(set1_ps)(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE vec maximum(vec a, vec b) { return INTRINSIC(max_ps)(a, b); }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }

// Exactly 1 at 0, and infinite past 88.4. Below -80 it is 0, as subnormals are very slow.
INLINE vec exponential(vec x) {
  ivec vanishes = x < -80.0f;
  x = INTRINSIC(min_ps)(splat(89), maximum(splat(-80), x));  // This order keeps a NaN.
  ivec power = (ivec)INTRINSIC(cvtps_epi32)(x * 1.44269504f);
  vec n = __builtin_convertvector(power, vec);
  // ln 2 comes in two parts, of which the first has so few bits that its product is exact.
  vec rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  static const float taylor[] = {1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1};
  vec series = splat(1. / 5040);
  UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(taylor[i]));
  return where(vanishes, splat(0), series * (vec)((power + 127) << 23));
}

#define SUMS 16  // A norm has as many partial sums with either width of vector.

// `out` may be `x`, and `gain` may be null.
static inline void normalize(float *out, const float *x, const float *gain, int64_t n, float eps) {
  vec squares[SUMS / LANES] = {0};
  int64_t i = 0;
  for (; i + SUMS <= n; i += SUMS) {
    UNROLLED for (int v = 0; v < SUMS / LANES; v++) {
      squares[v] = multiply_add(load(x + i + v * LANES), load(x + i + v * LANES), squares[v]);
    }
  }
  float sum = 0;
  for (; i < n; i++) sum += x[i] * x[i];
  for (i = 0; i < SUMS; i++) sum += squares[i / LANES][i % LANES];
  float factor = 1 / __builtin_sqrtf(sum / n + eps);
#pragma omp simd
  for (i = 0; i < n; i++) out[i] = x[i] * factor * (gain ? gain[i] : 1);
}
