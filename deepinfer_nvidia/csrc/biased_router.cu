// DeepSeek-V4.1's router in one launch: its product, its scores and their top k.
//
// As in `router.cu`, the eight blocks of a cluster each sum an eighth of the inner dimension, and
// send these sums to the block that picks for the token, which adds them in order. This weight is
// too large to stay in shared memory, so it passes through stages, and a cluster takes one tile.
//
// Defined by the caller: GROUPS of four warps, one for each 128 experts; RUNS of 64 inner values in
// an eighth; TOKENS in a tile; STAGES; and SHARED_BYTES.

#include "keys.cuh"
#include "wgmma.cuh"

constexpr int BLOCKS = 8, EXPERTS = 128 * GROUPS, PAIRS = TOKENS / BLOCKS / 2;

struct Router {
  const u16* weight;
  const float* biases;
  const u8* is_media;
  int* ids;
  float* weights;
  int tokens, experts, inner, top_k;
  float scale;
};

struct Stage {
  u8 weights[EXPERTS * ROW_BYTES], x[TOKENS * ROW_BYTES];
};

struct Memory {
  union {
    Stage stages[STAGES];
    // By pair of this block's tokens, the block that sent them, and the expert's slot. The first
    // two blocks' then give way to the ranks and the scores.
    float sums[PAIRS][BLOCKS][EXPERTS][2];
  };
  u64 loaded[STAGES], received;
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

// Experts n and n + 8 come from one thread, and have neighbouring slots.
DEVICE int expert_in(u32 slot) { return slot / 16 * 16 + slot % 2 * 8 + slot % 16 / 2; }
DEVICE int slot_of(u32 expert) { return expert / 16 * 16 + expert % 8 * 2 + expert % 16 / 8; }

DEVICE float score_of(float logit) {
  return sqrtf(fmaxf(logit, 0) + log1pf(power_of_two(-LOG2_E * fabsf(logit))));
}

// A whole warp picks for one token.
DEVICE void pick(const Router& router, const Memory& memory, int turn, i64 token) {
  const int lane = threadIdx.x % 32, first = expert_in(lane);
  const auto& sums = memory.sums[turn / 2];
  int keys[EXPERTS / 32], own_id = 0;
  UNROLL for (int i = 0; i < EXPERTS / 32; ++i)
    keys[i] = __float_as_int(sums[0][32 * i + lane][turn % 2]);

  ROLLED for (int slot = 0; slot < router.top_k; ++slot) {
    int top = TAKEN, id = EXPERTS;
    UNROLL for (const int key : keys) top = max(top, key);
    const int best = __reduce_max_sync(ALL_LANES, top);
    UNROLL for (int i = 0; i < EXPERTS / 32; ++i) id = min(id, keys[i] == best ? 32 * i : EXPERTS);
    id = __reduce_min_sync(ALL_LANES, id + first);
    UNROLL for (int i = 0; i < EXPERTS / 32; ++i)
      if (32 * i == id - first) keys[i] = TAKEN;
    if (lane == slot) own_id = id;
  }

  const float score = lane < router.top_k ? sums[1][slot_of(own_id)][turn % 2] : 0;
  float total = score;
  UNROLL for (int distance = 16; distance; distance /= 2)
    total += __shfl_xor_sync(ALL_LANES, total, distance);
  if (lane < router.top_k) {
    router.ids[token * router.top_k + lane] = own_id;
    router.weights[token * router.top_k + lane] = score * reciprocal(total + 1e-20f) * router.scale;
  }
}

extern "C" __global__ void __launch_bounds__(EXPERTS, 1)
    biased_router(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
                  const __grid_constant__ Router router) {
  extern __shared__ __align__(1024) u8 shared[];
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  const u32 received = shared_address(&memory.received);
  const int warp = warp_index(), lane = threadIdx.x % 32, rank = blockIdx.x % BLOCKS;
  const int first = blockIdx.x / BLOCKS * TOKENS, count = min(router.tokens - first, TOKENS);
  const int own = ceil_div(count - rank, BLOCKS), expert = expert_in(threadIdx.x);
  auto loaded = [&](int run) { return shared_address(memory.loaded + run % STAGES); };
  auto load_weights = [&](int run) {
    arrive_and_expect(loaded(run), sizeof(Stage));
    UNROLL for (int group = 0; group < GROUPS; ++group)
      load_tile(shared_address(memory.stages[run % STAGES].weights) + 128 * group * ROW_BYTES,
                loaded(run), weight, 64 * (rank * RUNS + run), 128 * group);
  };
  auto load_x = [&](int run) {
    load_tile(shared_address(memory.stages[run % STAGES].x), loaded(run), x,
              64 * (rank * RUNS + run), first);
  };

  if (!warp && is_elected()) {
    prefetch(x);
    UNROLL for (int run = 0; run < STAGES; ++run) init_barrier(loaded(run), 1);
    init_barrier(received, 1);
    publish_barriers();
    arrive_and_expect(received, ceil_div(own, 2) * sizeof memory.sums[0]);
    UNROLL for (int run = 0; run < STAGES; ++run) load_weights(run);
  }
  const int later = 64 * (rank * RUNS + STAGES), end = min(64 * (rank + 1) * RUNS, router.inner);
  float biases[2] = {};
  if (expert < router.experts) {
    if (!first && later < end)
      prefetch_bytes(router.weight + expert * router.inner + later, 2 * (end - later),
                     evict_normally());
    UNROLL for (int i = 0; i < 2; ++i)
      biases[i] = __ldg(router.biases + i * router.experts + expert);
  }
  __syncthreads();
  await_inputs();
  let_next_kernel_start();
  if (!warp && is_elected()) {
    UNROLL for (int run = 0; run < STAGES; ++run) load_x(run);
  }
  const bool is_media =
      router.is_media && lane < own && __ldcg(router.is_media + first + BLOCKS * lane + rank);

  float sums[2][TOKENS / 2] = {};
  ROLLED for (int run = 0; run < RUNS; ++run) {
    const Stage& stage = memory.stages[run % STAGES];
    const u64 weights = describe_tile(shared_address(stage.weights) + warp / 4 * 128 * ROW_BYTES);
    const u64 tokens = describe_tile(shared_address(stage.x));
    await_phase(loaded(run), run / STAGES % 2);
    begin_products();
    UNROLL for (int i = 0; i < 8; ++i)
      multiply_shared(sums[i % 2], move_tile(weights, i % 2 * 64 * ROW_BYTES + i / 2 * 32),
                      move_tile(tokens, i / 2 * 32), run || i / 2);
    commit_products();
    await_products<0>();
    pin(sums[0]), pin(sums[1]);
    if (run + STAGES >= RUNS) continue;
    __syncthreads();
    if (!warp && is_elected()) load_weights(run + STAGES), load_x(run + STAGES);
  }

  signal_cluster(), await_cluster();  // No block reads its stages any more.
  UNROLL for (int i = 0; i < 4 * PAIRS; ++i) {
    const int pair = i / 4, part = i / 2 % 2, block = lane % 4 * 2 + i % 2;
    const int slot = warp / 4 * 128 + 64 * part + threadIdx.x % 128 / 4 * 2;
    const float* from = sums[part] + 8 * pair + i % 2;
    if (2 * BLOCKS * pair + block < count)
      send(block, shared_address(memory.sums[pair][rank][slot]), received,
           {from[0], from[4], from[2], from[6]});
  }
  const u32 media = __ballot_sync(ALL_LANES, is_media);
  await_phase(received, 0);

  ROLLED for (int pair = 0; 2 * pair < own; ++pair) {
    auto& parts = memory.sums[pair];
    float logits[2] = {};
    UNROLL for (const auto& part : parts) {
      const float2 read = *reinterpret_cast<const float2*>(part[threadIdx.x]);
      logits[0] += read.x, logits[1] += read.y;
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      const float score = parts[1][threadIdx.x][i] = score_of(logits[i]);
      const int key = key_of(score + (media >> 2 * pair + i & 1 ? biases[1] : biases[0]));
      parts[0][threadIdx.x][i] = __int_as_float(expert < router.experts ? key : TAKEN);
    }
  }
  __syncthreads();
  ROLLED for (int turn = warp; turn < own; turn += 4 * GROUPS)
    pick(router, memory, turn, first + BLOCKS * turn + rank);
}
