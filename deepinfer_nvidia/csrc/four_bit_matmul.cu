// Products of a 4-bit matrix with many tokens.
//
// Each warp of the GROUPS groups of four multiplies PARTS slabs by TOKENS tokens, and another warp
// loads. Also defined by the caller: SEGMENTED, if there may be more than one segment; and
// REGISTERS, those of a multiplying thread, if it needs more than an even share.

#include "four_bit.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4 * GROUPS, ROWS = 16 * WARPS * PARTS, BLOCKS = ROWS / 32;
constexpr int LOADERS = REGISTERS ? 128 : 32;
// A token's outputs in shared memory. The padding puts eight tokens into different banks.
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS, PITCH = OUTPUTS * OUT_BYTES + 16;

// The stages follow it.
struct alignas(1024) Memory {
  u64 barriers[64];
  u8 outputs[TOKENS * PITCH];
  float2 row_notes[ROWS];

  DEVICE u8* x(const Product& product, int stage) {
    return reinterpret_cast<u8*>(this + 1) + stage * product.x_bytes();
  }
  DEVICE u8* weights(const Product& product, int stage, int block) {
    return x(product, product.stages) + (stage * BLOCKS + block) * product.block_bytes();
  }
};

struct Tile {
  Blocks blocks;
  int first, tokens;
};

// The assembler lets products overlap only if it knows that all lanes take one branch.
DEVICE bool has_tile(const Product& product, int index) {
  return __all_sync(ALL_LANES, index < ceil_div(product.rows, TOKENS) * product.tiles_across);
}

DEVICE Tile find_tile(const Product& product, int index) {
  const int across = product.tiles_across;
  const int top = index / (BAND * across) * BAND, within = index - top * across;
  const int tall = min(ceil_div(product.rows, TOKENS) - top, BAND);
  const int first = (top + within % tall) * TOKENS;
  return {{0, within / tall}, first, min(product.rows - first, TOKENS)};
}

// Loading.

// Call `fill` with the steps of each of a tile's stages. None spans two segments.
template <class Fill>
DEVICE void for_each_stage(const Product& product, Ring& ring, Fill fill) {
  ROLLED for (int first = 0; first < product.steps; first += product.segment_steps) {
    const int end = product.segment_end(first);
    ROLLED for (int step = first; step < end; step += product.depth, ring.advance())
      fill(step, min(product.depth, end - step));
  }
}

DEVICE void load(const Product& product, const TensorMap& x, Ring ring, Memory& memory) {
  int early = product.early_stages;
  for (int index = blockIdx.x; has_tile(product, index); index += gridDim.x) {
    const Tile tile = find_tile(product, index);
    auto load_weights = [&](int stage, int step, int steps) {
      if (is_elected())
        tile.blocks.load(product, shared_address(memory.weights(product, stage, 0)),
                         ring.filled(stage), step, steps, product.x_bytes());
    };
    ROLLED for (int stage = 0, step = 0; stage < early; ++stage, step += product.depth)
      load_weights(stage, step, min(product.depth, product.segment_steps - step));
    await_inputs();
    for_each_stage(product, ring, [&](int step, int steps) {
      if (early) --early;
      else ring.await_emptied(), load_weights(ring.stage, step, steps);
      if (is_elected())
        load_tile(shared_address(memory.x(product, ring.stage)), ring.filled(ring.stage), x, 0,
                  tile.first, 2 * step);
    });
  }
}

// Multiplying.

// An instruction's codes are unpacked while the one before it runs.
template <int SUMS>
DEVICE void add_up(const Product& product, float (&sums)[PARTS][SUMS], int steps, Ring& ring,
                   Memory& memory, int warp) {
  u32 finished = 0;  // The barrier of a stage that only running instructions still read.
  UNROLL for (int part = 0; part < PARTS; ++part) pin(sums[part]);
  do {
    const u8* slab =
        memory.weights(product, ring.stage, warp * PARTS / 2) + warp * PARTS % 2 * SLAB_BYTES;
    u64 x = describe_tile(shared_address(memory.x(product, ring.stage)));
    Codes halves[2][PARTS];
    ring.await_filled();
    UNROLL for (int part = 0; part < PARTS; ++part)
      halves[0][part].read(slab + part * SLAB_BYTES, 0);

    int count = min(steps, product.depth);
    ROLLED do {
      UNROLL for (int i = 0; i < 8; ++i) {
        u32 operands[PARTS][4];
        await_products<1>();
        if (i == 1 && finished) arrive(finished), finished = 0;
        UNROLL for (int part = 0; part < PARTS; ++part) {
          const u8* own = slab + part * SLAB_BYTES;
          if (i == 2) halves[1][part].read(own, 1);
          if (i == 6 && count > 1) halves[0][part].read(own + BLOCK_BYTES, 0);
          halves[i / 4][part].unpack(operands[part], i % 4);
          pin(operands[part]);
        }
        begin_products();
        UNROLL for (int part = 0; part < PARTS; ++part)
          multiply_registers<0>(sums[part], operands[part],
                                x + (i / 4 * X_HALF_BYTES + i % 4 * 32) / 16, true);
        commit_products();
      }
      slab += BLOCK_BYTES, x += 2 * X_HALF_BYTES / 16;
    } while (--count);
    finished = threadIdx.x % 32 ? 0 : ring.emptied(ring.stage);
    ring.advance();
  } while ((steps -= product.depth) > 0);
  await_products<0>();
  UNROLL for (int part = 0; part < PARTS; ++part) pin(sums[part]);
  if (finished) arrive(finished);
}

