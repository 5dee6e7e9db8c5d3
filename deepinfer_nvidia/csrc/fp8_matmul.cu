// Products with DeepSeek-V4.1's FP8 and FP4 weights, on the FP8 tensor cores: dense, block-diagonal
// and by expert. `fp8_weights.py` describes the weights' layout, and `v41/fp8_rows.py` that of x.
//
// The product is formed transposed. Tensor cores take their left operand from registers, where FP4
// becomes FP8, and let the right one be as narrow as 16 tokens. They keep only about 14 bits of a
// sum, so each step of 128 inner values starts from zero and is then added in float32. Steps are
// added in order and never split, so every tiling gives the same bits.
//
// One warp loads. Each warp of the GROUPS groups of four multiplies PARTS slabs by TOKENS tokens.
// Also defined by the caller: BITS; DEPTH, the steps in a stage; GATED; and OUT_BYTES.

#include "ptx.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4 * GROUPS;
// Experts get uneven numbers of picks, so many of their tiles are no more than half full.
constexpr int HALF = TOKENS / 2;
constexpr int SLAB_CODE_BYTES = 16 * 128 * BITS / 8, SLAB_BYTES = SLAB_CODE_BYTES + 16 * 4;
// A block is four slabs. What a stage has of one lies together in memory.
constexpr int BLOCKS = GROUPS * PARTS, BLOCK_BYTES = 4 * SLAB_BYTES;
constexpr int X_BYTES = DEPTH * TOKENS * ROW_BYTES, WEIGHT_BYTES = DEPTH * BLOCKS * BLOCK_BYTES;
// Thread blocks walk this many tiles of tokens for each of weights, which keeps both in L2.
constexpr int BAND = 2048 / TOKENS;

struct alignas(16) RowNote {
  float scale, factor;
  int destination;
};

struct Product {
  const u8* weights;
  const int* counts;  // The rows of x that each matrix takes. Null: `rows_each`.
  const RowNote* notes;
  void* out;
  int matrices, rows_each, tiles_across, steps, width, stages;
  float limit;
};

struct Tile {
  int matrix, across, first_row, rows;

  DEVICE int halves() const { return rows > HALF ? 2 : 1; }
};

struct Memory {
  u8 *x, *weights;
  RowNote* notes;  // For each group, of this tile and of the next.
  int2* ends;      // For each matrix, its tiles down and rows of x, with those of all before it.

  DEVICE Memory(u8* start, const Product& product)
      : x(start),
        weights(x + product.stages * X_BYTES),
        notes(reinterpret_cast<RowNote*>(weights + product.stages * WEIGHT_BYTES)),
        ends(reinterpret_cast<int2*>(notes + 2 * GROUPS * TOKENS)) {}
};

// The counts are older than the previous kernel, which has waited for them.
DEVICE void add_up_counts(const Product& product, int2* ends) {
  const int lane = threadIdx.x % 32, each = ceil_div(product.matrices, 32);
  const int first = lane * each, end = min(first + each, product.matrices);
  auto count = [&](int i) { return product.counts ? __ldcg(product.counts + i) : product.rows_each; };
  int2 own = {0, 0};
  for (int i = first; i < end; ++i) {
    const int rows = count(i);
    ends[i] = own = {own.x + ceil_div(rows, TOKENS), own.y + rows};
  }
  int2 sum = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int tiles = __shfl_up_sync(ALL_LANES, sum.x, distance);
    const int rows = __shfl_up_sync(ALL_LANES, sum.y, distance);
    if (lane >= distance) sum = {sum.x + tiles, sum.y + rows};
  }
  for (int i = first; i < end; ++i) ends[i] = {ends[i].x + sum.x - own.x, ends[i].y + sum.y - own.y};
}

DEVICE int count_tiles(const Product& product, const int2* ends) {
  return ends[product.matrices - 1].x * product.tiles_across;
}

