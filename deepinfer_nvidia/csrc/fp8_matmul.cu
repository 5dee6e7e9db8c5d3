// Products with FP8 and FP4 weights on the FP8 tensor cores: dense, block-diagonal and by expert.
// `fp8_weights.py` describes the weights' layout, and `fp8_rows.py` that of x.
//
// The product is formed transposed. Tensor cores take their left operand from registers, where FP4
// becomes FP8, and let the right one be as narrow as 8 tokens. They keep only about 14 bits of a
// sum, so each step of 128 inner values starts from zero and is then added in float32. Steps are
// added in order and never split, so every tiling gives the same bits.
//
// Each warp of the GROUPS groups of four multiplies PARTS slabs by TOKENS tokens, and leaves the
// outputs in shared memory. Two more warps load, and two store the outputs while the next tile is
// multiplied.
//
// With UNITS, x is a few rows of bfloat16, which each block rounds itself, to spare a launch.
//
// Also defined by the caller: DEPTH, the steps in a stage; BITS; STEP_SCALES, ROW_SCALES and
// BIASED, for what comes with the weights; GATED, which is 2 for an activation other than SwiGLU;
// and OUT_BYTES.

#include "fp8_rows.cuh"
#include "ptx.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4 * GROUPS, LOADERS = 64, STORERS = 64;
// Experts get uneven numbers of picks, so many of their tiles are no more than half full.
constexpr int HALF = UNITS ? TOKENS : TOKENS / 2;
constexpr int SLAB_CODE_BYTES = 16 * 128 * BITS / 8;
constexpr int SLAB_BYTES = SLAB_CODE_BYTES + STEP_SCALES * 16 * 4;
// A block is four slabs. What a stage has of one lies together in memory.
constexpr int BLOCKS = GROUPS * PARTS, BLOCK_BYTES = 4 * SLAB_BYTES;
constexpr int X_BYTES = UNITS ? 0 : DEPTH * TOKENS * ROW_BYTES;
constexpr int WEIGHT_BYTES = DEPTH * BLOCKS * BLOCK_BYTES;
// What a slab and a tile give for a token. The spare bytes put eight tokens in different banks.
constexpr int SLAB_OUT_BYTES = (GATED ? 8 : 16) * OUT_BYTES;
constexpr int TILE_OUT_BYTES = 4 * BLOCKS * SLAB_OUT_BYTES;
constexpr int OUT_PITCH = TILE_OUT_BYTES + 16;
// Thread blocks walk this many tiles of tokens for each of weights, which keeps both in L2.
constexpr int BAND = 2048 / TOKENS;
constexpr int MAX_STAGES = 32, MAX_FLOAT_ROWS = 16;
// Only the largest tiles claim all the registers, which keeps the next kernel from starting early.
constexpr bool TRADES_REGISTERS = GROUPS == 2 && TOKENS >= 96 || PARTS == 2;
constexpr int SHARING_BLOCKS = UNITS && GROUPS * UNITS <= 8 ? 2 : 1;

struct Product {
  Floats floats;    // x, with UNITS.
  const u8* codes;  // Otherwise.
  const u8* weights;
  const float *row_scales, *biases;  // In the order of the weights' rows.
  // Null, or else `rows_each` for each matrix, of which it takes as many as it `counts`. With UNITS
  // there are no counts, and these are the picks' experts. Each pick is then a matrix of one row.
  const int *picks, *counts;
  const float* factors;  // Null, or one for each pick's activation.
  u8* out;
  int matrices, rows_each, picks_per_row, codes_stride, out_bytes, tiles_across, steps, stages;
  int reads_once;  // Whether no two tiles are expected to share weights.
  // Whether the previous kernel may have made the picks, or have brought experts from the host.
  int awaits_picks;
  float limit, alpha, cubic, up_offset;
};

struct Tile {
  int matrix, across, first_row, rows;

  DEVICE int halves() const { return rows > HALF ? 2 : 1; }

  // Return the row of the result, which is `picks_per_row` times that of x.
  DEVICE int destination(const Product& product, int token) const {
    const int row = first_row + token;
    if (UNITS && product.picks) return matrix;
    if (product.picks) return __ldcg(product.picks + i64(matrix) * product.rows_each + row);
    return row * product.matrices + matrix;
  }

