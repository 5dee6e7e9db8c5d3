// The online softmax of attention, in the layout of the tensor cores' results: item i of a thread
// belongs to its line i / 2 % 2, and to column i / 4 * 8 + lane % 4 * 2 + i % 2.
//
// The compiler fuses nothing here, so each step rounds alike wherever it is inlined.
#pragma once

#include "attention.cuh"

// Finite, so that a line that has seen no key yet does not compute infinity minus infinity.
constexpr float NO_PEAK = -1e30f;
// A line's mixed values, then its peak and its mass.
constexpr int PARTIAL_FLOATS = HEAD_DIM + 4;
// Registers cannot hold two sums of such a head, so that of the earlier segments is in memory.
constexpr bool WIDE_HEAD = HEAD_DIM > 128;
// A line's peak is set so many powers of two above its highest score.
constexpr float HEADROOM = 16;

using Scores = float[PAGE / 2];
using Weights = u32[PAGE / 4];

// Merges a segment into those before it. Merging with an empty one changes no bit.
struct Merger {
  float kept = 1, added = 0;

  Merger() = default;

  DEVICE Merger(float& peak, float& mass, float other_peak, float other_mass) {
    const float top = fmaxf(peak, other_peak);
    kept = power_of_two(peak - top), added = power_of_two(other_peak - top);
    peak = top, mass = (*this)(mass, other_mass);
  }

  DEVICE float operator()(float total, float other) const {
    return fmaf(total, kept, other * added);
  }
};

// Hide from one of the thread's lines the keys before `edge`, or else all the others.
template <bool BEFORE>
DEVICE void mask(Scores& scores, int which, int edge) {
  edge -= threadIdx.x % 4 * 2;
  UNROLL for (int i = 0; i < PAGE / 2; ++i)
    if (i / 2 % 2 == which && (i / 4 * 8 + i % 2 < edge) == BEFORE)
      scores[i] = __int_as_float(0xFF800000);
}

// Take tanh of the scores times a factor, of which `steepness` is 2 / ln 2 times.
DEVICE void cap(Scores& scores, float steepness) {
  UNROLL for (int i = 0; i < PAGE / 2; ++i)
    scores[i] = fmaf(reciprocal(1 + power_of_two(scores[i] * steepness)), -2, 1);
}

// Return what a line's mixed values are multiplied by. A sink is one more score, with no value.
DEVICE float normalizer(float peak, float mass, float sink) {
  return reciprocal(SINKS ? mass + power_of_two(fmaf(sink, LOG2_E, -peak)) : mass);
}

// Give lane j of four neighbours the j-th word of each.
DEVICE uint4 transpose(u32 a, u32 b, u32 c, u32 d) {
  auto swap = [](u32& low, u32& high, int distance) {
    const bool upper = threadIdx.x & distance;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
    low = upper ? received : low, high = upper ? high : received;
  };
  swap(a, b, 1), swap(c, d, 1), swap(a, c, 2), swap(b, d, 2);
  return {a, b, c, d};
}

// A line's peak is raised only when a score passes it, and then with room to spare. Weights are as
// precise at any size, so most pages need neither a maximum nor a pass over the mixed values.
struct Softmax {
  float4* total;  // The mixed values of the segments before the present one.
  bool is_real;   // The thread has a line that will be stored.
  // The present segment. Each thread has its own part of the mass.
  float peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {}, mixed[HEAD_DIM / 2] = {};
  // The segments before it.
  float total_peak[2] = {NO_PEAK, NO_PEAK}, total_mass[2] = {};
  bool has_total = false;

