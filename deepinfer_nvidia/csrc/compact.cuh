// Weights in bfloat16 that take about 12 bits to read, and lose nothing.
//
// Each row is scaled by a power of two, so that its largest weight is between 1 and 2. All but
// about one weight in 10,000 are then at least 2^-15, and so have the same four upper bits in their
// exponents. A weight's other bits are its low byte and its *near* nibble; these four are its *far*
// nibble.
//
// A *tile* is 128 rows by 64 columns, of which each thread of a group multiplies 64 weights. It
// holds four *slices* of 16 columns, with the low bytes and near nibbles; a `Header` for each warp;
// and a *record* of far nibbles for each thread that has an unusual one. The tiles of a run of 128
// rows have one size, and follow each other from the start of the memory that the rows had. If
// nearly all threads need a record, all get one and the headers go, so any weights fit.
#pragma once

#include "ptx.cuh"

constexpr int LOW_BYTES = 128 * 16, SLICE_BYTES = LOW_BYTES + 128 * 8, RECORD_BYTES = 32;
constexpr int HEADERS = 4 * SLICE_BYTES, FULL_TILE_BYTES = HEADERS + 128 * RECORD_BYTES;
// Of the high bytes of four weights. A rotation by a nibble moves these bits to the other places.
constexpr u32 NEAR_BITS = 0x87878787, USUAL_FAR_NIBBLES = 0xBBBBBBBB;

struct alignas(8) Header {
  u32 lanes;  // Those that have a record.
  u32 records;  // Where in the tile these begin.

  DEVICE static Header of_full_tile(int warp) {
    return {ALL_LANES, u32(HEADERS + 32 * RECORD_BYTES * warp)};
  }

  DEVICE bool has_record(int lane) const { return lanes >> lane & 1; }

  DEVICE u32 record(int lane) const {
    return records + RECORD_BYTES * __popc(lanes & (1u << lane) - 1);
  }
};

DEVICE u32 near_and_far(u32 near, u32 far) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(near) : "r"(far), "n"(NEAR_BITS));
  return near;
}

// A thread's share of a slice: a fragment for each of two products of 64 rows.
using Fragments = u32[8];

struct Slice {
  uint4 lows;
  uint2 nears, fars;

  DEVICE static Slice of(const Fragments& pairs) {
    u32 lows[4], highs[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      lows[i] = pick_bytes(pairs[2 * i], pairs[2 * i + 1], 0x6420);
      highs[i] = rotate_right(pick_bytes(pairs[2 * i], pairs[2 * i + 1], 0x7531), i % 2 * 28);
    }
    return {{lows[0], lows[1], lows[2], lows[3]},
            {near_and_far(highs[0], highs[1]), near_and_far(highs[2], highs[3])},
            {near_and_far(highs[1], highs[0]), near_and_far(highs[3], highs[2])}};
  }

  DEVICE void widen(Fragments& pairs) const {
    auto join = [&](int i, u32 low, u32 high) {
      pairs[i] = pick_bytes(low, high, 0x5140), pairs[i + 1] = pick_bytes(low, high, 0x7362);
    };
    join(0, lows.x, near_and_far(nears.x, fars.x));
    join(2, lows.y, rotate_right(near_and_far(fars.x, nears.x), 4));
    join(4, lows.z, near_and_far(nears.y, fars.y));
    join(6, lows.w, rotate_right(near_and_far(fars.y, nears.y), 4));
  }
};
