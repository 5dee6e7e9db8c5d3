// Products of 4-bit experts with the tokens that have picked them.
//
// A *unit* is 64 rows of an expert by up to TOKENS of its picks, and is the work of one group of
// warps. A tile is up to four units with the same picks. Below 96 tokens the bound is the issue of
// instructions, so the groups do little but unpack, and never wait for each other. Keeping two
// of them ahead, to multiply while the others store, gained nothing.
//
// Also defined by the caller: the INNER dimension, and the DEPTH and number of STAGES.

#include "four_bit.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = 4, WARPS = 4 * GROUPS, LOADERS = 32 * GROUPS, HALVES = 2 * DEPTH;
// Its groups need more than an even share of the registers.
constexpr bool IS_WIDE = TOKENS > 64;

struct alignas(1024) Stage {
  u8 x[HALVES][X_HALF_BYTES];
  u8 weights[2 * GROUPS][DEPTH][2][SLAB_BYTES];
};

struct Share {
  int picks, end;  // The end counts its `Cut::cost`, with that of all experts before it.
};

struct Memory {
  Stage stages[STAGES];
  uint4 outputs[WARPS][32];
  float2 row_notes[WARPS][16];
  // Each stage may hold another tile, and one more is being stored.
  int picks[STAGES + 1][TOKENS];
  float factors[STAGES + 1][TOKENS];
  u64 barriers[2 * STAGES];
  Share shares[1];  // As many as there are experts.
};

// Which tiles there are.

// How an expert's picks are cut into `tall` tiles of about one size.
struct Cut {
  int tall, tokens;

  DEVICE Cut(int picks)
      : tall(ceil_div(picks, TOKENS)), tokens(8 * ceil_div(picks, 8 * max(tall, 1))) {}

  // On an H200 a product takes about 21 + 0.41 * tokens cycles.
  DEVICE int unit_cost() const { return 13 + tokens / 4; }
  DEVICE int cost(bool in_runs) const { return in_runs ? tall * unit_cost() : tall; }
};

DEVICE void add_up_counts(const Product& product, bool in_runs, Share* shares) {
  const int lane = threadIdx.x % 32;
  for (int i = lane; i < product.matrices; i += 32) shares[i].picks = __ldcg(product.counts + i);
  for (int first = 0, before = 0; first < product.matrices; first += 32) {
    const bool exists = first + lane < product.matrices;
    int sum = exists ? Cut(shares[first + lane].picks).cost(in_runs) : 0;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane >= distance) sum += lower;
    }
    if (exists) shares[first + lane].end = before + sum;
    before += __shfl_sync(ALL_LANES, sum, 31);
  }
}

struct Tile {
  int matrix, unit, units, first, tokens;
};

// A thread block's tiles. Either each block has one run of units, and all runs cost the same, or
// the blocks take whole tiles in turns, and so work on few tokens at any time. Both ways avoid a
// tile of one unit, which would leave the multiprocessor half idle.
struct Walk {
  const Product& product;
  const Share* shares;
  bool in_runs;
  int at, end;
  int turn = STAGES;  // Where the tile's picks and factors are.

  DEVICE Walk(const Product& product, const Share* shares, bool in_runs)
      : product(product), shares(shares), in_runs(in_runs) {
    const int total = uniform(shares[product.matrices - 1].end) * across();
    const int run = ceil_div(total, gridDim.x);
    at = in_runs ? blockIdx.x * run : blockIdx.x;
    end = in_runs ? min(at + run, total) : total;
  }

  // The assembler lets products overlap only if it knows that all lanes take one branch.
  static DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
  DEVICE int units() const { return ceil_div(product.blocks, 2); }
  DEVICE int across() const { return in_runs ? units() : product.tiles_across; }

  DEVICE bool next(Tile& tile) {
    if (at >= end) return false;
    tile.matrix = 0;
    ROLLED for (int i = 0; i < product.matrices; i += 32) {
      const int own = min(i + threadIdx.x % 32, product.matrices - 1);
      tile.matrix += __popc(__ballot_sync(ALL_LANES, shares[own].end * across() <= at));
    }
    const int picks = uniform(shares[tile.matrix].picks);
    const Cut cut(picks);
    const int start = (uniform(shares[tile.matrix].end) - cut.cost(in_runs)) * across();
    int down;
    if (in_runs) {
      // A unit belongs to the run in which it ends.
      const int cost = cut.unit_cost(), index = u32(at - start) / cost;
      down = u32(index) / units(), tile.unit = index - down * units();
      const int left = min(int(u32(end - start) / cost) - index, units() - tile.unit);
      tile.units = left == 5 || left == 6 || left == 9 ? 3 : min(left, GROUPS);
      at = start + (index + tile.units) * cost;
    } else {
      const u32 top = u32(at - start) / (BAND * across()) * BAND;
      const u32 within = at - start - top * across(), tall = min(cut.tall - top, BAND);
      down = top + within % tall, tile.unit = within / tall * units() / across();
      tile.units = (within / tall + 1) * units() / across() - tile.unit;
      at += gridDim.x;
    }
    tile.first = down * cut.tokens, tile.tokens = min(picks - tile.first, cut.tokens);
    turn = turn == STAGES ? 0 : turn + 1;
    return tile.units;
  }
};

