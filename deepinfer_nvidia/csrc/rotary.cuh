// The head norms and RoPE. Some neighbouring lanes take a head, with four pairs of channels apiece.
//
// Defined by the caller: HEAD_DIM; KV_HEADS; and GAIN_BYTES, the size of a norm's gain, or 0.
#pragma once

#include "attention.cuh"

constexpr int HALF = HEAD_DIM / 2, LANES_PER_HEAD = HALF / 4;

// A step's projections, and where they go.
struct Projections {
  const u16* qkv;
  u16* cache;
  const float* angles;
  const u8 *query_gain, *key_gain;
  const i64 *positions, *slots;
  i64 qkv_stride, page_stride;
  float eps;

  // Values count as further heads.
  DEVICE u16* cached(u64 slot, int head) const {
    return cache + slot / PAGE * page_stride + (head * PAGE + slot % PAGE) * HEAD_DIM;
  }
};

DEVICE int first_pair() { return threadIdx.x % LANES_PER_HEAD * 4; }

struct Floats {
  float of[4];

  static DEVICE Floats widen(uint2 four) {
    const float2 low = from_bfloat16_pair(four.x), high = from_bfloat16_pair(four.y);
    return {low.x, low.y, high.x, high.y};
  }

  template <int BYTES>
  static DEVICE Floats read(const void* table, int half) {
    const int index = (half * HALF + first_pair()) / 4;
    if constexpr (BYTES == 2) return widen(__ldca(static_cast<const uint2*>(table) + index));
    const float4 four = BYTES ? __ldca(static_cast<const float4*>(table) + index) : float4{};
    return {four.x, four.y, four.z, four.w};
  }

  DEVICE uint2 narrow() const {
    return {to_bfloat16_pair(of[0], of[1]), to_bfloat16_pair(of[2], of[3])};
  }
};

struct Gains {
  Floats low, high;

  DEVICE Gains(const u8* gain)
      : low(Floats::read<GAIN_BYTES>(gain, 0)), high(Floats::read<GAIN_BYTES>(gain, 1)) {}
};

struct Angles {
  Floats cos, sin;

  DEVICE Angles(const float* row) : cos(Floats::read<4>(row, 0)), sin(Floats::read<4>(row, 1)) {}
};

// A lane's part of a head.
struct Head {
  uint2 halves[2] = {};

  DEVICE void load(const u16* head) {
    UNROLL for (int half = 0; half < 2; ++half)
      halves[half] = __ldcg(reinterpret_cast<const uint2*>(head + half * HALF + first_pair()));
  }

  DEVICE void store(u16* head) const {
    UNROLL for (int half = 0; half < 2; ++half)
      *reinterpret_cast<uint2*>(head + half * HALF + first_pair()) = halves[half];
  }

  // The whole warp must call it.
  DEVICE Head turned(const Gains& gains, const Angles& angles, float eps) const {
    Floats low = Floats::widen(halves[0]), high = Floats::widen(halves[1]);
    if constexpr (GAIN_BYTES) {
      auto square = [&](int i) { return fmaf(high.of[i], high.of[i], low.of[i] * low.of[i]); };
      float sum = (square(0) + square(1)) + (square(2) + square(3));
      UNROLL for (int distance = 1; distance < LANES_PER_HEAD; distance *= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
      const float factor = inverse_root(sum / HEAD_DIM + eps);
      UNROLL for (int i = 0; i < 4; ++i)
        low.of[i] *= factor * gains.low.of[i], high.of[i] *= factor * gains.high.of[i];
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const float cos = angles.cos.of[i], sin = angles.sin.of[i], x = low.of[i], y = high.of[i];
      low.of[i] = fmaf(x, cos, -(y * sin)), high.of[i] = fmaf(y, cos, x * sin);
    }
    return {{low.narrow(), high.narrow()}};
  }
};