// A whole warp calls this.
DEVICE Tile find_tile(const Product& product, const int2* ends, int tile) {
  const int across = product.tiles_across;
  int before = 0;
  for (int i = threadIdx.x % 32; i < product.matrices; i += 32) before += ends[i].x * across <= tile;
  const int matrix = __reduce_add_sync(ALL_LANES, before);
  const int2 start = matrix ? ends[matrix - 1] : int2{0, 0}, end = ends[matrix];
  const int top = (tile - start.x * across) / (BAND * across) * BAND;
  const int within = tile - (start.x + top) * across, tall = min(end.x - start.x - top, BAND);
  const int first_row = start.y + (top + within % tall) * TOKENS;
  return {matrix, within / tall, first_row, min(end.y - first_row, TOKENS)};
}

DEVICE void load(const Product& product, const TensorMap& x, Ring ring, const Memory& memory) {
  const u32 block_stride = product.steps * BLOCK_BYTES;
  auto load_weights = [&](int stage, int step, const Tile& tile) {
    const u64 first_block = u64(tile.matrix * product.tiles_across + tile.across) * BLOCKS;
    const u8* from = product.weights + first_block * block_stride + step * BLOCK_BYTES;
    const u32 to = shared_address(memory.weights) + stage * WEIGHT_BYTES;
    arrive_and_expect(ring.filled(stage), X_BYTES / 2 * tile.halves() + WEIGHT_BYTES);
    UNROLL for (int block = 0; block < BLOCKS; ++block)
      load_bytes(to + block * DEPTH * BLOCK_BYTES, ring.filled(stage), from + block * block_stride,
                 DEPTH * BLOCK_BYTES);
  };
  auto load_x = [&](int stage, int step, const Tile& tile) {
    const u32 to = shared_address(memory.x) + stage * X_BYTES;
    // The map counts in pairs of bytes.
    UNROLL for (int run = 0; run < DEPTH; ++run) {
      UNROLL for (int half = 0; half < 2; ++half)
        if (half < tile.halves())
          load_tile(to + (2 * run + half) * HALF * ROW_BYTES, ring.filled(stage), x,
                    64 * (step + run), tile.first_row + half * HALF);
    }
  };

  for (int index = blockIdx.x; index < count_tiles(product, memory.ends); index += gridDim.x) {
    const Tile tile = find_tile(product, memory.ends, index);
    // The weights do not depend on the previous kernel, so memory is busy while that one ends.
    const int early = index == blockIdx.x ? min(ring.stages, product.steps / DEPTH) : 0;
    if (early) {
      if (is_elected())
        for (int stage = 0; stage < early; ++stage) load_weights(stage, stage * DEPTH, tile);
      await_inputs();
    }
    for (int step = 0; step < product.steps; step += DEPTH, ring.advance()) {
      ring.await_emptied();
      if (is_elected()) {
        if (step >= early * DEPTH) load_weights(ring.stage, step, tile);
        load_x(ring.stage, step, tile);
      }
    }
  }
}

// FP4's eight magnitudes as FP8. Lane n has them for a run whose scale is n binades under the top.
struct Magnitudes {
  u32 low, high;

  DEVICE static Magnitudes of_this_lane() {
    const float unit = __uint_as_float((127 + 6 - threadIdx.x % 32) << 23);
    auto pair = [&](float first, float second) { return to_fp8_pair(first * unit, second * unit); };
    return {pair(0, 0.5f) | pair(1, 1.5f) << 16, pair(2, 3) | pair(4, 6) << 16};
  }
};

// What a thread needs to know of its upper and lower row of a slab.
struct Scales {
  float factors[2];
  Magnitudes magnitudes[2];

  DEVICE void read(const u8* slab, const Magnitudes& table) {
    const int lane = threadIdx.x % 32;
    const uint2 pair = reinterpret_cast<const uint2*>(slab + SLAB_CODE_BYTES)[lane / 4];
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 word = row ? pair.y : pair.x, shift = word >> lane % 4 * 5;
      factors[row] = __uint_as_float(BITS == 4 ? word & 0x7F800000 : word);
      if constexpr (BITS == 4)
        magnitudes[row] = {__shfl_sync(ALL_LANES, table.low, shift),
                           __shfl_sync(ALL_LANES, table.high, shift)};
    }
  }
};