// Each of four warps loads a unit's weights. The TMA cannot gather, so eight threads copy each row
// of x, and swizzle it.
DEVICE void load(const Product& product, Walk walk, Ring ring, Memory& memory, int warp) {
  constexpr int AT_ONCE = LOADERS / 8, PASSES = (TOKENS + AT_ONCE - 1) / AT_ONCE;
  // Too few registers are left for a predicate in each pass. The others repeat the last token.
  constexpr int PREDICATES = 4;
  const int thread = threadIdx.x % LOADERS, token = thread / 8, piece = thread % 8;
  const u32 pitch = product.steps * BLOCK_BYTES;
  const u64 policy = product.streams ? evict_first() : evict_normally();
  for (Tile tile; walk.next(tile);) {
    const int block = 2 * (tile.unit + warp);
    const int blocks = warp < tile.units ? min(product.blocks - block, 2) : 0;
    const u8* weights = product.weights + (i64(tile.matrix) * product.blocks + block) * pitch;
    auto begin_stage = [&](int left) {
      const u32 to = shared_address(memory.stages[ring.stage].weights[2 * warp]);
      const u32 bytes = min((left + 1) / 2, DEPTH) * BLOCK_BYTES, filled = ring.filled(ring.stage);
      ring.await_emptied();
      if (is_elected()) {
        arrive_and_expect(filled, blocks * bytes);
        UNROLL for (int i = 0; i < 2 && i < blocks; ++i)
          load_bytes(to + i * DEPTH * BLOCK_BYTES, filled, weights + i * pitch, bytes, policy);
      }
      weights += DEPTH * BLOCK_BYTES;
    };

    const int* picks = product.picks + i64(tile.matrix) * product.rows + tile.first;
    const int pick = __ldcg(picks + min(token + piece * AT_ONCE, tile.tokens - 1));
    int left = INNER / 64;
    begin_stage(left);
    await_inputs();
    if (const int at = token + piece * AT_ONCE; at < tile.tokens) {
      begin_word_copy(shared_address(&memory.picks[walk.turn][at]), picks + at);
      begin_word_copy(shared_address(&memory.factors[walk.turn][at]), product.factors + pick);
    }
    const u32 start = u32(pick) / product.picks_per_row * (product.x_stride / 8);
    u32 starts[PASSES];  // In units of 16 bytes.
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      starts[pass] = __shfl_sync(ALL_LANES, start, pass, 8) + piece;
    ROLLED for (auto from = reinterpret_cast<const uint4*>(product.x);; from += 8 * HALVES) {
      const u32 to = shared_address(memory.stages[ring.stage].x) + token * ROW_BYTES +
                     (piece ^ token % 8) * 16;
      UNROLL for (int half = 0; half < HALVES; ++half) {
        if (half && half >= left) break;
        UNROLL for (int pass = 0; pass < PASSES; ++pass)
          begin_copy_if(pass < PASSES - PREDICATES || AT_ONCE * pass < tile.tokens - token,
                        to + half * X_HALF_BYTES + AT_ONCE * pass * ROW_BYTES, from + 8 * half,
                        starts[pass]);
      }
      arrive_after_copies(ring.filled(ring.stage));
      ring.advance();
      if ((left -= HALVES) <= 0) break;
      begin_stage(left);
    }
  }
  await_copies();
}

// Multiplying.

DEVICE void release(Ring& ring) {
  if (is_elected()) arrive(ring.emptied(ring.stage));
  ring.advance();
}

// Multiply so many halves of steps. The assembler overlaps products only where no branch lies
// between them, so that number is a constant.
template <int COUNT, int SUMS>
DEVICE void add_stage(float (&sums)[SUMS], Ring& ring, Memory& memory, int warp) {
  // A wide tile has no registers to unpack into while its products run.
  constexpr int RUNNING = IS_WIDE ? 0 : 1;
  const auto& steps = memory.stages[ring.stage].weights[warp / 2];
  // As a 64-bit sum, or else the compiler takes two instructions for each half of each address.
  const u64 x =
      describe_tile(shared_address(memory.stages)) + i64(ring.stage) * int(sizeof(Stage) / 16);
  Codes codes[2];
  ring.await_filled();
  codes[0].read(steps[0][warp % 2], 0);
  UNROLL for (int half = 0; half < COUNT; ++half) {
    u32 operands[4][4];
    if (half) await_products<RUNNING>();
    UNROLL for (int i = 0; i < 4; ++i) codes[half % 2].unpack(operands[i], i), pin(operands[i]);
    if (const int next = half + 1; next < COUNT)
      codes[next % 2].read(steps[next / 2][warp % 2], next % 2);
    begin_products();
    UNROLL for (int i = 0; i < 4; ++i)
      multiply_registers<0>(sums, operands[i], x + (half * X_HALF_BYTES + i * 32) / 16, true);
    commit_products();
  }
  await_products<0>();
  release(ring);
}

