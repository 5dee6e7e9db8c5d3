// A hyper-connection of four streams, in two kernels.
//
// `mix_streams` passes over the streams once: it adds the last sublayer's output, and collapses and
// projects the result. A block keeps the projection's weights for a slice of channels in registers,
// and takes eight tokens at a time. Eight of its warps compute, and four copy.
// `finish_connection` normalises and rounds what was collapsed, while other blocks of it sum the
// slices' projections in order and make the coefficients.
//
// The caller defines WIDTH, the channels of a stream, STAGES and SHARED_BYTES.

#include "fp8_norm.cuh"

constexpr int STREAMS = 4, MIXES = STREAMS * (STREAMS + 2), TOKENS = 8;
constexpr int WARPS = 8, COPIERS = TOKENS / 2, SLICES = WIDTH / (32 * WARPS), ROW = WIDTH / 8;
// What a slice leaves for a token: its share of each mix, and then of the sum of squares.
constexpr int PART = 32;

struct Mixing {
  const uint4 *streams, *output;  // Without an output, the streams stay as they are.
  const float4 *pre, *post, *comb;
  const uint4* weights;  // Each as the sum of two bfloat16, in the order of the operands.
  uint4 *new_streams, *collapsed;
  float* parts;
  int tokens;
};

// A token's slices. A warp copies them in and out, in whole lines of the cache, while four lanes of
// every warp compute on them. The size puts neighbouring tokens in different banks.
struct Token {
  uint4 values[STREAMS + 1][32];
  float4 comb[STREAMS], gates[2], padding[6];
};
static_assert(sizeof(Token) % 128 == 64);

struct MixingMemory {
  Token stages[STAGES][TOKENS];
  float sums[STAGES][WARPS][MIXES + 1][TOKENS];
  u64 barriers[STAGES][2];
};
static_assert(sizeof(MixingMemory) <= SHARED_BYTES);

struct Eight {
  float of[8];