  DEVICE i64 first_block(const Product& product) const {
    const int own = UNITS && product.picks ? __ldcg(product.picks + matrix) : matrix;
    return (i64(own) * product.tiles_across + across) * BLOCKS;
  }
};

// The start of shared memory.
struct Header {
  u64 stage_barriers[MAX_STAGES][2], output_barriers[2];
  int announced[MAX_STAGES];  // With a tile's first stage: its halves, or with UNITS its row of x.
  u32 peaks[MAX_FLOAT_ROWS];
};

// What the storers look up for the multipliers' last step, and what they get in return.
struct alignas(16) Outputs {
  u8 values[TOKENS][OUT_PITCH];
  float scales[TOKENS], factors[TOKENS];
  int destinations[TOKENS];
  float row_scales[64 * BLOCKS], biases[64 * BLOCKS];
};

struct Memory {
  Header& header;
  u8 *x, *weights;
  Outputs& outputs;
  int2* ends;  // For each matrix, its tiles down with those of all before it, and its rows.

  // With UNITS all of x stays, as [unit, row, 16 codes]. The tensor cores read on beyond the rows.
  DEVICE static int x_pitch(const Product& product) { return (product.floats.rows | 1) * 16; }

  DEVICE static int x_bytes(const Product& product) {
    return UNITS ? product.floats.units * x_pitch(product) + 128 : product.stages * X_BYTES;
  }

  DEVICE Memory(u8* start, const Product& product)
      : header(*reinterpret_cast<Header*>(start)),
        x(start + 1024),
        weights(x + x_bytes(product)),
        outputs(*reinterpret_cast<Outputs*>(weights + product.stages * WEIGHT_BYTES)),
        ends(reinterpret_cast<int2*>(&outputs + 1)) {}
};

DEVICE void add_up_counts(const Product& product, int2* ends) {
  const int lane = threadIdx.x % 32, each = ceil_div(product.matrices, 32);
  const int first = lane * each, end = min(first + each, product.matrices);
  int own = 0;
  _Pragma("unroll 4") for (int i = first; i < end; ++i) {
    int rows = product.rows_each;
    if (product.picks) rows = UNITS ? __ldcg(product.picks + i) >= 0 : __ldcg(product.counts + i);
    ends[i] = {own += ceil_div(rows, TOKENS), rows};
  }
  int sum = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane >= distance) sum += before;
  }
  ROLLED for (int i = first; i < end; ++i) ends[i].x += sum - own;
}

// Blocks take the tiles in turn. Those of a last wave that is at most half full are cut in two.
struct Schedule {
  int whole, end;

  DEVICE Schedule(const Product& product, const int2* ends) {
    whole = end = ends[product.matrices - 1].x * product.tiles_across;
    if (const int last = end % gridDim.x; TOKENS >= 80 && end > last && 2 * last <= gridDim.x)
      whole -= last, end += last;
  }

  // A whole warp calls this.
  DEVICE Tile find(const Product& product, const int2* ends, int index) const {
    const int across = product.tiles_across, tile = index < whole ? index : (whole + index) / 2;
    int before = 0;
    ROLLED for (int i = threadIdx.x % 32; i < product.matrices; i += 32)
      before += ends[i].x * across <= tile;
    const int matrix = __reduce_add_sync(ALL_LANES, before);
    const int start = matrix ? ends[matrix - 1].x : 0;
    const int top = (tile - start * across) / (BAND * across) * BAND;
    const int within = tile - (start + top) * across,
              tall = min(ends[matrix].x - start - top, BAND);
    const int first_row =
        (top + within % tall) * TOKENS + (index < whole ? 0 : (index - whole) % 2 * HALF);
    const int rows = min(ends[matrix].y - first_row, index < whole ? TOKENS : HALF);
    return {matrix, within / tall, first_row, rows};
  }
};

template <class Work>
DEVICE void for_each_tile(const Product& product, const Memory& memory, Work work) {
  const Schedule schedule(product, memory.ends);
  ROLLED for (int index = blockIdx.x; index < schedule.end; index += gridDim.x)
    work(schedule.find(product, memory.ends, index));
}