// Experts get uneven numbers of picks, so a tile takes the narrowest product that holds its own.
template <int WIDTH>
DEVICE void add_up(float (&all)[TOKENS / 2], int tokens, Ring& ring, Memory& memory, int warp) {
  if constexpr (WIDTH > 8) {
    if (tokens <= WIDTH - 8) return add_up<WIDTH - 8>(all, tokens, ring, memory, warp);
  }
  float sums[WIDTH / 2] = {};
  pin(sums);
  ROLLED for (int i = 0; i < INNER / 64 / HALVES; ++i) add_stage<HALVES>(sums, ring, memory, warp);
  if constexpr (constexpr int REST = INNER / 64 % HALVES) add_stage<REST>(sums, ring, memory, warp);
  pin(sums);
  UNROLL for (int i = 0; i < WIDTH / 2; ++i) all[i] = sums[i];
}

// A warp transposes four squares of 8 by 8 outputs at a time, so that each lane can store 16 bytes.
DEVICE void store(const Product& product, const float (&sums)[TOKENS / 2], const Tile& tile,
                  int turn, Memory& memory, int warp) {
  constexpr int SIDES = GATED ? 1 : 2, AT_ONCE = 32 / SIDES;
  const int lane = threadIdx.x % 32, column = 8 * (SIDES * (4 * tile.unit + warp) + lane % SIDES);
  const float2 notes[2] = {memory.row_notes[warp][lane / 4], memory.row_notes[warp][8 + lane / 4]};
  const int place = (lane / 8 / SIDES * 8 + lane % 8) * SIDES + lane / 8 % SIDES;
  UNROLL for (int first = 0; first < TOKENS; first += AT_ONCE) {
    if (first >= tile.tokens) break;
    u32 squares[4] = {};
    UNROLL for (int token = first; token < first + AT_ONCE && token < TOKENS; token += 8) {
      if (token > first && token >= tile.tokens) break;
      const float* own = sums + token / 2;
      const float2 factors = reinterpret_cast<float2*>(memory.factors[turn] + token)[lane % 4];
      const float2 even = conclude(product, own[0], own[2], notes, factors.x);
      const float2 odd = conclude(product, own[1], own[3], notes, factors.y);
      squares[(token - first) / 8 * SIDES] = to_bfloat16_pair(even.x, odd.x);
      if constexpr (!GATED) squares[(token - first) / 4 + 1] = to_bfloat16_pair(even.y, odd.y);
    }
    store_transposed(shared_address(&memory.outputs[warp][place]), squares);
    __syncwarp();
    if (const int token = first + lane / SIDES; token < tile.tokens && column < product.width) {
      const i64 at = i64(memory.picks[turn][token]) * product.width + column;
      *reinterpret_cast<uint4*>(product.out + 2 * at) = memory.outputs[warp][lane];
    }
    __syncwarp();
  }
}

DEVICE void multiply(const Product& product, Walk walk, Ring ring, Memory& memory, int warp) {
  await_inputs();
  let_next_kernel_start();
  for (Tile tile; walk.next(tile);) {
    if (warp / 4 >= tile.units) {
      ROLLED for (int step = 0; step < product.steps; step += DEPTH)
        ring.await_filled(), release(ring);
      continue;
    }
    // Where a unit overhangs its matrix, the sums are garbage that nobody stores.
    const int lane = threadIdx.x % 32, slab = min(4 * tile.unit + warp, 2 * product.blocks - 1);
    const float2* notes = product.row_notes + (i64(tile.matrix) * 2 * product.blocks + slab) * 16;
    if (lane < 8) begin_copy(shared_address(&memory.row_notes[warp][2 * lane]), notes + 2 * lane);
    __syncwarp();
    float sums[TOKENS / 2];
    add_up<TOKENS>(sums, tile.tokens, ring, memory, warp);
    await_copies();
    __syncwarp();
    store(product, sums, tile, walk.turn, memory, warp);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + LOADERS, 1)
    four_bit_experts(const __grid_constant__ Product product, int in_runs) {
  extern __shared__ __align__(1024) u8 shared[];
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  const Ring ring{shared_address(memory.barriers), STAGES};
  const int warp = warp_index();

  ring.init(WARPS, GROUPS + LOADERS);
  if (!product.early_stages) await_inputs();
  if (warp == WARPS) add_up_counts(product, in_runs, memory.shares);
  __syncthreads();

  const Walk walk(product, memory.shares, in_runs);
  if (warp < WARPS) {
    if constexpr (IS_WIDE) take_registers<112>();
    multiply(product, walk, ring, memory, warp);
  } else {
    if constexpr (IS_WIDE) give_registers<32>();
    load(product, walk, ring, memory, warp - WARPS);
  }
}