  DEVICE static Eight from(uint4 unit) {
    const float2 a = from_bfloat16_pair(unit.x), b = from_bfloat16_pair(unit.y);
    const float2 c = from_bfloat16_pair(unit.z), d = from_bfloat16_pair(unit.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  DEVICE void add(float weight, const Eight& other) {
    UNROLL for (int i = 0; i < 8; ++i) of[i] = fmaf(weight, other.of[i], of[i]);
  }
};

DEVICE float item(float4 four, int index) {
  const float items[4] = {four.x, four.y, four.z, four.w};
  return items[index];
}

// The arithmetic is that of `hyper_connection._mix`, which may leave the same sublayer.
DEVICE void add_output(uint4 (&streams)[STREAMS], const Token& token, u32 unit) {
  const Eight output = Eight::from(token.values[STREAMS][unit]);
  const float4 post = token.gates[1];
  Eight sums[STREAMS];
  UNROLL for (int i = 0; i < 8 * STREAMS; ++i)
    sums[i / 8].of[i % 8] = item(post, i / 8) * output.of[i % 8];
  UNROLL for (int from = 0; from < STREAMS; ++from) {
    const Eight stream = Eight::from(streams[from]);
    const float4 comb = token.comb[from];
    UNROLL for (int to = 0; to < STREAMS; ++to) sums[to].add(item(comb, to), stream);
  }
  UNROLL for (int to = 0; to < STREAMS; ++to) streams[to] = to_bfloat16_unit(sums[to].of);
}

DEVICE u32 own_slice() { return blockIdx.x % SLICES; }
DEVICE int first_token() { return blockIdx.x / SLICES * TOKENS; }
DEVICE int token_step() { return gridDim.x / SLICES * TOKENS; }

// Past the last token there are old values, which spoil only their own column of the product.
DEVICE void compute(const Mixing& call, MixingMemory& memory, Ring ring, int warp) {
  const u32 lane = threadIdx.x % 32, quad = lane % 4, unit = 4 * warp + quad;
  uint4 weights[STREAMS][MIXES / 8][2];
  UNROLL for (int i = 0; i < MIXES; ++i)
    weights[i / 6][i / 2 % 3][i % 2] =
        __ldg(call.weights + ((own_slice() * WARPS + warp) * MIXES + i) * 32 + lane);

  for (int first = first_token(); first < call.tokens; first += token_step(), ring.advance()) {
    Token& own = memory.stages[ring.stage][lane / 4];
    ring.await_filled();
    uint4 streams[STREAMS];
    UNROLL for (int j = 0; j < STREAMS; ++j) streams[j] = own.values[j][unit];
    if (call.output) {
      add_output(streams, own, unit);
      UNROLL for (int j = 0; j < STREAMS; ++j) own.values[j][unit] = streams[j];
    }

    const float4 pre = own.gates[0];
    Eight collapsed = {};
    float products[MIXES / 8][4] = {}, squares[2] = {};
    UNROLL for (int j = 0; j < STREAMS; ++j) {
      const Eight stream = Eight::from(streams[j]);
      collapsed.add(item(pre, j), stream);
      UNROLL for (int i = 0; i < 8; ++i)
        squares[i % 2] = fmaf(stream.of[i], stream.of[i], squares[i % 2]);
      UNROLL for (int i = 0; i < 6; ++i)
        multiply_in_warp(products[i % 3], &weights[j][i % 3][i / 3].x, &streams[j].x + i / 3 * 2);
    }
    own.values[STREAMS][unit] = to_bfloat16_unit(collapsed.of);

    auto& sums = memory.sums[ring.stage][warp];
    UNROLL for (int i = 0; i < 3; ++i) {
      const float* part = products[i];
      *reinterpret_cast<float2*>(sums[8 * i + lane / 4] + 2 * quad) = {part[0] + part[2],
                                                                       part[1] + part[3]};
    }
    float square = squares[0] + squares[1];
    square += __shfl_xor_sync(ALL_LANES, square, 1);
    square += __shfl_xor_sync(ALL_LANES, square, 2);
    if (!quad) sums[MIXES][lane / 4] = square;
    __syncwarp();
    if (!lane) arrive(ring.emptied(ring.stage));
  }
}

// A warp copies two tokens of each stage in, and when the others have computed on them, out.
DEVICE void copy(const Mixing& call, MixingMemory& memory, Ring ring, int copier) {
  const u32 lane = threadIdx.x % 32, column = 32 * own_slice() + lane;
  auto load = [&](int stage, int first) {
    UNROLL for (int i = 0; i < 2; ++i) {
      Token& to = memory.stages[stage][2 * copier + i];
      const i64 token = first + 2 * copier + i;
      if (token >= call.tokens) break;
      const uint4* streams = call.streams + token * (STREAMS * ROW) + column;
      UNROLL for (int j = 0; j < STREAMS; ++j)
        begin_copy(shared_address(to.values[j] + lane), streams + j * ROW);
      if (call.output)
        begin_copy(shared_address(to.values[STREAMS] + lane), call.output + token * ROW + column);
      const float4* small = lane < STREAMS ? call.comb + token * STREAMS + lane
                                           : (lane == STREAMS ? call.pre : call.post) + token;
      if (call.output ? lane < STREAMS + 2 : lane == STREAMS)
        begin_copy(shared_address(to.comb) + 16 * lane, small);
    }
    arrive_after_copies(ring.filled(stage));
  };

  await_inputs();
  let_next_kernel_start();
  ROLLED for (int stage = 0; stage < STAGES; ++stage)
    if (const int first = first_token() + stage * token_step(); first < call.tokens)
      load(stage, first);
  for (int first = first_token(); first < call.tokens; first += token_step(), ring.advance()) {
    await_phase(ring.emptied(ring.stage), ring.parity);
    uint4 made[2][STREAMS + 1];
    UNROLL for (int i = 0; i < 2 * (STREAMS + 1); ++i)
      made[i % 2][i / 2] = memory.stages[ring.stage][2 * copier + i % 2].values[i / 2][lane];
    float totals[2] = {};
    UNROLL for (const auto& each : memory.sums[ring.stage]) {
      const float2 pair = reinterpret_cast<const float2*>(each[min(lane, MIXES)])[copier];
      totals[0] += pair.x, totals[1] += pair.y;
    }

    UNROLL for (int i = 0; i < 2; ++i) {
      const i64 token = first + 2 * copier + i;
      if (token >= call.tokens) break;
      UNROLL for (int j = 0; j < STREAMS; ++j)
        if (call.output) call.new_streams[(token * STREAMS + j) * ROW + column] = made[i][j];
      call.collapsed[token * ROW + column] = made[i][STREAMS];
      // The padding is written too, so that L2 has whole sectors.
      call.parts[(token * SLICES + own_slice()) * PART + lane] = totals[i];
    }
    if (const int next = first + STAGES * token_step(); next < call.tokens) load(ring.stage, next);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (WARPS + COPIERS), 1)
    mix_streams(const __grid_constant__ Mixing call) {
  extern __shared__ __align__(16) u8 shared[];
  MixingMemory& memory = *reinterpret_cast<MixingMemory*>(shared);
  const Ring ring{shared_address(memory.barriers), STAGES};
  ring.init(WARPS, 32 * COPIERS);
  __syncthreads();
  if (const int warp = warp_index(); warp < WARPS) {
    take_registers<208>();
    compute(call, memory, ring, warp);
  } else {
    give_registers<88>();
    copy(call, memory, ring, warp - WARPS);
  }
}

struct Finishing {
  Norm norm;
  const float *parts, *base, *scales;
  float *pre, *post, *comb;
  int tokens, iterations;
  float eps;
};

constexpr int FINISHING_WARPS = NORM_THREADS / 32;

// Divide each line of cells by its sum plus `eps`. Lines and their cells are so far apart.
template <int LINE, int CELL>
DEVICE void divide_by_sums(float (&cells)[STREAMS * STREAMS], float eps) {
  UNROLL for (int line = 0; line < STREAMS; ++line) {
    float* own = cells + line * LINE;
    const float factor = reciprocal((own[0] + own[CELL]) + (own[2 * CELL] + own[3 * CELL]) + eps);
    UNROLL for (int i = 0; i < STREAMS; ++i) own[i * CELL] *= factor;
  }
}

// Each warp sums a token's parts. Then one thread takes its whole square, and needs no shuffle.
DEVICE void make_coefficients(const Finishing& call) {
  __shared__ float shares[FINISHING_WARPS][STREAMS * STREAMS + 1];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = blockIdx.x * FINISHING_WARPS;
  const float base = call.base[min(lane, MIXES - 1)], scale = call.scales[min(lane / STREAMS, 2)];
  let_next_kernel_start();
  await_inputs();
  if (const i64 token = first + warp; token < call.tokens) {
    float total = 0;
    UNROLL for (int slice = 0; slice < SLICES; ++slice)
      total += __ldcg(call.parts + (token * SLICES + slice) * PART + lane);
    const float mean = __shfl_sync(ALL_LANES, total, MIXES) * (1.f / (STREAMS * WIDTH));
    const float logit = total * inverse_root(mean + call.norm.eps) * scale + base;
    float top = fmaxf(logit, __shfl_xor_sync(ALL_LANES, logit, 1));
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
    const float gate = sigmoid(logit);
    if (lane < STREAMS) call.pre[token * STREAMS + lane] = gate + call.eps;
    else if (lane < 2 * STREAMS) call.post[token * STREAMS + lane - STREAMS] = 2 * gate;
    else if (lane < MIXES) shares[warp][lane - 2 * STREAMS] = power_of_two(LOG2_E * (logit - top));
  }
  __syncthreads();
  if (threadIdx.x >= FINISHING_WARPS || first + threadIdx.x >= call.tokens) return;
  float cells[STREAMS * STREAMS];
  UNROLL for (int i = 0; i < STREAMS * STREAMS; ++i) cells[i] = shares[threadIdx.x][i];
  divide_by_sums<STREAMS, 1>(cells, 0);
  UNROLL for (float& cell : cells) cell += call.eps;
  divide_by_sums<1, STREAMS>(cells, call.eps);
  ROLLED for (int i = 1; i < call.iterations; ++i)
    divide_by_sums<STREAMS, 1>(cells, call.eps), divide_by_sums<1, STREAMS>(cells, call.eps);
  float4* comb = reinterpret_cast<float4*>(call.comb) + i64(first + threadIdx.x) * STREAMS;
  UNROLL for (int i = 0; i < STREAMS; ++i)
    comb[i] = {cells[4 * i], cells[4 * i + 1], cells[4 * i + 2], cells[4 * i + 3]};
}

// The coefficients take longest, so their blocks come first.
extern "C" __global__ void __launch_bounds__(NORM_THREADS, NORM_THREADS > 320 ? 1 : 5)
    finish_connection(const __grid_constant__ Finishing call) {
  const int token = blockIdx.x - ceil_div(call.tokens, FINISHING_WARPS);
  token < 0 ? make_coefficients(call) : normalize(call.norm, token);
}