// An expert's rows lie anywhere, so eight lanes copy each, and swizzle it as the TMA would.
struct Gather {
  u32 sources[TOKENS / 8];  // In units of 16 bytes.

  DEVICE static int first_row() { return threadIdx.x % LOADERS / 8; }

  DEVICE void look_up(const Product& product, const Tile& tile) {
    UNROLL for (int i = 0; i < TOKENS / 8; ++i) {
      const int token = min(8 * i + first_row(), tile.rows - 1);
      sources[i] = token < 0 ? 0 : tile.destination(product, token);
    }
    UNROLL for (u32& source : sources)
      source = source / product.picks_per_row * (product.codes_stride / 16);
  }

  DEVICE void copy(const Product& product, const Tile& tile, u32 stage, int step) const {
    const int piece = threadIdx.x % 8;
    const uint4* from = reinterpret_cast<const uint4*>(product.codes) + 8 * step + piece;
    const u32 to = stage + first_row() * ROW_BYTES + (piece ^ first_row()) * 16;
    UNROLL for (int i = 0; i < TOKENS; i += 8) {
      if (i == HALF && tile.halves() == 1) break;
      UNROLL for (int run = 0; run < DEPTH; ++run)
        begin_copy_if(true, to + (run * TOKENS + i) * ROW_BYTES, from + 8 * run, sources[i / 8]);
    }
  }
};

// The leading warp has the TMA. The other only helps to gather.
template <bool GATHERS>
DEVICE void load(const Product& product, const TensorMap& x, Ring ring, const Memory& memory,
                 bool leads) {
  const u32 block_stride = product.steps * BLOCK_BYTES;
  // Where the tensor cores are the bound, x should not wait behind many weights.
  int early = min(product.reads_once ? ring.stages : 2, product.steps / DEPTH);

  for_each_tile(product, memory, [&](const Tile& tile) {
    const u8* weights = product.weights + tile.first_block(product) * block_stride;
    auto load_weights = [&](int stage, int step) {
      if (!step)
        memory.header.announced[stage] =
            UNITS ? tile.matrix / product.picks_per_row : tile.halves();
      arrive_and_expect(ring.filled(stage), WEIGHT_BYTES + !GATHERS * X_BYTES / 2 * tile.halves());
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const u32 to =
            shared_address(memory.weights) + stage * WEIGHT_BYTES + block * DEPTH * BLOCK_BYTES;
        const u8* from = weights + block * block_stride + step * BLOCK_BYTES;
        if (product.reads_once)
          load_bytes(to, ring.filled(stage), from, DEPTH * BLOCK_BYTES, evict_first());
        else load_bytes(to, ring.filled(stage), from, DEPTH * BLOCK_BYTES);
      }
    };
    auto load_x = [&](u32 to, int step) {
      // The map counts in pairs of bytes.
      UNROLL for (int i = 0; i < 2 * DEPTH; ++i)
        if (i % 2 < tile.halves())
          load_tile(to + i * HALF * ROW_BYTES, ring.filled(ring.stage), x, 64 * (step + i / 2),
                    tile.matrix, tile.first_row + i % 2 * HALF);
    };

    // The weights do not depend on the previous kernel, so memory is busy while that one ends.
    if (early && leads && is_elected())
      ROLLED for (int stage = 0; stage < early; ++stage) load_weights(stage, stage * DEPTH);
    Gather gather;
    if constexpr (GATHERS) gather.look_up(product, tile);
    if (early) await_inputs();

    ROLLED for (int step = 0; step < product.steps; step += DEPTH, ring.advance()) {
      const u32 to = shared_address(memory.x) + ring.stage * X_BYTES;
      const bool is_new = step >= early * DEPTH;
      if (is_new) ring.await_emptied();
      if (leads && is_elected()) {
        if (is_new) load_weights(ring.stage, step);
        if constexpr (!GATHERS && !UNITS) load_x(to, step);
      }
      if constexpr (GATHERS)
        gather.copy(product, tile, to, step), arrive_after_copies(ring.filled(ring.stage));
    }
    early = 0;
  });
  if constexpr (GATHERS) await_copies();
}

