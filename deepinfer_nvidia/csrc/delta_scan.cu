// A block takes heads of sequences in turn. Of its four groups of warps, one loads chunks and
// matrices ahead, two each hold 64 rows of the matrix in registers, and one finishes the outputs.
//
// Tokens are the products' columns, so that each result is the next one's left operand, and no warp
// needs another's.
#include "delta_rule.cuh"
#include "wgmma.cuh"

constexpr int STAGES = 5, MATRIX_STAGES = 2;
constexpr int GROUP_THREADS = 128, HOLDERS = 8, FINISHERS = 4;
constexpr int MATRIX_UNITS = DIM * DIM / 4, HELD_UNITS = MATRIX_UNITS / (32 * HOLDERS);

// Two chunks' worth of swizzled rows, in two halves of 64 channels and units of 16 bytes.
struct Tile {
  uint4 units[2][2 * CHUNK][8];

  DEVICE uint4& at(int half, int row, int unit) { return units[half][row][unit ^ row % 8]; }
};

struct Shared {
  Tile keys_and_queries[STAGES];
  // The outputs take the place of the values.
  Tile values_and_gates[STAGES];
  float4 matrices[MATRIX_STAGES][MATRIX_UNITS];
  Solution solutions[STAGES];
  u64 chunk_barriers[STAGES][2], matrix_barriers[MATRIX_STAGES][2], computed[STAGES];
};

static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Solution) == SOLUTION_BYTES);

struct Role {
  const Step& step;
  Shared& shared;
  Ring chunks{shared_address(shared.chunk_barriers), STAGES};
  Ring matrices{shared_address(shared.matrix_barriers), MATRIX_STAGES};

  DEVICE u32 computed() const { return shared_address(&shared.computed[chunks.stage]); }

  DEVICE float4* stored_matrix(const Span& span, int head) const {
    return step.matrices + (i64(span.row) * (LAYERS * HEADS) + head) * MATRIX_UNITS;
  }

  // Prompts come last in a batch, and take longest. A load is slow behind those of the matrices,
  // so each span is fetched a turn ahead.
  template <class Work>
  DEVICE void for_each_head(Work work) const {
    int item = *step.live * HEADS - 1 - blockIdx.x;
    Span next = step.spans[max(item, 0) / HEADS];
    while (item >= 0) {
      const Span span = next;
      const int sequence = item / HEADS, head = item % HEADS;
      item -= gridDim.x;
      next = step.spans[max(item, 0) / HEADS];
      work(sequence, span, head);
    }
  }
};

// Eight threads take a token, each with one unit of either half.
struct Loader : Role {
  const int thread = threadIdx.x % GROUP_THREADS, index = thread / 8, unit = thread % 8;

  DEVICE void load_row(Tile& tile, int row, const u16* from, bool wanted) const {
    UNROLL for (int half = 0; half < 2; ++half)
      begin_copy_or_zero(shared_address(&tile.at(half, row, unit)), from + 64 * half + 8 * unit,
                         wanted);
  }

  DEVICE void load_chunk(int sequence, const Span& span, int head, int first) {
    const int position = first + index, key = head / GROUP * DIM, value = QUERIES + head * DIM;
    const bool old = position < span.start, seen = position < span.end;
    const u16* mixed = step.mixed + span.token(position) * CHANNELS;
    const u16* keys = old ? step.old_key(sequence, span, position) : mixed + QUERIES;
    const u16* values = old ? step.kept(span, position) : mixed + QUERIES;
    const u16* gates = step.gates + span.token(position) * step.value_stride +
                       head / GROUP * step.value_head_stride + head % GROUP * DIM;
    const Solution* solution = step.solutions + i64(first / CHUNK + span.to_chunk) * HEADS + head;

    chunks.await_emptied();
    load_row(shared.keys_and_queries[chunks.stage], index, keys + key, seen);
    load_row(shared.keys_and_queries[chunks.stage], CHUNK + index, mixed + key, seen && !old);
    load_row(shared.values_and_gates[chunks.stage], index, values + value, seen);
    load_row(shared.values_and_gates[chunks.stage], CHUNK + index, gates, seen && !old);
    if (16 * thread < sizeof(Solution))
      begin_copy(shared_address(&shared.solutions[chunks.stage]) + 16 * thread,
                 reinterpret_cast<const uint4*>(solution) + thread);
    arrive_after_copies(chunks.filled(chunks.stage));
    chunks.advance();
  }

