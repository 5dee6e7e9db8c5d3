// A router's product, its top k and their softmax, in one launch.
//
// A lone token waits for every instruction here, so the eight blocks of a cluster each sum an
// eighth of the inner dimension. They send these sums to the block that picks for the token, which
// adds them in order. Every batch is summed so.
//
// Defined by the caller: GROUPS of four warps, one for each 64 experts; RUNS of 64 inner values in
// an eighth; and TOKENS in a tile.

#include "keys.cuh"
#include "wgmma.cuh"

constexpr int BLOCKS = 8, EXPERTS = 64 * GROUPS;
constexpr int WEIGHT_BYTES = RUNS * EXPERTS * ROW_BYTES, X_BYTES = RUNS * TOKENS * ROW_BYTES;

struct Router {
  const u16* bias;
  int* ids;
  float* weights;
  int tokens, experts, top_k, renormalizes;
};

struct Memory {
  u8 weights[WEIGHT_BYTES], x[X_BYTES];
  // By pair of this block's tokens, the block that sent them, and pair of experts n and n + 8.
  float2 sums[TOKENS / BLOCKS / 2][BLOCKS][EXPERTS / 2][2];
  u64 loaded, received;
};

DEVICE float sum_of_lanes(float value) {
  UNROLL for (int distance = 16; distance; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// A lane holds two experts of each group, as they lie in `Memory::sums`.
DEVICE int own_expert(int index) {
  return index / 2 * 64 + threadIdx.x % 32 / 8 * 16 + index % 2 * 8 + threadIdx.x % 8;
}

// A whole warp picks for one token.
DEVICE void pick(const Router& router, const Memory& memory, int turn,
                 const float (&biases)[2 * GROUPS], int token) {
  const int lane = threadIdx.x % 32;
  float logits[2 * GROUPS] = {};
  int keys[2 * GROUPS];
  UNROLL for (int i = 0; i < 2 * GROUPS; ++i) {
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const float2 pair = memory.sums[turn / 2][block][i / 2 * 32 + lane][turn % 2];
      logits[i] += i % 2 ? pair.y : pair.x;
    }
    logits[i] += biases[i];
    keys[i] = own_expert(i) < router.experts ? key_of(logits[i]) : TAKEN;
  }

  int own_key = 0, own_id = 0;
  for (int slot = 0; slot < router.top_k; ++slot) {
    int key = keys[0], id = own_expert(0);
    UNROLL for (int i = 1; i < 2 * GROUPS; ++i)
      if (keys[i] > key) key = keys[i], id = own_expert(i);
    const int best = __reduce_max_sync(ALL_LANES, key);
    id = __reduce_min_sync(ALL_LANES, key == best ? id : EXPERTS);
    UNROLL for (int i = 0; i < 2 * GROUPS; ++i)
      if (own_expert(i) == id) keys[i] = TAKEN;
    if (lane == slot) own_key = best, own_id = id;
  }

  const float top = value_of(__shfl_sync(ALL_LANES, own_key, 0));
  auto mass_of = [&](float logit) { return power_of_two((logit - top) * LOG2_E); };
  const float mass = lane < router.top_k ? mass_of(value_of(own_key)) : 0;
  float total = mass;
  if (!router.renormalizes) {
    UNROLL for (int i = 0; i < 2 * GROUPS; ++i) total += keys[i] == TAKEN ? 0 : mass_of(logits[i]);
  }
  total = sum_of_lanes(total);
  if (lane < router.top_k) {
    router.ids[i64(token) * router.top_k + lane] = own_id;
    router.weights[i64(token) * router.top_k + lane] = mass * reciprocal(total);
  }
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS)
    hopper_router(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
                  const __grid_constant__ Router router) {
  extern __shared__ __align__(1024) u8 shared[];
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  const u32 loaded = shared_address(&memory.loaded), received = shared_address(&memory.received);
  const int warp = warp_index(), lane = threadIdx.x % 32, rank = blockIdx.x % BLOCKS;
  const int start = blockIdx.x / BLOCKS * TOKENS, stride = gridDim.x / BLOCKS * TOKENS;
  auto load = [&](u8* to, const TensorMap& map, int rows, int first_row) {
    UNROLL for (int run = 0; run < RUNS; ++run)
      load_tile(shared_address(to) + run * rows * ROW_BYTES, loaded, map, 64 * (rank * RUNS + run),
                first_row);
  };

  let_next_kernel_start();
  if (!warp && is_elected()) {
    prefetch(x);
    init_barrier(loaded, 1), init_barrier(received, 1);
    publish_barriers();
    arrive_and_expect(loaded, WEIGHT_BYTES + X_BYTES);
    load(memory.weights, weight, EXPERTS, 0);
  }
  float biases[2 * GROUPS] = {};
  UNROLL for (int i = 0; i < 2 * GROUPS; ++i)
    if (router.bias && own_expert(i) < router.experts)
      biases[i] = from_bfloat16(__ldg(router.bias + own_expert(i)));
  sync_cluster();
  await_inputs();
  if (!warp && is_elected()) load(memory.x, x, TOKENS, start);

  float sums[TOKENS / 2] = {};
  for (int first = start, parity = 0; first < router.tokens; first += stride, parity ^= 1) {
    const int count = min(router.tokens - first, TOKENS), own = ceil_div(count - rank, BLOCKS);
    const bool goes_on = first + stride < router.tokens;

    const u64 weights = describe_tile(shared_address(memory.weights) + warp / 4 * 64 * ROW_BYTES);
    const u64 tokens = describe_tile(shared_address(memory.x));
    await_phase(loaded, parity);
    begin_products();
    UNROLL for (int i = 0; i < 4 * RUNS; ++i)
      multiply_shared(sums, weights + (i / 4 * EXPERTS * ROW_BYTES + i % 4 * 32) / 16,
                      tokens + (i / 4 * TOKENS * ROW_BYTES + i % 4 * 32) / 16, i);
    commit_products();
    await_products<0>();
    pin(sums);
    if (goes_on) {
      __syncthreads();
      if (!warp && is_elected())
        arrive_and_expect(loaded, X_BYTES), load(memory.x, x, TOKENS, first + stride);
    }

    if (first != start) await_cluster();  // Every block has read the last tile's sums.
    if (!threadIdx.x) arrive_and_expect(received, ceil_div(own, 2) * sizeof memory.sums[0]);
    UNROLL for (int i = 0; i < TOKENS / 8; ++i) {
      const int pair = i / 2, block = lane % 4 * 2 + i % 2, at = 8 * pair + i % 2;
      const u32 to = shared_address(memory.sums[pair][rank][threadIdx.x / 4]);
      if (2 * BLOCKS * pair + block < count)
        send(block, to, received, {sums[at], sums[at + 2], sums[at + 4], sums[at + 6]});
    }
    await_phase(received, parity);
    for (int turn = warp; turn < own; turn += 4 * GROUPS)
      pick(router, memory, turn, biases, first + BLOCKS * turn + rank);
    if (goes_on) signal_cluster();
  }
}