DEVICE void store_outputs(const Product& product, Ring ring, const Memory& memory) {
  constexpr int PIECES = TILE_OUT_BYTES / 16;
  const int thread = threadIdx.x % STORERS;
  Outputs& outputs = memory.outputs;
  for_each_tile(product, memory, [&](const Tile& tile) {
    if constexpr (ROW_SCALES || BIASED) {
      const i64 first = 64 * tile.first_block(product);
      UNROLL for (int row = thread; row < 64 * BLOCKS; row += STORERS) {
        if constexpr (ROW_SCALES)
          outputs.row_scales[row] = __ldcg(product.row_scales + first + row);
        if constexpr (BIASED) outputs.biases[row] = __ldcg(product.biases + first + row);
      }
    }
    ROLLED for (int token = thread; token < tile.rows; token += STORERS) {
      const int destination = tile.destination(product, token),
                row = destination / product.picks_per_row;
      const u8* tail = product.codes + i64(row) * product.codes_stride + product.steps * ROW_BYTES;
      outputs.destinations[token] = destination;
      outputs.scales[token] =
          UNITS ? scale_of(memory.header.peaks[row]) : __ldcg(reinterpret_cast<const float*>(tail));
      if constexpr (GATED)
        outputs.factors[token] = product.factors ? __ldcg(product.factors + destination) : 1;
    }
    arrive(ring.emptied(0));

    ring.await_filled();
    ring.advance();
    const int within = thread % PIECES * 16, column = tile.across * TILE_OUT_BYTES + within;
    const int rows = column < product.out_bytes ? tile.rows : 0;
    _Pragma("unroll 4") for (int token = thread / PIECES; token < rows; token += STORERS / PIECES) {
      u8* to =
          product.out + u64(u32(outputs.destinations[token])) * u32(product.out_bytes) + column;
      *reinterpret_cast<uint4*>(to) =
          *reinterpret_cast<const uint4*>(outputs.values[token] + within);
    }
    sync_threads(3, STORERS);
  });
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
  float factors[2] = {1, 1};
  Magnitudes magnitudes[2];

  DEVICE void read(const u8* slab, const Magnitudes& table) {
    if constexpr (!STEP_SCALES) return;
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

// A shift would take the integer unit, which is the bound. No such half is infinite or NaN.
DEVICE u32 high_half(u32 indices) {
  asm("{ .reg .b16 low, high; .reg .b32 both;\n"
      "mov.b32 {low, high}, %0; mov.b32 both, {high, high}; add.f16x2 %0, both, %1; }"
      : "+r"(indices)
      : "r"(0));
  return indices;
}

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
        const auto [low, high] = scales.magnitudes[i % 2];
        const u32 indices = words[i] & 0x77777777;
        u32* own = operands + 8 * piece + i / 2 * 4 + i % 2;
        own[0] = pick_bytes(low, high, indices) | words[i] & SIGNS;
        own[2] = pick_bytes(low, high, high_half(indices)) | words[i] << 4 & SIGNS;
      }
    }
  }
}

// The descriptor of a stage's x, and how much it grows from one instruction to the next.
struct Operand {
  u64 descriptor;
  u32 next_instruction, next_step;

  DEVICE Operand(const Product& product, const Memory& memory, int stage, int step, int row) {
    const u32 start = shared_address(memory.x), pitch = Memory::x_pitch(product);
    if constexpr (UNITS) {
      descriptor = describe_plain_tile(start + 8 * step * pitch + 16 * row, pitch);
      next_instruction = 2 * pitch / 16, next_step = 8 * pitch / 16;
    } else {
      descriptor = describe_tile(start + stage * X_BYTES);
      next_instruction = 32 / 16, next_step = TOKENS * ROW_BYTES / 16;
    }
  }

  DEVICE u64 of(int run, int instruction) const {
    return descriptor + (run * next_step + instruction * next_instruction);
  }
};

