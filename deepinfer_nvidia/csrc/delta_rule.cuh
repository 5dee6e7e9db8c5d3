// The gated delta rule in two kernels. `kernels/delta_rule.py` has the equations, and its
// `find_spans` plans the step. The state's layout is that of the Triton kernels.
//
// `delta_solve.cu` does all that needs no state matrix, for all chunks at once. `delta_scan.cu`
// carries each head's matrix through its chunks, and normalises and gates the outputs.
//
// Constants: LAYERS, KEY_HEADS, GROUP, WIDTH (of the convolution), INPUT_RING and RING.
#pragma once

#include "ptx.cuh"

constexpr int CHUNK = 16, DIM = 128;
constexpr int HEADS = KEY_HEADS * GROUP;
constexpr int QUERIES = KEY_HEADS * DIM;
constexpr int CHANNELS = 2 * QUERIES + HEADS * DIM;

// A sequence's part of the step, in positions. Its matrices hold those before `base`, and will
// hold those before `after`. From `base` to `start` are old tokens, which lie in the rings.
struct alignas(16) Span {
  int row, to_token, start, end, base, after, to_chunk, unused;

  DEVICE i64 token(int position) const { return i64(position) + to_token; }
  DEVICE bool is_new(int position) const { return position >= start && position < end; }
  DEVICE bool keeps(int position) const { return is_new(position) && position >= end - RING; }
  DEVICE i64 slot(int position, u32 ring) const {
    return i64(row) * (LAYERS * ring) + u32(position) % ring;
  }
};

// What the scan needs of one chunk and one head.
struct Solution {
  // Each is [later token / 8][earlier token][later token % 8], in bfloat16.
  uint4 inverse[2][CHUNK], scores[2][CHUNK];
  // The decays from the chunk's start to each token, and from there to its end.
  float from_start[CHUNK], to_end[CHUNK];
  // Each token's log decay and strength.
  float2 rates[CHUNK];
};

struct Step {
  const u16 *queries, *keys, *values, *gates, *strengths, *steps;
  const float *taps, *log_rate, *step_bias, *gain;
  float4* matrices;
  u16 *input_ring, *mixed_ring;
  float2* rate_ring;
  const Span* spans;
  const int *owners, *live;
  u16* mixed;
  // The heads of a group share their keys, so none could write the ring if the others read it.
  u16* old_keys;
  Solution* solutions;
  u16* out;
  i64 key_stride, key_head_stride, value_stride, value_head_stride, step_stride, step_head_stride;
  int sequences;
  float eps;

  // Old queries are not needed again, so this ring begins with the keys.
  DEVICE u16* kept(const Span& span, int position) const {
    return mixed_ring + span.slot(position, RING) * (CHANNELS - QUERIES);
  }

  DEVICE u16* old_key(int sequence, const Span& span, int position) const {
    return old_keys + (i64(sequence) * RING + position - span.base) * QUERIES;
  }
};
