// An RMS norm that also makes the rows of `fp8_rows.py`, by runs. The caller defines WIDTH.
#pragma once

#include "fp8_codes.cuh"

constexpr int NORM_THREADS = (WIDTH / 16 + 31) / 32 * 32;

struct Norm {
  const u16 *x, *gain;
  u16* out;  // It may be x.
  u8* rows;
  int stride;
  float eps;
};

// A whole block calls this, in place of `await_inputs`.
DEVICE void normalize(const Norm& call, i64 token) {
  __shared__ float by_warp[NORM_THREADS / 32];
  __shared__ u32 peak;
  const u32 thread = threadIdx.x, first = thread / 8 * 32 + thread % 8;
  const bool is_real = thread < WIDTH / 16;
  const uint2* values = reinterpret_cast<const uint2*>(call.x + token * call.stride) + first;
  uint2 gains[4] = {}, read[4] = {};
  UNROLL for (int run = 0; run < 4; ++run)
    if (is_real) gains[run] = __ldg(reinterpret_cast<const uint2*>(call.gain) + first + 8 * run);
  if (!thread) peak = 0;
  let_next_kernel_start();
  await_inputs();
  UNROLL for (int run = 0; run < 4; ++run)
    if (is_real) read[run] = __ldcg(values + 8 * run);

  auto pair_of = [](const uint2* runs, int i) {
    return from_bfloat16_pair(i % 2 ? runs[i / 2].y : runs[i / 2].x);
  };
  float2 squares = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const float2 x = pair_of(read, i);
    squares = {fmaf(x.x, x.x, squares.x), fmaf(x.y, x.y, squares.y)};
  }
  float sum = squares.x + squares.y;
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (thread % 32 == 0) by_warp[thread / 32] = sum;
  __syncthreads();
  sum = 0;
  UNROLL for (const float each : by_warp) sum += each;
  const float factor = inverse_root(sum * (1.f / WIDTH) + call.eps);

  Unit unit;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float2 x = pair_of(read, i), gain = pair_of(gains, i);
    unit.pairs[i / 2][i % 2] = to_bfloat16_pair(x.x * factor * gain.x, x.y * factor * gain.y);
  }
  uint2* out = reinterpret_cast<uint2*>(call.out + token * WIDTH) + first;
  UNROLL for (int run = 0; run < 4; ++run)
    if (is_real) out[8 * run] = {unit.pairs[run][0], unit.pairs[run][1]};
  unit.round_runs();
  const u32 own = __reduce_max_sync(ALL_LANES, larger_half(unit.peaks()));
  if (thread % 32 == 0) atomicMax(&peak, own);
  __syncthreads();
  u8* row = call.rows + token * (WIDTH + ROW_TAIL);
  if (is_real) reinterpret_cast<uint4*>(row)[thread] = unit.codes(scale_of(peak));
  if (!thread) *reinterpret_cast<float*>(row + WIDTH) = scale_of(peak);
}