// While a group adds and converts, the tensor cores work for another. The first stage has arrived.
template <int SUMS>
DEVICE void add_up(float (&sums)[PARTS][SUMS], const Product& product, Ring& ring,
                   const Memory& memory, int first_slab, int row) {
  const Magnitudes table = Magnitudes::of_this_lane();
  const u8* own =
      memory.weights + first_slab / 4 * DEPTH * BLOCK_BYTES + first_slab % 4 * SLAB_BYTES;
  auto slab = [&](int part, int run) {
    return own + ring.stage * WEIGHT_BYTES + run * BLOCK_BYTES + part * SLAB_BYTES;
  };

  float partial[DEPTH][SUMS] = {};
  u32 operands[DEPTH][16];
  Scales scales[DEPTH];
  UNROLL for (int run = 0; run < DEPTH; ++run) {
    scales[run].read(slab(0, run), table);
    read_codes(operands[run], slab(0, run), scales[run]);
  }

  ROLLED for (int step = 0; step < product.steps; step += DEPTH) {
    const Ring current = ring;
    const Operand x(product, memory, ring.stage, step, row);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      UNROLL for (int run = 0; run < DEPTH; ++run) pin(operands[run]), pin(partial[run]);
      begin_products();
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int run = 0; run < DEPTH; ++run)
          multiply_fp8(partial[run], operands[run] + 4 * i, x.of(run, i), i);
      }
      commit_products();

      // After the last step this reads a stage that is not ready, and uses nothing of it.
      const int next_part = (part + 1) % PARTS;
      if (!next_part) {
        ring.advance();
        if (step + DEPTH < product.steps) ring.await_filled();
      }
      Scales next[DEPTH];
      UNROLL for (int run = 0; run < DEPTH; ++run) next[run].read(slab(next_part, run), table);
      // This never waits. With no branch here, the assembler would move the next wait up.
      if constexpr (BITS == 4) current.await_filled();

      await_products<0>();
      UNROLL for (int run = 0; run < DEPTH; ++run) pin(operands[run]), pin(partial[run]);
      if (!next_part && threadIdx.x % 32 == 0) arrive(ring.emptied(current.stage));
      UNROLL for (int run = 0; run < DEPTH; ++run) {
        read_codes(operands[run], slab(next_part, run), next[run]);
        UNROLL for (int i = 0; i < SUMS; ++i)
          sums[part][i] = __fmaf_rn(partial[run][i], scales[run].factors[i / 2 % 2], sums[part][i]);
        scales[run] = next[run];
      }
    }
  }
}

DEVICE float activate(const Product& product, float rounded_gate, float rounded_up) {
  const float gate = fminf(rounded_gate, product.limit);
  const float up = fmaxf(fminf(rounded_up, product.limit), -product.limit);
  if constexpr (GATED == 1) return swiglu(gate, up);
  const float slope = product.alpha * __fmaf_rn(product.cubic * gate, gate, 1);
  return gate * reciprocal(1 + power_of_two(-1.4426950408889634f * slope * gate)) *
         (up + product.up_offset);
}

// A thread has two neighbouring tokens of each eight, in an upper and a lower row of each slab.
template <int SUMS>
DEVICE void hand_over(const Product& product, const float (&sums)[PARTS][SUMS], Outputs& outputs,
                      int first_slab) {
  const int lane = threadIdx.x % 32;
  float row_scales[PARTS][2], biases[PARTS][2];
  UNROLL for (int i = 0; i < 2 * PARTS; ++i) {
    row_scales[i / 2][i % 2] = outputs.row_scales[16 * first_slab + 8 * i + lane / 4];
    biases[i / 2][i % 2] = outputs.biases[16 * first_slab + 8 * i + lane / 4];
  }
  u32 pairs[SUMS / 4][PARTS][2];
  UNROLL for (int first = 0; first < 2 * SUMS; first += 8) {
    const float2 scales = reinterpret_cast<const float2*>(outputs.scales + first)[lane % 4];
    const float2 factors = reinterpret_cast<const float2*>(outputs.factors + first)[lane % 4];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      const int column = (first_slab + part) * SLAB_OUT_BYTES;
      float values[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        values[i] = sums[part][first / 2 + i] * (i % 2 ? scales.y : scales.x);
        if constexpr (ROW_SCALES) values[i] *= row_scales[part][i / 2];
        if constexpr (BIASED) values[i] += biases[part][i / 2];
        u8* to = outputs.values[first + lane % 4 * 2 + i % 2] + column;
        if constexpr (OUT_BYTES == 4)
          reinterpret_cast<float*>(to)[i / 2 * 8 + lane / 4] = values[i];
      }
      auto& [upper, lower] = pairs[first / 8][part];
      upper = to_bfloat16_pair(values[0], values[1]),
      lower = to_bfloat16_pair(values[2], values[3]);
      if constexpr (GATED) {
        const float even = activate(product, from_bfloat16(upper), from_bfloat16(lower));
        const float odd = activate(product, from_bfloat16(upper >> 16), from_bfloat16(lower >> 16));
        upper = to_bfloat16_pair(even * factors.x, odd * factors.y);
      }
    }
  }
  // These come last, or each load above would wait for a store.
  const u32 own = shared_address(outputs.values[lane % 8]) + first_slab * SLAB_OUT_BYTES;
  UNROLL for (int i = 0; i < SUMS / 4 * PARTS; ++i) {
    const auto [upper, lower] = pairs[i / PARTS][i % PARTS];
    const u32 to = own + i / PARTS * 8 * OUT_PITCH + i % PARTS * SLAB_OUT_BYTES;
    if constexpr (GATED) store_transposed(to, upper);
    else if constexpr (OUT_BYTES == 2) store_transposed(to + lane / 8 % 2 * 16, upper, lower);
  }
}