  DEVICE void run() {
    for_each_head([&](int sequence, const Span& span, int head) {
      if (span.base) {
        matrices.await_emptied();
        if (thread == 0) {
          const u32 filled = matrices.filled(matrices.stage), bytes = 16 * MATRIX_UNITS;
          arrive_and_expect(filled, bytes);
          load_bytes(shared_address(shared.matrices[matrices.stage]), filled,
                     stored_matrix(span, head), bytes);
        }
        matrices.advance();
      }
      // Spans and matrices are older than what `delta_solve` waited for before it let this start.
      await_inputs();
      for (int first = span.base; first < span.end; first += CHUNK)
        load_chunk(sequence, span, head, first);
    });
    await_copies();
  }
};

struct Holder : Role {
  const int warp = warp_index(), half = warp / 4, lane = threadIdx.x % 32;
  // The row that this lane gives when its warp moves 16 channels of a chunk.
  const int index = lane / 16 * 8 + lane % 8, unit = warp % 4 * 2 + lane / 8 % 2;
  // A matrix is stored in the order of these registers.
  const int first_unit = half * MATRIX_UNITS / 2 + threadIdx.x % GROUP_THREADS;
  float state[4 * HELD_UNITS];

  DEVICE void load_matrix() {
    matrices.await_filled();
    UNROLL for (int i = 0; i < HELD_UNITS; ++i) {
      const float4 x = shared.matrices[matrices.stage][first_unit + i * GROUP_THREADS];
      state[4 * i] = x.x, state[4 * i + 1] = x.y, state[4 * i + 2] = x.z, state[4 * i + 3] = x.w;
    }
    publish_to_tma();  // Or the next matrix could overtake these reads.
    __syncwarp();
    if (lane == 0) arrive(matrices.emptied(matrices.stage));
    matrices.advance();
  }

  DEVICE void store_matrix(float4* stored) const {
    UNROLL for (int i = 0; i < HELD_UNITS; ++i)
      stored[first_unit + i * GROUP_THREADS] = {state[4 * i], state[4 * i + 1], state[4 * i + 2],
                                                state[4 * i + 3]};
  }

  // The tokens that these displace lie in this chunk or an earlier one, and so have been loaded.
  DEVICE void keep(const Span& span, int head, int position) const {
    u16* kept = step.kept(span, position) + 64 * half + 8 * unit;
    *reinterpret_cast<uint4*>(kept + QUERIES + head * DIM) =
        shared.values_and_gates[chunks.stage].at(half, index, unit);
    if (head % GROUP == 0)
      *reinterpret_cast<uint4*>(kept + head / GROUP * DIM) =
          shared.keys_and_queries[chunks.stage].at(half, index, unit);
    if (half == 0 && unit == 0)
      step.rate_ring[span.slot(position, RING) * HEADS + head] =
          shared.solutions[chunks.stage].rates[index];
  }

  // Registers 2i and 2i + 1 of a square are two neighbouring tokens. Return their decays.
  DEVICE float2 of_pair(const float (&decays)[CHUNK], int i) const {
    return reinterpret_cast<const float2*>(decays)[i / 2 * 4 + lane % 4];
  }

  DEVICE void fold_chunk() {
    constexpr int HALF_BYTES = sizeof(Tile) / 2;
    const u32 keys = shared_address(&shared.keys_and_queries[chunks.stage]);
    const u32 own = shared_address(&shared.values_and_gates[chunks.stage].at(half, index, unit));
    const Solution& solution = shared.solutions[chunks.stage];

    u32 rounded[DIM / 4];
    UNROLL for (int i = 0; i < DIM / 4; ++i)
      rounded[i] = to_bfloat16_pair(state[2 * i], state[2 * i + 1]);
    float recalled[16];  // By the keys, and then by the queries.
    pin(rounded);
    begin_products();
    UNROLL for (int i = 0; i < DIM / 16; ++i)
      multiply_registers<false>(recalled, rounded + 4 * i,
                                describe_tile(keys) + (i / 4 * HALF_BYTES + i % 4 * 32) / 16, i);
    commit_products();

    u32 square[4], inverse[4], scores[4];
    load_transposed(square, own);
    load_transposed(inverse, shared_address(solution.inverse) + 16 * lane);
    load_transposed(scores, shared_address(solution.scores) + 16 * lane);
    const float2 from_start[] = {of_pair(solution.from_start, 0), of_pair(solution.from_start, 2)};
    const float2 to_end[] = {of_pair(solution.to_end, 0), of_pair(solution.to_end, 2)};
    const float whole = solution.from_start[CHUNK - 1];
    UNROLL for (int i = 0; i < 4 * HELD_UNITS; ++i) state[i] *= whole;
    pin(state);
    await_products<0>();
    pin(recalled), pin(rounded);

    float written[8] = {}, outputs[8];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 values = from_bfloat16_pair(square[i]), decays = from_start[i / 2];
      square[i] = to_bfloat16_pair(fmaf(-recalled[2 * i], decays.x, values.x),
                                   fmaf(-recalled[2 * i + 1], decays.y, values.y));
      outputs[2 * i] = recalled[8 + 2 * i] * decays.x;
      outputs[2 * i + 1] = recalled[9 + 2 * i] * decays.y;
    }
    multiply_squares(written, square, inverse);
    u32 lasting[4];
    UNROLL for (int i = 0; i < 4; ++i)
      lasting[i] = to_bfloat16_pair(written[2 * i] * to_end[i / 2].x,
                                    written[2 * i + 1] * to_end[i / 2].y);
    pin(lasting);
    begin_products();
    multiply_registers<true>(state, lasting, describe_tile(keys, HALF_BYTES), true);
    commit_products();