// Put a slab's outputs into shared memory, token by token.
template <int SUMS>
DEVICE void finish(const Product& product, const float (&sums)[SUMS], Memory& memory, int slab) {
  const int lane = threadIdx.x % 32;
  const float2 notes[2] = {memory.row_notes[16 * slab + lane / 4],
                           memory.row_notes[16 * slab + 8 + lane / 4]};
  UNROLL for (int first = 0; first < 2 * SUMS; first += 8) {
    const int token = first + lane % 4 * 2;
    float values[2][2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const float2 outputs =
          conclude(product, sums[first / 2 + i], sums[first / 2 + i + 2], notes, 1);
      values[0][i] = outputs.x, values[1][i] = outputs.y;
    }
    UNROLL for (int half = 0; half < 2 - GATED; ++half) {
      u8* to = memory.outputs + (slab * (2 - GATED) + half) * 8 * OUT_BYTES;
      if constexpr (OUT_BYTES == 2) {
        store_transposed(shared_address(to) + (first + lane % 8) * PITCH,
                         to_bfloat16_pair(values[half][0], values[half][1]));
      } else {
        UNROLL for (int i = 0; i < 2; ++i)
          reinterpret_cast<float*>(to + (token + i) * PITCH)[lane / 4] = values[half][i];
      }
    }
  }
}

DEVICE void do_tile(const Product& product, Ring& ring, Memory& memory, int warp) {
  float sums[PARTS][TOKENS / 2] = {};
  if constexpr (SEGMENTED) {
    ROLLED for (int first = 0; first < product.steps; first += product.segment_steps) {
      float own[PARTS][TOKENS / 2] = {};
      add_up(product, own, product.segment_end(first) - first, ring, memory, warp);
      UNROLL for (int part = 0; part < PARTS; ++part) {
        UNROLL for (int i = 0; i < TOKENS / 2; ++i) sums[part][i] += own[part][i];
      }
    }
  } else {
    add_up(product, sums, product.steps, ring, memory, warp);
  }
  await_copies();
  await_stores<0>();
  sync_threads(1, 32 * WARPS);
  UNROLL for (int part = 0; part < PARTS; ++part)
    finish(product, sums[part], memory, warp * PARTS + part);
}

DEVICE void multiply(const Product& product, Ring ring, Memory& memory, int warp) {
  const int thread = threadIdx.x;
  await_inputs();
  let_next_kernel_start();
  for (int index = blockIdx.x; has_tile(product, index); index += gridDim.x) {
    const Tile tile = find_tile(product, index);
    if (thread < ROWS / 2)
      begin_copy(shared_address(memory.row_notes + 2 * thread),
                 product.row_notes + tile.blocks(product, thread / 16) * 32 + thread % 16 * 2);
    __syncwarp();
    do_tile(product, ring, memory, warp);

    // The outputs leave while the next tile is multiplied.
    publish_to_tma();
    sync_threads(1, 32 * WARPS);
    if (is_elected()) {
      const int column = tile.blocks.across * OUTPUTS;
      ROLLED for (int token = warp; token < tile.tokens; token += WARPS) {
        const i64 row = tile.first + token;
        store_bytes(product.out + (row * product.width + column) * OUT_BYTES,
                    shared_address(memory.outputs) + token * PITCH,
                    min(OUTPUTS, product.width - column) * OUT_BYTES);
      }
      commit_stores();
    }
  }
  await_stores<0>();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + LOADERS, 1)
    four_bit_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) u8 shared[];
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  const Ring ring{shared_address(memory.barriers), product.stages};
  const int warp = warp_index();

  if (warp == WARPS) prefetch(x);
  ring.init(WARPS);
  __syncthreads();

  if (warp < WARPS) {
    if constexpr (REGISTERS) take_registers<REGISTERS>();
    multiply(product, ring, memory, warp);
  } else {
    if constexpr (REGISTERS) give_registers<GROUPS == 2 ? 504 - 2 * REGISTERS : 32>();
    if (warp == WARPS) load(product, x, ring, memory);
  }
}
