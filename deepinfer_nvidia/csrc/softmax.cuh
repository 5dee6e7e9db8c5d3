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

// Hide all but the first `visible` keys from one of the thread's lines.
DEVICE void mask(float (&scores)[PAGE / 2], int which, int visible) {
  visible -= threadIdx.x % 4 * 2;
  UNROLL for (int i = 0; i < PAGE / 2; ++i)
    if (i / 2 % 2 == which && i / 4 * 8 + i % 2 >= visible) scores[i] = __int_as_float(0xFF800000);
}

DEVICE void round_weights(u32 (&weights)[PAGE / 4], const float (&exact)[PAGE / 2]) {
  UNROLL for (int i = 0; i < PAGE / 4; ++i)
    weights[i] = to_bfloat16_pair(exact[2 * i], exact[2 * i + 1]);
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

struct Softmax {
  // The present segment. Each thread has its own part of the mass.
  float peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {}, mixed[HEAD_DIM / 2] = {};
  // The segments before it.
  float total_peak[2] = {NO_PEAK, NO_PEAK}, total_mass[2] = {}, total[HEAD_DIM / 2] = {};
  // What `weigh` leaves for `rescale`, because a product is still adding to `mixed`.
  float decay[2];
  Merger mergers[2];
  bool ends_segment;

  DEVICE void end_segment(int which, bool ends) {
    float sum = mass[which];
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    mergers[which] = Merger();
    if (ends) {
      mergers[which] = Merger(total_peak[which], total_mass[which], peak[which], sum);
      peak[which] = NO_PEAK, mass[which] = 0;
    }
  }

  // Turn a page's scores into weights. A line that does not read the page stays as it is.
  DEVICE void weigh(float (&scores)[PAGE / 2], float scale, bool starts_segment,
                    const bool (&reads)[2]) {
    ends_segment = starts_segment;
    if (starts_segment) end_segment(0, reads[0]), end_segment(1, reads[1]);
    UNROLL for (int which = 0; which < 2; ++which) {
      float* own = scores + 2 * which;
      float even = own[0], odd = own[1];
      UNROLL for (int i = 4; i < PAGE / 2; i += 4)
        even = fmaxf(even, own[i]), odd = fmaxf(odd, own[i + 1]);
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      top = fmaxf(peak[which], top * scale);

      even = odd = 0;
      UNROLL for (int i = 0; i < PAGE / 2; i += 4) {
        even += own[i] = power_of_two(fmaf(own[i], scale, -top));
        odd += own[i + 1] = power_of_two(fmaf(own[i + 1], scale, -top));
      }
      decay[which] = starts_segment && reads[which] ? 0 : power_of_two(peak[which] - top);
      peak[which] = top, mass[which] = fmaf(mass[which], decay[which], even + odd);
    }
  }

  DEVICE void merge_mixed() {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) total[i] = mergers[i / 2 % 2](total[i], mixed[i]);
  }

  DEVICE void rescale() {
    if (ends_segment) merge_mixed();
    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) mixed[i] *= decay[i / 2 % 2];
  }

  DEVICE void finish() {
    end_segment(0, true), end_segment(1, true);
    merge_mixed();
  }

  DEVICE void store(u16* line, int which, bool real) const {
    const float factor = reciprocal(total_mass[which]);
    auto pair = [&](int i) {
      return to_bfloat16_pair(total[i + 2 * which] * factor, total[i + 2 * which + 1] * factor);
    };
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 16) {
      const uint4 words = transpose(pair(i), pair(i + 4), pair(i + 8), pair(i + 12));
      if (real) reinterpret_cast<uint4*>(line + 2 * i)[threadIdx.x % 4] = words;
    }
  }

  DEVICE void store_partial(float* line, int which) const {
    float2* pairs = reinterpret_cast<float2*>(line) + threadIdx.x % 4;
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4)
      pairs[i] = {total[i + 2 * which], total[i + 2 * which + 1]};
    if (threadIdx.x % 4 == 0) pairs[HEAD_DIM / 2] = {total_peak[which], total_mass[which]};
  }
};

// Merge four channels of a line's segments, which lie `stride` floats apart.
DEVICE void merge_partials(u16* out, const float* partial, int stride, int parts, int channel) {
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
  const float factor = reciprocal(mass);
  *reinterpret_cast<uint2*>(out + channel) = {to_bfloat16_pair(total.x * factor, total.y * factor),
                                              to_bfloat16_pair(total.z * factor, total.w * factor)};
}