  DEVICE Softmax(float4* total, bool is_real) : total(total), is_real(is_real) {
    if constexpr (!WIDE_HEAD) UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) total[i] = {};
  }

  // Return whether `raise_peaks` might change one of the warp's lines: a weight has reached 2.
  DEVICE bool weigh(Weights& weights, const Scores& scores, float scale) const {
    u32 bits = 0;
    UNROLL for (int i = 0; i < PAGE / 4; ++i) {
      const float low = power_of_two(fmaf(scores[2 * i], scale, -peak[i % 2]));
      const float high = power_of_two(fmaf(scores[2 * i + 1], scale, -peak[i % 2]));
      bits |= weights[i] = to_bfloat16_pair(low, high);
    }
    return __any_sync(ALL_LANES, bits & 0x40004000);
  }

  // With the weights as they were rounded, the rounding of a dominant one cancels.
  DEVICE void add_mass(const Weights& weights) {
    float sums[4];
    UNROLL for (int i = 0; i < PAGE / 4; ++i) {
      const float2 pair = from_bfloat16_pair(weights[i]);
      sums[i % 4] = i < 4 ? pair.x + pair.y : sums[i % 4] + (pair.x + pair.y);
    }
    mass[0] += sums[0] + sums[2], mass[1] += sums[1] + sums[3];
  }

  // A line's own scores decide, with a margin that keeps `weigh` from missing a rise.
  DEVICE void raise_peaks(const Scores& scores, float scale, const bool (&restarts)[2]) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]}, decay[2];
    UNROLL for (int i = 4; i < PAGE / 2; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    top[0] = fmaxf(top[0], top[1]), top[1] = fmaxf(top[2], top[3]);
    UNROLL for (int i = 0; i < 4; ++i)
      top[i % 2] = fmaxf(top[i % 2], __shfl_xor_sync(ALL_LANES, top[i % 2], 1 + i / 2));
    UNROLL for (int which = 0; which < 2; ++which) {
      const float old = restarts[which] ? NO_PEAK : peak[which];
      peak[which] = fmaf(top[which], scale, -old) > 1.5f ? fmaf(top[which], scale, HEADROOM) : old;
      decay[which] = restarts[which] ? 0 : power_of_two(old - peak[which]);
      mass[which] *= decay[which];
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) mixed[i] *= decay[i / 2 % 2];
  }

  DEVICE Merger merge_mass(int which, bool ends) {
    float sum = mass[which];
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    return ends ? Merger(total_peak[which], total_mass[which], peak[which], sum) : Merger();
  }

  // Return four of the thread's mixed values, with the present segment merged in.
  DEVICE float4 merged(int index, const Merger& first, const Merger& second) const {
    const float4 old = !WIDE_HEAD || has_total ? total[index] : float4{};
    const float* own = mixed + 4 * index;
    return {first(old.x, own[0]), first(old.y, own[1]),
            second(old.z, own[2]), second(old.w, own[3])};
  }

  // A line that ends its segment must then restart.
  DEVICE void end_segment(const bool (&ends)[2]) {
    const Merger first = merge_mass(0, ends[0]), second = merge_mass(1, ends[1]);
    if (WIDE_HEAD && !(is_real && (ends[0] || ends[1]))) return;
    UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) total[i] = merged(i, first, second);
    has_total = true;
  }

  // Afterwards `mixed` is that of all the segments.
  DEVICE void finish() {
    const Merger first = merge_mass(0, true), second = merge_mass(1, true);
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4) {
      const float4 all = merged(i / 4, first, second);
      mixed[i] = all.x, mixed[i + 1] = all.y, mixed[i + 2] = all.z, mixed[i + 3] = all.w;
    }
  }

  DEVICE void store(u16* line, int which, bool real, float sink) const {
    const float factor = normalizer(total_peak[which], total_mass[which], sink);
    auto pair = [&](int i) {
      return to_bfloat16_pair(mixed[i + 2 * which] * factor, mixed[i + 2 * which + 1] * factor);
    };
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 16) {
      const uint4 words = transpose(pair(i), pair(i + 4), pair(i + 8), pair(i + 12));
      if (real) reinterpret_cast<uint4*>(line + 2 * i)[threadIdx.x % 4] = words;
    }
  }

  DEVICE void store_partial(float* line, int which) const {
    float2* pairs = reinterpret_cast<float2*>(line) + threadIdx.x % 4;
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4)
      pairs[i] = {mixed[i + 2 * which], mixed[i + 2 * which + 1]};
    if (threadIdx.x % 4 == 0) pairs[HEAD_DIM / 2] = {total_peak[which], total_mass[which]};
  }
};

// Merge four channels of a line's segments, which lie `stride` floats apart.
DEVICE void merge_partials(u16* out, const float* partial, int stride, int parts, int channel,
                           float sink) {
  constexpr int AT_ONCE = 8;
  float peak = NO_PEAK, mass = 0;
  float4 total = {};
  for (int first = 0; first < parts; first += AT_ONCE) {
    float2 sums[AT_ONCE];
    float4 mixed[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const float* line = partial + i64(min(first + i, parts - 1)) * stride;
      sums[i] = __ldcg(reinterpret_cast<const float2*>(line + HEAD_DIM));
      mixed[i] = __ldcg(reinterpret_cast<const float4*>(line + channel));
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i >= parts) break;
      const Merger merge(peak, mass, sums[i].x, sums[i].y);
      total = {merge(total.x, mixed[i].x), merge(total.y, mixed[i].y), merge(total.z, mixed[i].z),
               merge(total.w, mixed[i].w)};
    }
  }
  const float factor = normalizer(peak, mass, sink);
  *reinterpret_cast<uint2*>(out + channel) = {to_bfloat16_pair(total.x * factor, total.y * factor),
                                              to_bfloat16_pair(total.z * factor, total.w * factor)};
}
