// The arithmetic of the rows that `fp8_rows.py` describes, for every kernel that makes them.
#pragma once

#include "ptx.cuh"

// The bytes that follow a row's codes. The scale begins them.
constexpr int ROW_TAIL = 128;

DEVICE u32 larger_half(u32 pair) { return larger_pairs(pair, pair >> 16) & 0x7FFF; }

// For two bfloat16 at once: 256 times the least power of two that scales 448 up to a peak.
DEVICE u32 ceilings(u32 peaks) {
  constexpr u32 LEAST = (127 - 14) << 7;  // That of 1e-4.
  return larger_pairs(peaks + 0x001F001F & 0x7F807F80, LEAST << 16 | LEAST);
}

DEVICE float scale_of(u32 peak) { return from_bfloat16(ceilings(peak) - (8 << 7)); }

DEVICE u32 peaks_of_eight_lanes(u32 pair) {
  UNROLL for (int distance = 1; distance < 8; distance *= 2)
    pair = larger_pairs(pair, __shfl_xor_sync(ALL_LANES, pair, distance));
  return pair & 0x7FFF7FFF;
}

// Four neighbouring values of each of a step's four runs. Eight lanes hold the step.
struct Unit {
  u32 pairs[4][2];

  DEVICE u32 peaks(int run) const { return larger_pairs(pairs[run][0], pairs[run][1]); }

  DEVICE u32 peaks() const {
    return larger_pairs(larger_pairs(peaks(0), peaks(1)), larger_pairs(peaks(2), peaks(3)));
  }

  DEVICE void round_runs() {
    UNROLL for (int first = 0; first < 4; first += 2) {
      const u32 one = peaks(first), other = peaks(first + 1);
      const u32 both = larger_pairs(pick_bytes(one, other, 0x5410), pick_bytes(one, other, 0x7632));
      const u32 least_normals = ceilings(peaks_of_eight_lanes(both)) - 0x00010001 * (14 << 7);
      UNROLL for (int i = 0; i < 4; ++i) {
        // The last bit of 16 times the leading one is a step of E4M3, so adding that rounds to
        // even.
        u32& pair = pairs[first + i / 2][i % 2];
        const u32 least = pick_bytes(least_normals, 0, i / 2 ? 0x3232 : 0x1010);
        const u32 leading = larger_pairs(pair & 0xFF80FF80, least);
        pair =
            multiply_add_pairs(leading, 0xC180C180, multiply_add_pairs(leading, 0x41804180, pair));
      }
    }
  }

  DEVICE uint4 codes(float scale) const {
    const u32 inverse = (254 << 23) - __float_as_uint(scale);
    auto two = [&](u32 pair) {
      const u32 scaled = multiply_pairs(pair, inverse | inverse >> 16);
      return to_fp8_pair(from_bfloat16(scaled), from_bfloat16(scaled >> 16));
    };
    auto four = [&](int run) { return two(pairs[run][0]) | two(pairs[run][1]) << 16; };
    return {four(0), four(1), four(2), four(3)};
  }
};
