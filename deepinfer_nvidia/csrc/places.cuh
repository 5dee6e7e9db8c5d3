// Where a token stands in its sequence. `v41/places.py` writes and explains these records.
#pragma once

#include "ptx.cuh"

struct alignas(16) Place {
  int position, row, before, after, floor, unused[3];

  // Past L1, since kernels read these before they wait for their inputs.
  DEVICE static Place of(const Place* places, int token) {
    const int4 first = __ldcg(reinterpret_cast<const int4*>(places + token));
    return {first.x, first.y, first.z, first.w, __ldcg(&places[token].floor)};
  }
};
