// What the kernels for 4-bit weights share. `four_bit_weights.py` describes the layout.
//
// A product is formed transposed. Tensor cores take their left operand from registers, where the
// codes become bfloat16, and let the right one be as narrow as 8 tokens. The inner dimension is cut
// into segments. Each is summed in order, and then they are added in order, so all the kernels and
// their tilings give the same bits.
//
// Defined by the caller: the layout's FP4, RUN and ZEROS; GATED; OUT_BYTES; and a tile's TOKENS.
#pragma once

#include "ptx.cuh"

// Of two rows, for half a step. If RUN is a whole step, its halves have the same ones.
constexpr int SCALE_WORDS = (RUN <= 32 ? 2 : 1) * (1 + ZEROS);
// Of one step: a warp's slab of 16 rows, a block of two slabs, and half of a tile's x.
constexpr int CODE_BYTES = 16 * 128 / 2;
constexpr int SLAB_BYTES = CODE_BYTES + (RUN == 128 ? 1 : 2) * 8 * 4 * SCALE_WORDS;
constexpr int BLOCK_BYTES = 2 * SLAB_BYTES, X_HALF_BYTES = TOKENS * ROW_BYTES;
// Thread blocks walk this many tiles of tokens for each of weights, which keeps both in L2.
constexpr int BAND = 2048 / TOKENS;

struct Product {
  const u8* weights;
  const float2* row_notes;  // Each row's factor and bias.
  const u16* x;
  const int *picks, *counts;  // As in `PickLists`.
  const float* factors;
  u8* out;
  int rows, width;  // Of `out`.
  int picks_per_row, x_stride, inner, matrices, blocks, steps, segment_steps;
  int tile_blocks, tiles_across;
  int depth, stages;  // A stage holds `depth` steps.
  int early_stages;   // So many get their weights before the previous kernel has ended.
  int in_flight;      // For a lone token, the most stages that may be on their way.
  int streams;        // Whether the weights are read only once.
  float alpha, cubic, up_offset, limit;

  DEVICE int x_bytes() const { return depth * 2 * X_HALF_BYTES; }
  DEVICE int block_bytes() const { return depth * BLOCK_BYTES; }
  DEVICE int segment_end(int first) const { return min(first + segment_steps, steps); }
};

// The weights of one tile. Where it overhangs its matrix, its sums are garbage that nobody stores.
struct Blocks {
  int matrix, across;

  DEVICE i64 operator()(const Product& product, int index) const {
    const int block = min(across * product.tile_blocks + index, product.blocks - 1);
    return i64(matrix) * product.blocks + block;
  }

  // Begin a stage, whose barrier also expects `x_bytes`.
  DEVICE void load(const Product& product, u32 to, u32 barrier, int step, int steps,
                   u32 x_bytes) const {
    const u64 policy = product.streams ? evict_first() : evict_normally();
    const u8* from = product.weights + ((*this)(product, 0) * product.steps + step) * BLOCK_BYTES;
    const int present = min(product.tile_blocks, product.blocks - across * product.tile_blocks);
    arrive_and_expect(barrier, present * steps * BLOCK_BYTES + x_bytes);
    ROLLED for (int i = 0; i < present; ++i) {
      load_bytes(to, barrier, from, steps * BLOCK_BYTES, policy);
      to += product.block_bytes(), from += product.steps * BLOCK_BYTES;
    }
  }
};

// What a thread has of half a step: a word of codes for each of four instructions.
struct Codes {
  struct alignas(16) {
    u32 words[4];
  } codes;
  struct alignas(4 * SCALE_WORDS) {
    u32 words[SCALE_WORDS];
  } scales;

  DEVICE void read(const u8* slab, int half) {
    const int lane = threadIdx.x % 32, pair = (RUN == 128 ? 0 : 8 * half) + lane / 4;
    codes = reinterpret_cast<const decltype(codes)*>(slab)[32 * half + lane];
    scales = reinterpret_cast<const decltype(scales)*>(slab + CODE_BYTES)[pair];
  }

  // A code's bits, with zeros around them, are a tiny bfloat16 that is proportional to its value.
  DEVICE void unpack(u32* operand, int instruction) const {
    const u32 word = codes.words[instruction];
    const u32* own = scales.words + (RUN <= 32 ? instruction / 2 * (1 + ZEROS) : 0);
    u32 scale = own[0];
    if constexpr (RUN == 16)
      scale = masked_and_set(rotate_right(scale, instruction % 2 * 8), 0x0FF00FF0, 0x70007000);
    if constexpr (FP4) {
      constexpr u32 PLACES = 0x81C081C0;
      operand[0] = word & PLACES;
      operand[1] = word << 4 & PLACES;
      operand[2] = rotate_right(word, 6) & PLACES;
      operand[3] = (word << 6 ^ word >> 2) & PLACES;
    } else {
      UNROLL for (int i = 0; i < 4; ++i) operand[i] = word >> i / 2 * 8 & 0x000F000F << i % 2 * 4;
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (ZEROS) operand[i] = subtract_pairs(operand[i], twice(own[1], i % 2));
      if constexpr (FP4 || ZEROS) {
        operand[i] = multiply_pairs(operand[i], twice(scale, i % 2));
      } else {
        // Eight times a scale is exact, so the sum is still rounded only once.
        const u32 offset = multiply_pairs(scale, 0x80808008);
        operand[i] = multiply_add_pairs(operand[i], twice(scale, i % 2), twice(offset, i % 2));
      }
    }
  }
};

// From a token's sums of a thread's two rows, to its outputs. A gated product has only the first.
DEVICE float2 conclude(const Product& product, float upper, float lower, const float2 (&notes)[2],
                       float factor) {
  upper = __fmaf_rn(upper, notes[0].x, GATED ? notes[0].y : factor * notes[0].y);
  lower = __fmaf_rn(lower, notes[1].x, GATED ? notes[1].y : factor * notes[1].y);
  if constexpr (!GATED) return {upper, lower};
  const float gate = at_most(upper, product.limit);
  const float up = -at_most(-at_most(lower, product.limit), product.limit);
  const float slope = __fmaf_rn(gate * gate, product.alpha * product.cubic, product.alpha);
  return {gate * sigmoid(gate * slope) * (up + product.up_offset) * factor};
}