// Fill the left operands of a step's four instructions.
DEVICE void read_codes(u32 (&operands)[16], const u8* slab, const Scales& scales) {
  constexpr u32 SIGNS = 0x80808080;
  UNROLL for (int piece = 0; piece < BITS / 2; ++piece) {
    const uint4 read = reinterpret_cast<const uint4*>(slab)[32 * piece + threadIdx.x % 32];
    const u32 words[4] = {read.x, read.y, read.z, read.w};
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (BITS == 8) {
        operands[4 * piece + i] = words[i];
      } else {
        const auto [low, high] = scales.magnitudes[piece % 2];
        const u32 indices = words[i] & 0x77777777;
        operands[4 * i + piece] = pick_bytes(low, high, indices) | words[i] & SIGNS;
        operands[4 * i + piece + 2] = pick_bytes(low, high, indices >> 16) | words[i] << 4 & SIGNS;
      }
    }
  }
}

DEVICE u32 activate(u32 gates, u32 ups, const RowNote& note, float limit) {
  auto one = [&](u16 gate, u16 up) {
    const float clamped = fmaxf(fminf(from_bfloat16(up) * note.scale, limit), -limit);
    return swiglu(fminf(from_bfloat16(gate) * note.scale, limit), clamped) * note.factor;
  };
  return to_bfloat16_pair(one(gates, ups), one(gates >> 16, ups >> 16));
}

template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 words[COUNT];
};

// `slab` counts within the matrix. Rows are so ordered that, after the transposition, a thread has
// neighbouring outputs of one token. A token's scale is a power of two, so it can come last.
template <int SUMS>
DEVICE void store(const Product& product, const float (&sums)[PARTS][SUMS], const RowNote* notes,
                  int rows, int slab) {
  constexpr int EACH = GATED ? 1 : 2;  // The pairs of outputs that a thread has of a slab.
  const int lane = threadIdx.x % 32, column = 2 * EACH * (slab / 2 * 8 + lane % 4 * 2 + slab % 2);
  UNROLL for (int i = 0; i < SUMS; i += 4) {
    const int token = 2 * i + lane / 4;
    const RowNote note = notes[token];
    Words<PARTS * EACH> outputs;
    UNROLL for (int part = 0; part < PARTS; ++part) {
      const u32 upper = transpose(to_bfloat16_pair(sums[part][i], sums[part][i + 1]));
      const u32 lower = transpose(to_bfloat16_pair(sums[part][i + 2], sums[part][i + 3]));
      if constexpr (GATED) {
        outputs.words[part] = activate(upper, lower, note, product.limit);
      } else {
        const u32 scale = to_bfloat16_pair(note.scale, note.scale);
        outputs.words[EACH * part] = multiply_pairs(upper, scale);
        outputs.words[EACH * part + 1] = multiply_pairs(lower, scale);
      }
    }
    u16* to = static_cast<u16*>(product.out) + i64(note.destination) * product.width + column;
    if (token < rows && column < product.width) *reinterpret_cast<decltype(outputs)*>(to) = outputs;
  }
}

template <int SUMS>
DEVICE void store_float32(const Product& product, const float (&sums)[PARTS][SUMS],
                          const RowNote* notes, int rows, int first_slab) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int part = 0; part < PARTS; ++part) {
    UNROLL for (int i = 0; i < SUMS; ++i) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, slab = first_slab + part;
      const int column = slab / 2 * 32 + lane / 8 * 8 + slab % 2 * 4 + (i & 2) + lane / 4 % 2;
      float* to = static_cast<float*>(product.out) + i64(notes[token].destination) * product.width;
      if (token < rows && column < product.width) to[column] = sums[part][i] * notes[token].scale;
    }
  }
}