    UNROLL for (int i = 0; i < 4; ++i)
      square[i] = to_bfloat16_pair(written[2 * i], written[2 * i + 1]);
    multiply_squares(outputs, square, scores);
    UNROLL for (int i = 0; i < 4; ++i)
      square[i] = to_bfloat16_pair(outputs[2 * i], outputs[2 * i + 1]);
    store_transposed(own, square);
    await_products<0>();
    pin(state), pin(lasting);
  }

  DEVICE void run() {
    for_each_head([&](int, const Span& span, int head) {
      if (span.base) load_matrix();
      else UNROLL for (int i = 0; i < 4 * HELD_UNITS; ++i) state[i] = 0;
      for (int first = span.base; first < span.end; first += CHUNK) {
        chunks.await_filled();
        publish_to_tma();
        if (span.keeps(first + index)) keep(span, head, first + index);
        fold_chunk();
        __syncwarp();
        if (lane == 0) arrive(computed());
        chunks.advance();
        if (first + CHUNK == span.after) store_matrix(stored_matrix(span, head));
      }
    });
  }
};

// Its threads have the loader's places.
struct Finisher : Role {
  const int thread = threadIdx.x % GROUP_THREADS, index = thread / 8, unit = thread % 8;
  float gains[16];

  DEVICE void read_row(int row, float (&x)[16]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const uint4 bits = shared.values_and_gates[chunks.stage].at(half, row, unit);
      const u32 pairs[] = {bits.x, bits.y, bits.z, bits.w};
      UNROLL for (int i = 0; i < 4; ++i) {
        const float2 pair = from_bfloat16_pair(pairs[i]);
        x[8 * half + 2 * i] = pair.x, x[8 * half + 2 * i + 1] = pair.y;
      }
    }
  }

  DEVICE void finish_chunk(const Span& span, int head, int position) {
    float x[16], gates[16], squares = 0;
    await_phase(computed(), chunks.parity);
    read_row(index, x), read_row(CHUNK + index, gates);
    UNROLL for (int i = 0; i < 16; ++i) squares = fmaf(x[i], x[i], squares);
    UNROLL for (int apart = 1; apart < 8; apart *= 2)
      squares += __shfl_xor_sync(ALL_LANES, squares, apart);
    pin(x), pin(gates);
    __syncwarp();
    if (thread % 32 == 0) arrive(chunks.emptied(chunks.stage));
    chunks.advance();

    if (!span.is_new(position)) return;
    const float scale = inverse_root(squares / DIM + step.eps);
    UNROLL for (int i = 0; i < 16; ++i) x[i] = swiglu(gates[i], x[i] * scale * gains[i]);
    uint4* out = reinterpret_cast<uint4*>(step.out + (span.token(position) * HEADS + head) * DIM);
    out[unit] = to_bfloat16_unit(x), out[8 + unit] = to_bfloat16_unit(x + 8);
  }

  DEVICE void run() {
    UNROLL for (int i = 0; i < 16; ++i) gains[i] = step.gain[i / 8 * 64 + 8 * unit + i % 8];
    for_each_head([&](int, const Span& span, int head) {
      for (int first = span.base; first < span.end; first += CHUNK)
        finish_chunk(span, head, first + index);
    });
  }
};

extern "C" __global__ void __launch_bounds__(4 * GROUP_THREADS, 1)
    delta_scan(const __grid_constant__ Step step) {
  extern __shared__ __align__(1024) u8 memory[];
  const Role role{step, *reinterpret_cast<Shared*>(memory)};
  if (threadIdx.x < STAGES)
    init_barrier(shared_address(role.shared.computed + threadIdx.x), HOLDERS);
  role.chunks.init(FINISHERS, GROUP_THREADS);
  role.matrices.init(HOLDERS);
  __syncthreads();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < HOLDERS) {
    take_registers<176>();
    Holder{role}.run();
  } else if (warp < HOLDERS + FINISHERS) {
    give_registers<88>();
    Finisher{role}.run();
  } else {
    give_registers<72>();
    Loader{role}.run();
    await_inputs();  // Whatever waits for this kernel has then waited for the last one too.
  }
}
