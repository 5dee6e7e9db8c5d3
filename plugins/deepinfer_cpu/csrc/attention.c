// Paged causal attention. A page is [slot][key or value][head][channel].
//
// Each lane of a vector is one query: a token, and a head of those that share a key head. So the
// cache is read where it lies, and the softmax never looks across lanes. Keys go by in blocks that
// begin at fixed positions, and a block that a query cannot see leaves its bits as they are.
#include "simd.h"

#define PAGE 16
#define KEYS 8
#define NO_PEAK -1e30f  // Finite, so that a query that has seen no key subtracts no infinities.

typedef struct {
  int64_t heads, kv_heads, head_dim, rotary_dim, window, value_norm;
  float scale, softcap;
} Spec;

typedef struct {
  const int64_t *query_starts, *rows, *positions;
  const int32_t *page_table;
  int64_t sequences, tokens, pages_in_row;
} Step;

static void turn(float *head, const float *angles, int64_t pairs) {
#pragma omp simd
  for (int64_t i = 0; i < pairs; i++) {
    float low = head[i], high = head[pairs + i], cosine = angles[i], sine = angles[pairs + i];
    head[i] = low * cosine - high * sine, head[pairs + i] = high * cosine + low * sine;
  }
}

// Without a cache, `qkv` has only queries.
void rotate_and_store(const Spec *spec, float *qkv, int64_t tokens, const int64_t *positions,
                      const float *table, const float *query_gain, const float *key_gain, float eps,
                      float *cache, int64_t page_stride, const int64_t *slots) {
  int64_t dim = spec->head_dim, heads = spec->heads, kv_heads = cache ? spec->kv_heads : 0;
  int64_t entry = 2 * kv_heads * dim;
#pragma omp parallel for if (tokens * heads * dim > WORTH_SHARING)
  for (int64_t token = 0; token < tokens; token++) {
    float *row = qkv + token * (heads * dim + entry);
    for (int64_t h = 0; h < heads + 2 * kv_heads; h++) {
      float *head = row + h * dim;
      if (h < heads + kv_heads) {
        if (query_gain) normalize(head, head, h < heads ? query_gain : key_gain, dim, eps);
        turn(head, table + positions[token] * spec->rotary_dim, spec->rotary_dim / 2);
      } else if (spec->value_norm) {
        normalize(head, head, NULL, dim, eps);
      }
    }
    if (cache) {
      float *to = cache + slots[token] / PAGE * page_stride + slots[token] % PAGE * entry;
      memcpy(to, row + heads * dim, entry * sizeof(float));
    }
  }
}

// The keys of one head of one sequence, from `first` to `last`.
typedef struct {
  const float *cache;
  const int32_t *pages;
  int64_t page_stride, entry, first, last;
} Keys;

// A position outside the range repeats a real key. Its own may be NaN, which no mask cancels.
INLINE const float *key_at(const Keys *keys, int64_t position) {
  uint64_t at = min(max(position, keys->first), keys->last);
  return keys->cache + keys->pages[at / PAGE] * keys->page_stride + at % PAGE * keys->entry;
}

// Adds the weighted values to `mixed`, and returns `mass` with their weights added.
static vec fold(const Spec *spec, const Keys *keys, const vec *queries, ivec positions, vec peak,
                vec mass, vec *mixed) {
  int64_t dim = spec->head_dim, to_value = keys->entry / 2;
  int32_t window = spec->window ? min(spec->window, INT32_MAX) : INT32_MAX;
  for (int64_t start = keys->first / KEYS * KEYS; start <= keys->last; start += KEYS) {
    const float *block[KEYS];
    vec scores[KEYS], new_peak = peak;
    UNROLLED for (int j = 0; j < KEYS; j++) {
      block[j] = key_at(keys, start + j), scores[j] = splat(0);
      const float *next = key_at(keys, start + KEYS + j);
      for (int64_t d = 0; d < dim; d += CACHE_LINE / sizeof(float)) {
        _mm_prefetch(next + d, _MM_HINT_T1), _mm_prefetch(next + to_value + d, _MM_HINT_T1);
      }
    }
    for (int64_t d = 0; d < dim; d++) {
      UNROLLED for (int j = 0; j < KEYS; j++) {
        scores[j] = multiply_add(queries[d], splat(block[j][d]), scores[j]);
      }
    }
    UNROLLED for (int j = 0; j < KEYS; j++) {
      if (spec->softcap) {
        scores[j] = spec->softcap * (1 - 2 / (exponential(2 * scores[j] / spec->softcap) + 1));
      }
      ivec age = positions - (int32_t)(start + j);
      scores[j] = where((age >= 0) & (age < window), scores[j], splat(-__builtin_inff()));
      new_peak = maximum(new_peak, scores[j]);
    }
    vec decay = exponential(peak - new_peak);
    peak = new_peak, mass *= decay;
    UNROLLED for (int j = 0; j < KEYS; j++) {
      mass += scores[j] = exponential(scores[j] - peak), block[j] += to_value;
    }
    for (int64_t d = 0; d < dim; d++) {
      vec sum = mixed[d] * decay;
      UNROLLED for (int j = 0; j < KEYS; j++) {
        sum = multiply_add(scores[j], splat(block[j][d]), sum);
      }
      mixed[d] = sum;
    }
  }
  return mass;
}

// `queries` is [token][head][channel], with its tokens `query_stride` apart. `sinks` may be null.
void attend(const Spec *spec, const Step *step, const float *queries, int64_t query_stride,
            const float *cache, int64_t page_stride, const float *sinks, float *out) {
  int64_t dim = spec->head_dim, group = spec->heads / spec->kv_heads, width = spec->heads * dim;
  int64_t real = step->query_starts[step->sequences];
  memset(out + real * width, 0, (step->tokens - real) * width * sizeof(float));
#pragma omp parallel
  for (int64_t sequence = 0; sequence < step->sequences; sequence++) {
    int64_t begin = step->query_starts[sequence] * group;
    int64_t end = step->query_starts[sequence + 1] * group, tiles = ceil_div(end - begin, LANES);
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < tiles * spec->kv_heads; task++) {
      int64_t kv_head = task / tiles, top = begin + task % tiles * LANES;
      int64_t count = min(LANES, end - top);
      vec across[dim], mixed[dim], peak = splat(NO_PEAK);
      memset(across, 0, sizeof across), memset(mixed, 0, sizeof mixed);
      ivec positions = {0};
      for (int lane = 0; lane < count; lane++) {
        int64_t token = (top + lane) / group, head = kv_head * group + (top + lane) % group;
        const float *query = queries + token * query_stride + head * dim;
        for (int64_t d = 0; d < dim; d++) across[d][lane] = query[d] * spec->scale;
        positions[lane] = step->positions[token];
        if (sinks) peak[lane] = sinks[head];
      }
      Keys keys = {
          .cache = cache + kv_head * dim,
          .pages = step->page_table + step->rows[sequence] * step->pages_in_row,
          .page_stride = page_stride,
          .entry = 2 * spec->kv_heads * dim,
          .first = spec->window ? max(0, positions[0] + 1 - spec->window) : 0,
          .last = positions[count - 1],
      };
      vec mass = fold(spec, &keys, across, positions, peak, splat(sinks != NULL), mixed);
      for (int64_t d = 0; d < dim; d++) mixed[d] /= mass;
      for (int lane = 0; lane < count; lane++) {
        int64_t token = (top + lane) / group, head = kv_head * group + (top + lane) % group;
        for (int64_t d = 0; d < dim; d++) out[token * width + head * dim + d] = mixed[d][lane];
      }
    }
  }
}
