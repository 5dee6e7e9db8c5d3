// Temperature, truncation and the Gumbel-max draw. Nothing is sorted, and a token's noise is worked
// out in full only if a bound shows that the token could win.
#include <stdlib.h>

#include "simd.h"

#define GOLDEN 0x9E3779B97F4A7C15
#define NEVER (-__builtin_inff())
#define WHOLE 0x1p40f  // Masses are counted in these parts of the largest, so that sums are exact.

// The table's columns, which `rows` indexes.
typedef struct {
  const int64_t *stream, *top_k;
  const float *temperature, *top_p, *min_p;
} Table;

INLINE uint64_t mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// No scaled logit is positive, so the bits of its magnitude grow as it falls.
INLINE int32_t depth(float scaled) {
  int32_t bits;
  memcpy(&bits, &scaled, sizeof bits);
  return bits & INT32_MAX;
}

static int64_t weight_to(int32_t floor, const float *scaled, const int64_t *weights, int64_t n) {
  int64_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < n; i++) sum += weights[i] & -(int64_t)(depth(scaled[i]) <= floor);
  return sum;
}

// Keeps a token if the likelier ones, and its equals of lower id, weigh less than `limit`.
static void keep_likeliest(float *scaled, const int64_t *weights, int64_t n, int64_t limit) {
  int32_t last = 0;
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    if (weight_to(last + bit - 1, scaled, weights, n) < limit) last += bit;
  }
  int64_t before = weight_to(last - 1, scaled, weights, n);
  for (int64_t i = 0; i < n; i++) {
    int32_t own = depth(scaled[i]);
    if (own > last || (own == last && before >= limit)) scaled[i] = NEVER;
    if (own == last) before += weights[i];
  }
}

// `scaled` and `weights` have room for a whole number of vectors.
static void cut(const Table *table, int64_t row, float *scaled, int64_t *weights, int64_t n) {
  if (table->top_k[row] < n) {
    for (int64_t i = 0; i < n; i++) weights[i] = 1;
    keep_likeliest(scaled, weights, n, table->top_k[row]);
  }
  float top_p = table->top_p[row], min_p = table->min_p[row];
  if (top_p == 1 && min_p == 0) return;
  int64_t total = 0;
  for (int64_t at = 0; at < n; at += LANES) {
    vec masses = exponential(load(scaled + at));
    for (int64_t lane = 0; lane < min(LANES, n - at); lane++) {
      total += weights[at + lane] = masses[lane] > 0 ? masses[lane] * WHOLE : 0;
    }
    vec kept = where(masses >= min_p, load(scaled + at), splat(NEVER));
    memcpy(scaled + at, &kept, sizeof kept);
  }
  if (top_p < 1) keep_likeliest(scaled, weights, n, max(1, __builtin_ceil((double)top_p * total)));
}

// `likeliest` is the answer if every score is NaN or minus infinity.
static int64_t race(const float *scaled, int64_t n, uint64_t key, int64_t likeliest) {
  float best = NEVER;
  for (int64_t token = 0; token < n; token++) {
    uint64_t bits = mix(key + token * GOLDEN);
    // The noise is less than -log(v), and v is at least 2 ** -(leading zeros + 1).
    if (!(scaled[token] + 0.6932f * (__builtin_clzll(bits | 1) + 1) > best)) continue;
    float v = __builtin_fminf(((int64_t)(bits >> 1) + 0.5f) * 0x1p-63f, 1 - 0x1p-24f);
    float score = scaled[token] - (float)__builtin_log((float)-__builtin_log1p(-v));
    if (score > best) best = score, likeliest = token;
  }
  return likeliest;
}

static int64_t argmax(const float *logits, int64_t n) {
  vec peaks = splat(NEVER);
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) peaks = maximum(load(logits + i), peaks);
  float peak = NEVER;
  for (; i < n; i++) peak = __builtin_fmaxf(peak, logits[i]);
  for (i = 0; i < LANES; i++) peak = __builtin_fmaxf(peak, peaks[i]);
  for (i = 0; i < n; i++) {
    if (logits[i] == peak) return i;
  }
  return 0;
}

// Returns whether memory ran out.
int draw(int64_t *tokens, const float *logits, int64_t count, int64_t n, const Table *table,
         const int64_t *rows, const int64_t *positions, int64_t noise, int64_t truncation) {
  int failed = 0;
#pragma omp parallel for schedule(dynamic) reduction(| : failed) if (count > 1)
  for (int64_t d = 0; d < count; d++) {
    const float *own = logits + d * n;
    float temperature = noise ? table->temperature[rows[d]] : 0;
    float peak = own[tokens[d] = argmax(own, n)];
    if (temperature == 0) continue;
    int64_t *weights = calloc(n + LANES, sizeof(int64_t) + sizeof(float));
    if ((failed |= !weights)) continue;
    float *scaled = (float *)(weights + n + LANES);
    // The largest becomes 0 before the division, so a tiny temperature cannot overflow.
#pragma omp simd
    for (int64_t i = 0; i < n; i++) scaled[i] = (own[i] - peak) / temperature;
    if (truncation) cut(table, rows[d], scaled, weights, n);
    uint64_t key = mix(table->stream[rows[d]] + (uint64_t)positions[d] * GOLDEN);
    tokens[d] = race(scaled, n, key, tokens[d]);
    free(weights);
  }
  return failed;
}