// While a group adds and converts, the tensor cores work for another.
template <int SUMS>
DEVICE void add_up(float (&sums)[PARTS][SUMS], int steps, Ring& ring, const Memory& memory,
                   int first_slab) {
  const Magnitudes table = Magnitudes::of_this_lane();
  const u8* own = memory.weights + first_slab / 4 * DEPTH * BLOCK_BYTES + first_slab % 4 * SLAB_BYTES;
  auto slab = [&](int part, int run) {
    return own + ring.stage * WEIGHT_BYTES + run * BLOCK_BYTES + part * SLAB_BYTES;
  };

  float partial[DEPTH][SUMS] = {};
  u32 operands[DEPTH][16];
  Scales scales[DEPTH];
  ring.await_filled();
  UNROLL for (int run = 0; run < DEPTH; ++run) {
    scales[run].read(slab(0, run), table);
    read_codes(operands[run], slab(0, run), scales[run]);
  }

  for (int step = 0; step < steps; step += DEPTH) {
    const int stage = ring.stage;
    const u64 x = describe_tile(shared_address(memory.x) + stage * X_BYTES);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      UNROLL for (int run = 0; run < DEPTH; ++run) pin(operands[run]), pin(partial[run]);
      begin_products();
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int run = 0; run < DEPTH; ++run)
          multiply_fp8(partial[run], operands[run] + 4 * i,
                       x + (run * TOKENS * ROW_BYTES + 32 * i) / 16, i);
      }
      commit_products();

      // After the last step this reads a stage that is not ready, and uses nothing of it.
      const int next_part = (part + 1) % PARTS;
      if (!next_part) {
        ring.advance();
        if (step + DEPTH < steps) ring.await_filled();
      }
      Scales next[DEPTH];
      UNROLL for (int run = 0; run < DEPTH; ++run) next[run].read(slab(next_part, run), table);

      await_products<0>();
      UNROLL for (int run = 0; run < DEPTH; ++run) pin(operands[run]), pin(partial[run]);
      if (!next_part && threadIdx.x % 32 == 0) arrive(ring.emptied(stage));
      UNROLL for (int run = 0; run < DEPTH; ++run) {
        read_codes(operands[run], slab(next_part, run), next[run]);
        UNROLL for (int i = 0; i < SUMS; ++i)
          sums[part][i] = __fmaf_rn(partial[run][i], scales[run].factors[i / 2 % 2], sums[part][i]);
        scales[run] = next[run];
      }
    }
  }
}

template <int WIDTH>
DEVICE void do_tile(const Product& product, const Tile& tile, Ring& ring, const Memory& memory,
                    const RowNote* notes, int warp) {
  float sums[PARTS][WIDTH / 2] = {};
  add_up(sums, product.steps, ring, memory, warp * PARTS);

  await_copies();
  sync_threads(1 + warp / 4, 128);
  const int slab = (tile.across * WARPS + warp) * PARTS;
  if constexpr (OUT_BYTES == 2) store(product, sums, notes, tile.rows, slab);
  else store_float32(product, sums, notes, tile.rows, slab);
}

DEVICE void multiply(const Product& product, Ring ring, const Memory& memory, int warp) {
  const int thread = threadIdx.x % 128;
  await_inputs();
  let_next_kernel_start();
  int turn = 0;
  for (int index = blockIdx.x; index < count_tiles(product, memory.ends); index += gridDim.x) {
    const Tile tile = find_tile(product, memory.ends, index);
    RowNote* notes = memory.notes + (warp / 4 * 2 + turn) * TOKENS;
    turn ^= 1;
    if (thread < tile.rows)
      begin_copy(shared_address(notes + thread), product.notes + tile.first_row + thread);
    // The assembler lets products overlap only if it knows that all lanes take one branch.
    if (__any_sync(ALL_LANES, tile.halves() == 2))
      do_tile<TOKENS>(product, tile, ring, memory, notes, warp);
    else
      do_tile<HALF>(product, tile, ring, memory, notes, warp);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    fp8_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) u8 shared[];
  const Ring ring{shared_address(shared), product.stages};
  const Memory memory(shared + 1024, product);
  const int warp = warp_index();

  if (warp == WARPS) prefetch(x), add_up_counts(product, memory.ends);
  ring.init(WARPS);
  __syncthreads();

  if (warp < WARPS) {
    if constexpr (GROUPS > 1) take_registers<GROUPS == 2 ? 232 : 112>();
    multiply(product, ring, memory, warp);
  } else {
    if constexpr (GROUPS > 1) give_registers<GROUPS == 2 ? 40 : 32>();
    if (warp == WARPS) load(product, x, ring, memory);
  }
}
