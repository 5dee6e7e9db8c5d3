// A hyper-connection of four streams, in two kernels.
//
// `mix_streams` passes over the streams once: it adds the last sublayer's output, and collapses and
// projects the result. A block keeps the projection's weights for a slice of channels in registers,
// and takes eight tokens at a time. `finish_connection` normalises and rounds what was collapsed,
// while other blocks of it sum the slices' projections in order and make the coefficients.
//
// The caller defines WIDTH, the channels of a stream, and SHARED_BYTES.

#include "fp8_codes.cuh"

constexpr int STREAMS = 4, MIXES = STREAMS * (STREAMS + 2), TOKENS = 8;
constexpr int WARPS = TOKENS, SLICES = WIDTH / (32 * WARPS), STAGES = 4;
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
  float sums[2][WARPS][MIXES + 1][TOKENS];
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

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    mix_streams(const __grid_constant__ Mixing call) {
  constexpr int ROW = WIDTH / 8;
  extern __shared__ __align__(16) u8 shared[];
  MixingMemory& memory = *reinterpret_cast<MixingMemory*>(shared);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, quad = lane % 4;
  const u32 slice = blockIdx.x % SLICES, column = 32 * slice + lane, unit = 4 * warp + quad;
  const int begin = blockIdx.x / SLICES * TOKENS, step = gridDim.x / SLICES * TOKENS;

  uint4 weights[STREAMS][MIXES / 8][2];
  UNROLL for (int i = 0; i < MIXES; ++i)
    weights[i / 6][i / 2 % 3][i % 2] =
        __ldg(call.weights + ((slice * WARPS + warp) * MIXES + i) * 32 + lane);
  await_inputs();
  let_next_kernel_start();

  auto copy = [&](u32 turn) {
    Token& to = memory.stages[turn % STAGES][warp];
    if (const i64 token = begin + turn * step + warp; token < call.tokens) {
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
    commit_copies();
  };
  UNROLL for (int turn = 0; turn < STAGES; ++turn) copy(turn);
  await_committed_copies<STAGES - 1>();
  __syncthreads();

  // Past the last token there are old values, which spoil only their own column of the product.
  for (u32 turn = 0, first = begin; first < call.tokens; ++turn, first += step) {
    Token& own = memory.stages[turn % STAGES][lane / 4];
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

    auto& sums = memory.sums[turn & 1];
    UNROLL for (int i = 0; i < 3; ++i) {
      const float* part = products[i];
      *reinterpret_cast<float2*>(sums[warp][8 * i + lane / 4] + 2 * quad) = {part[0] + part[2],
                                                                             part[1] + part[3]};
    }
    float square = squares[0] + squares[1];
    square += __shfl_xor_sync(ALL_LANES, square, 1);
    square += __shfl_xor_sync(ALL_LANES, square, 2);
    if (!quad) sums[warp][MIXES][lane / 4] = square;
    await_committed_copies<STAGES - 2>();
    __syncthreads();

    if (const i64 token = first + warp; token < call.tokens) {
      const Token& made = memory.stages[turn % STAGES][warp];
      UNROLL for (int j = 0; j < STREAMS; ++j)
        if (call.output)
          call.new_streams[(token * STREAMS + j) * ROW + column] = made.values[j][lane];
      call.collapsed[token * ROW + column] = made.values[STREAMS][lane];
    }
    copy(turn + STAGES);
    // The padding is written too, so that L2 has whole sectors.
    const u32 mix = threadIdx.x / TOKENS, which = threadIdx.x % TOKENS;
    float total = 0;
    UNROLL for (const auto& each : sums) total += each[min(mix, MIXES)][which];
    if (first + which < call.tokens)
      call.parts[(i64(first + which) * SLICES + slice) * PART + mix] = total;
  }
}

struct Finishing {
  u16* collapsed;
  const u16* gain;
  const float *parts, *base, *scales;
  float *pre, *post, *comb;
  u8* rows;
  int tokens, iterations;
  float eps, norm_eps;
};

constexpr int THREADS = (WIDTH / 16 + 31) / 32 * 32, FINISHING_WARPS = THREADS / 32;

DEVICE void normalize(const Finishing& call, i64 token) {
  __shared__ float by_warp[FINISHING_WARPS];
  __shared__ u32 peak;
  const u32 thread = threadIdx.x, first = thread / 8 * 32 + thread % 8;
  const bool is_real = thread < WIDTH / 16;
  uint2* values = reinterpret_cast<uint2*>(call.collapsed + token * WIDTH) + first;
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
  const float factor = inverse_root(sum * (1.f / WIDTH) + call.norm_eps);

  Unit unit;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float2 x = pair_of(read, i), gain = pair_of(gains, i);
    unit.pairs[i / 2][i % 2] = to_bfloat16_pair(x.x * factor * gain.x, x.y * factor * gain.y);
  }
  UNROLL for (int run = 0; run < 4; ++run)
    if (is_real) values[8 * run] = {unit.pairs[run][0], unit.pairs[run][1]};
  unit.round_runs();
  const u32 own = __reduce_max_sync(ALL_LANES, larger_half(unit.peaks()));
  if (thread % 32 == 0) atomicMax(&peak, own);
  __syncthreads();
  u8* row = call.rows + token * (WIDTH + ROW_TAIL);
  if (is_real) reinterpret_cast<uint4*>(row)[thread] = unit.codes(scale_of(peak));
  if (!thread) *reinterpret_cast<float*>(row + WIDTH) = scale_of(peak);
}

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
    const float logit = total * inverse_root(mean + call.norm_eps) * scale + base;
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
extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 320 ? 1 : 5)
    finish_connection(const __grid_constant__ Finishing call) {
  const int token = blockIdx.x - ceil_div(call.tokens, FINISHING_WARPS);
  token < 0 ? make_coefficients(call) : normalize(call, token);
}
