// The product of `matmul.cu`, with the same bits, for a few rows of x.
//
// A block sums its columns over the whole inner dimension, each instruction waiting for the last,
// so that chain can take as long as the weight's way from memory. It is shortest with the product
// formed transposed, as 64 of the weight's rows by 8 of x. The tensor cores read on past both,
// into sums that nobody stores.
//
// Shared memory is in lines of 64 values, swizzled by their address. A stage has DEPTH runs of
// COLUMNS lines, and x has ROWS lines for each run.
//
// Also defined by the caller: GATED, GELU and OUT_BYTES, as for `matmul.cu`.

#include "ptx.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4, STAGE_BYTES = DEPTH * COLUMNS * ROW_BYTES;

struct Product {
  const u16 *x, *bias;
  u8* out;
  int x_stride, rows, columns, inner;
  int steps, stages;
  int in_flight;  // The most stages that may be on their way.
};

// This does not wait for the previous kernel, so memory is busy while that one ends.
DEVICE void load_weight(const Product& product, const TensorMap& weight, Ring ring, u32 stages) {
  Ring oldest = ring;
  int allowed = product.in_flight;
  const int stride = gridDim.x * COLUMNS;
  for (int column = blockIdx.x * COLUMNS; column < product.columns; column += stride) {
    ROLLED for (int step = 0; step < product.steps; ++step, ring.advance()) {
      const u32 to = stages + ring.stage * STAGE_BYTES, filled = ring.filled(ring.stage);
      if (allowed) --allowed;
      else oldest.await_filled(), oldest.advance();
      ring.await_emptied();
      arrive_and_expect(filled, STAGE_BYTES);
      load_tile(to, filled, weight, 0, column, step * DEPTH, evict_first());
    }
  }
}

// In the TMA's queue, x would wait behind the weight.
DEVICE void copy_x(const Product& product, u32 to) {
  ROLLED for (int row = 0; row < product.rows; ++row) {
    const u16* from = product.x + i64(row) * product.x_stride;
    for (int unit = threadIdx.x; unit < product.steps * DEPTH * 8; unit += 32 * WARPS) {
      const u32 line = to + (unit / 8 * ROWS + row) * ROW_BYTES;
      begin_copy_or_zero(line + ((unit ^ line / ROW_BYTES) & 7) * 16, from + 8 * unit,
                         8 * unit < product.inner);
    }
  }
  await_copies();
  publish_to_tma();
  sync_threads(1, 32 * WARPS);
}

DEVICE void add_up(const Product& product, float (&sums)[4], Ring& ring, u32 stages, u32 x) {
  auto release = [&](int stage) {
    if (threadIdx.x % 32 == 0) arrive(ring.emptied(stage));
  };
  constexpr u32 weight_run = COLUMNS * ROW_BYTES, x_run = ROWS * ROW_BYTES;
  u64 rows = describe_tile(x);
  int previous = 0;
  ROLLED for (int step = 0; step < product.steps; ++step, rows = move_tile(rows, DEPTH * x_run)) {
    const u64 weight = describe_tile(stages + ring.stage * STAGE_BYTES);
    ring.await_filled();
    begin_products();
    UNROLL for (int i = 0; i < 4 * DEPTH; ++i)
      multiply_shared(sums, move_tile(weight, i / 4 * weight_run + i % 4 * 32),
                      move_tile(rows, i / 4 * x_run + i % 4 * 32), true);
    commit_products();
    await_products<1>();
    if (step) release(previous);
    previous = ring.stage;
    ring.advance();
  }
  await_products<0>();
  pin(sums);
  release(previous);
}

DEVICE void multiply(const Product& product, Ring ring, u32 stages, u32 x) {
  const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16 + lane / 4;
  const int stride = gridDim.x * COLUMNS, width = product.columns / (1 + GATED);
  for (int first = blockIdx.x * COLUMNS; first < product.columns; first += stride) {
    float sums[4] = {}, biases[2] = {};
    UNROLL for (int i = 0; i < 2 && product.bias; ++i)
      if (first + own + 8 * i < product.columns)
        biases[i] = from_bfloat16(__ldg(product.bias + first + own + 8 * i));
    add_up(product, sums, ring, stages, x);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = lane % 4 * 2 + i % 2, within = own + i / 2 * 8, column = first + within;
      float value = sums[i] + biases[i / 2];
      if constexpr (GATED)
        value = (GELU ? geglu : swiglu)(value, __shfl_xor_sync(ALL_LANES, value, 4));
      const bool real = row < product.rows && within < COLUMNS && column < product.columns;
      if (!real || (GATED && column % 2)) continue;
      u8* to = product.out + (i64(row) * width + column / (1 + GATED)) * OUT_BYTES;
      if constexpr (OUT_BYTES == 2) *reinterpret_cast<u16*>(to) = to_bfloat16_pair(value, 0);
      else *reinterpret_cast<float*>(to) = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, 1)
    linear_few(const __grid_constant__ TensorMap weight, const __grid_constant__ Product product) {
  // The barriers, then the stages, and then x.
  extern __shared__ __align__(1024) u8 memory[];
  const Ring ring{shared_address(memory), product.stages};
  const u32 stages = shared_address(memory + 1024), x = stages + product.stages * STAGE_BYTES;
  let_next_kernel_start();
  if (threadIdx.x == 32 * WARPS) prefetch(weight);
  ring.init(WARPS);
  __syncthreads();
  if (warp_index() < WARPS) {
    await_inputs();
    copy_x(product, x);
    multiply(product, ring, stages, x);
  } else if (is_elected()) {
    load_weight(product, weight, ring, stages);
  }
}
