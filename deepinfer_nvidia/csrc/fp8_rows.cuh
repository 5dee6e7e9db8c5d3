// Rounds rows of bfloat16 to E4M3, with a power of two as each row's scale. `fp8_rows.py` describes
// the result. The arithmetic is exact, so it does not matter which kernel does it.
//
// Defined by the caller: UNITS, the pieces of 16 values that a thread holds; and BY_RUNS, if each
// run of 32 values is first rounded with a scale of its own, as DeepSeek-V4.1 defines.
#pragma once

#include "ptx.cuh"

struct Floats {
  const u16* values;
  int rows, stride, width;
  int units;  // Of a row that is filled up with zeros.
  int team;   // The threads that share a row: a multiple of 8.
};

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

// The first `threads` threads call this, in place of `await_inputs`. `peaks` starts as zeros, and
// gets each wanted row's. `store` is given a row, a unit's place in it, its codes and the scale.
template <class Wanted, class Store>
DEVICE void round_rows(const Floats& x, int threads, u32* peaks, Wanted wanted, Store store) {
  const int row = threadIdx.x / x.team, first = threadIdx.x % x.team;
  const int column = first / 8 * 128 + first % 8 * 4;
  const bool is_wanted = row < x.rows && wanted(row);
  const int width = is_wanted ? x.width - column : 0;
  const uint2* from = reinterpret_cast<const uint2*>(x.values + i64(row) * x.stride + column);
  await_inputs();

  Unit units[UNITS + !UNITS] = {};
  UNROLL for (int i = 0; i < UNITS; ++i, from += 4 * x.team) {
    UNROLL for (int run = 0; run < 4; ++run)
      if (32 * run < width - 16 * i * x.team)
        *reinterpret_cast<uint2*>(units[i].pairs[run]) = __ldcg(from + 8 * run);
  }
  u32 own = 0;
  UNROLL for (Unit& unit : units) {
    if constexpr (BY_RUNS) unit.round_runs();
    own = larger_pairs(own, unit.peaks());
  }
  own = peaks_of_eight_lanes(own);
  if (is_wanted && first % 8 == 0) atomicMax(peaks + row, max(own & 0xFFFF, own >> 16));
  sync_threads(1, threads);

  if (!is_wanted) return;
  const float scale = scale_of(peaks[row]);
  UNROLL for (int i = 0; i < UNITS; ++i)
    if (const int place = first + i * x.team; place < x.units)
      store(row, place, units[i].codes(scale), scale);
}