template <int WIDTH>
DEVICE void multiply_tile(const Product& product, Ring& ring, Ring& leaving, const Memory& memory,
                          int warp, int row) {
  float sums[PARTS][WIDTH / 2] = {};
  add_up(sums, product, ring, memory, warp * PARTS, row);
  await_phase(leaving.emptied(0), leaving.parity);
  hand_over(product, sums, memory.outputs, warp * PARTS);
  arrive(leaving.filled(0));
  leaving.advance();
}

DEVICE void multiply(const Product& product, Ring ring, Ring leaving, const Memory& memory,
                     int warp) {
  if constexpr (UNITS) {
    auto keep = [&](int row, int place, uint4 codes, float) {
      reinterpret_cast<uint4*>(memory.x + place * Memory::x_pitch(product))[row] = codes;
    };
    round_rows(product.floats, 32 * WARPS, memory.header.peaks, [](int) { return true; }, keep);
    publish_to_tma();
    sync_threads(2, 32 * WARPS + STORERS);
  }
  const Schedule schedule(product, memory.ends);
  ROLLED for (int index = blockIdx.x; index < schedule.end; index += gridDim.x) {
    ring.await_filled();
    // The assembler lets products overlap only if it knows that all lanes take one branch.
    const int news = __shfl_sync(ALL_LANES, memory.header.announced[ring.stage], 0);
    if (UNITS || news == 2) multiply_tile<TOKENS>(product, ring, leaving, memory, warp, news);
    else multiply_tile<HALF>(product, ring, leaving, memory, warp, 0);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, SHARING_BLOCKS)
    fp8_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory(shared, product);
  const Ring ring{shared_address(memory.header.stage_barriers), product.stages};
  const Ring leaving{shared_address(memory.header.output_barriers), 1};
  const int warp = warp_index(), thread = threadIdx.x;

  const bool gathers = !UNITS && product.picks;
  ring.init(WARPS, 1 + gathers * LOADERS);
  leaving.init(STORERS, 32 * WARPS);
  if (thread < MAX_FLOAT_ROWS) memory.header.peaks[thread] = 0;
  if (warp == WARPS) {
    if (!UNITS && !product.picks) prefetch(x);
    if (product.awaits_picks) await_inputs();
    add_up_counts(product, memory.ends);
  }
  __syncthreads();

  if (warp < WARPS) {
    if constexpr (TRADES_REGISTERS) take_registers<232>();
    multiply(product, ring, leaving, memory, warp);
  } else {
    if constexpr (TRADES_REGISTERS) give_registers<40>();
    if (warp >= WARPS + LOADERS / 32) {
      await_inputs();
      let_next_kernel_start();
      if constexpr (UNITS) sync_threads(2, 32 * WARPS + STORERS);
      store_outputs(product, leaving, memory);
    } else if (gathers) {
      load<true>(product, x, ring, memory, warp == WARPS);
    } else if (warp == WARPS) {
      load<false>(product, x, ring, memory, true);
    }
  }
}
