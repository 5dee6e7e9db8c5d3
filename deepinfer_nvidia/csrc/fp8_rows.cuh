// Rounds rows of bfloat16 to E4M3, with a power of two as each row's scale. `fp8_rows.py` describes
// the result. The arithmetic is exact, so it does not matter which kernel does it.
//
// Defined by the caller: UNITS, the pieces of 16 values that a thread holds; and BY_RUNS, if each
// run of 32 values is first rounded with a scale of its own, as DeepSeek-V4.1 defines.
#pragma once

#include "fp8_codes.cuh"

struct Floats {
  const u16* values;
  int rows, stride, width;
  int units;  // Of a row that is filled up with zeros.
  int team;   // The threads that share a row: a multiple of 8.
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
