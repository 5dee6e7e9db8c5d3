// A block takes one chunk of one key head: it convolves the new tokens, and solves the chunk's
// equations for each value head. A warp has the queries, the keys or one head's values.
#include "delta_rule.cuh"

constexpr int PARTS = 2 + GROUP, QUERY = 0, KEY = 1, FIRST_VALUE = 2;
constexpr int LANE_CHANNELS = DIM / 32;
// With more, registers spill. With fewer, too few loads are in flight.
constexpr int RESIDENT_WARPS = 32;

struct Shared {
  // The padding puts eight rows into different banks.
  alignas(16) u16 tiles[PARTS][CHUNK][DIM + 8];
  // Of each query, and of each key, with each key.
  alignas(16) float products[2][CHUNK][CHUNK];
  float2 decays_and_strengths[GROUP][CHUNK];
};

struct alignas(16) Channels {
  float at[LANE_CHANNELS];

  DEVICE static Channels of(uint2 bits) {
    const float2 low = from_bfloat16_pair(bits.x), high = from_bfloat16_pair(bits.y);
    return {low.x, low.y, high.x, high.y};
  }

  DEVICE uint2 rounded() const {
    return {to_bfloat16_pair(at[0], at[1]), to_bfloat16_pair(at[2], at[3])};
  }
};

struct Solver {
  const Step& step;
  Shared& shared;
  const int sequence;
  const Span span;
  const int key_head = blockIdx.x % KEY_HEADS, part = warp_index(), lane = threadIdx.x % 32;

  DEVICE int channel() const {
    if (part < FIRST_VALUE) return part * QUERIES + key_head * DIM;
    return 2 * QUERIES + (key_head * GROUP + part - FIRST_VALUE) * DIM;
  }

  DEVICE i64 stride() const { return part < FIRST_VALUE ? step.key_stride : step.value_stride; }

  DEVICE const u16* new_input(int position) const {
    const u16* head = (part == QUERY ? step.queries : step.keys) + key_head * step.key_head_stride;
    if (part >= FIRST_VALUE)
      head = step.values + key_head * step.value_head_stride + (part - FIRST_VALUE) * DIM;
    return head + span.token(position) * stride();
  }

  DEVICE u16* kept_input(int position) const {
    return step.input_ring + span.slot(position, INPUT_RING) * CHANNELS + channel();
  }

  DEVICE uint2 input(int position) const {
    if (position < 0) return {};
    const u16* row = position < span.start ? kept_input(position) : new_input(position);
    return reinterpret_cast<const uint2*>(row)[lane];
  }

  DEVICE float2 rates(int position, int member) const {
    const int head = key_head * GROUP + member;
    if (position >= span.end) return {};
    if (position < span.start) return step.rate_ring[span.slot(position, RING) * HEADS + head];
    const i64 at =
        span.token(position) * step.step_stride + key_head * step.step_head_stride + member;
    const float x = from_bfloat16(step.steps[at]) + step.step_bias[head];
    const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    const float strength = reciprocal(1 + expf(-from_bfloat16(step.strengths[at])));
    return {-expf(step.log_rate[head]) * softplus, strength};
  }

  // The tile's rows from `low` to `high` are new. Each is replaced by its result.
  DEVICE void convolve(int first, int low, int high, const Channels (&taps)[WIDTH],
                       const uint2 (&before)[WIDTH - 1]) const {
    Channels window[WIDTH];
    UNROLL for (int tap = 1; tap < WIDTH; ++tap) window[tap] = Channels::of(before[tap - 1]);
    await_copies();
    __syncwarp();
    u16* mixed = step.mixed + span.token(first + low) * CHANNELS + channel();
    _Pragma("unroll 4") for (int index = low; index < high; ++index, mixed += CHANNELS) {
      uint2& own = reinterpret_cast<uint2*>(shared.tiles[part][index])[lane];
      UNROLL for (int tap = 1; tap < WIDTH; ++tap) window[tap - 1] = window[tap];
      window[WIDTH - 1] = Channels::of(own);
      Channels x = {};
      float squares = 0;
      UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
        UNROLL for (int tap = 0; tap < WIDTH; ++tap)
          x.at[i] = fmaf(window[tap].at[i], taps[tap].at[i], x.at[i]);
        x.at[i] = swiglu(x.at[i], 1);
      }
      if (part < FIRST_VALUE) {
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) squares = fmaf(x.at[i], x.at[i], squares);
        UNROLL for (int apart = 1; apart < 32; apart *= 2)
          squares += __shfl_xor_sync(ALL_LANES, squares, apart);
        const float scale = inverse_root((squares + 1e-6f) * (part == QUERY ? DIM : 1));
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) x.at[i] *= scale;
      }
      reinterpret_cast<uint2*>(mixed)[lane] = own = x.rounded();
    }
  }

  DEVICE void multiply_with_keys() const {
    const u32 left = shared_address(&shared.tiles[part][lane % 16][lane / 16 * 8]);
    const u32 right = shared_address(&shared.tiles[KEY][lane / 16 * 8 + lane % 8][lane & 8]);
    float sums[8] = {};
    UNROLL for (int column = 0; column < DIM; column += 16) {
      u32 a[4], b[4];
      load_fragment(a, left + 2 * column), load_fragment(b, right + 2 * column);
      multiply_squares(sums, a, b);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      float& pair = shared.products[part][i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2];
      reinterpret_cast<float2&>(pair) = {sums[2 * i], sums[2 * i + 1]};
    }
  }

  // A thread finds the column of one earlier token. The equations are solved without their decays,
  // which then multiply the inverse. Rows from `live` on were never loaded.
  DEVICE void solve(Solution& solution, int member, int earlier, int live, float2 rates) const {
    float plain[CHUNK], inverse[8], scores[8], between = 0, from_start = 1;
    UNROLL for (int later = 0; later < CHUNK; ++later) {
      const float2 token = shared.decays_and_strengths[member][later];
      float recalled = 0;
      UNROLL for (int i = 0; i < later; ++i)
        recalled = fmaf(shared.products[KEY][later][i], plain[i], recalled);
      const bool follows = later >= earlier && later < live;
      plain[later] = !follows ? 0 : later == earlier ? 1 : -token.y * recalled;
      between = later == earlier ? 1 : between * token.x;
      if (later <= earlier) from_start *= token.x;
      inverse[later % 8] = plain[later] * between * rates.y;
      scores[later % 8] = follows ? shared.products[QUERY][later][earlier] * between : 0;
      if (later % 8 == 7) {
        solution.inverse[later / 8][earlier] = to_bfloat16_unit(inverse);
        solution.scores[later / 8][earlier] = to_bfloat16_unit(scores);
      }
    }
    solution.from_start[earlier] = from_start, solution.to_end[earlier] = between;
    solution.rates[earlier] = rates;
  }

  DEVICE void run(int chunk) const {
    const int first = chunk * CHUNK, high = min(span.end - first, CHUNK);
    const int low = min(max(span.start - first, 0), CHUNK);
    // Half a warp moves a row.
    const int column = lane % 16 * 8, key = key_head * DIM + column;
    const u16* inputs = new_input(first) + column;
    ROLLED for (int index = low + lane / 16; index < high; index += 2)
      begin_copy(shared_address(&shared.tiles[part][index][column]), inputs + index * stride());
    const int old = part == KEY ? low : 0;
    ROLLED for (int index = lane / 16; index < old; index += 2)
      begin_copy(shared_address(&shared.tiles[KEY][index][column]),
                 step.kept(span, first + index) + key);
    Channels taps[WIDTH];
    UNROLL for (int tap = 0; tap < WIDTH; ++tap)
      taps[tap] = reinterpret_cast<const Channels*>(step.taps + tap * CHANNELS + channel())[lane];
    uint2 before[WIDTH - 1] = {};
    if (low < high)
      UNROLL for (int tap = 0; tap < WIDTH - 1; ++tap)
        before[tap] = input(first + low - (WIDTH - 1) + tap);

    // The values' warps have no norm to compute, and so take the equations.
    const int solver = threadIdx.x - 32 * FIRST_VALUE, member = solver / CHUNK;
    const bool solves = solver >= 0 && member < GROUP;
    float2 own_rates;
    if (solves) {
      own_rates = rates(first + solver % CHUNK, member);
      shared.decays_and_strengths[member][solver % CHUNK] = {expf(own_rates.x), own_rates.y};
    }
    convolve(first, low, high, taps, before);
    ROLLED for (int index = lane / 16; index < old; index += 2)
      reinterpret_cast<uint4&>(step.old_key(sequence, span, first + index)[key]) =
          reinterpret_cast<uint4&>(shared.tiles[KEY][index][column]);

    __syncthreads();
    if (part < FIRST_VALUE) multiply_with_keys();
    __syncthreads();
    if (solves) {
      const i64 at = i64(chunk + span.to_chunk) * HEADS + key_head * GROUP + member;
      solve(step.solutions[at], member, solver % CHUNK, high, own_rates);
    }
  }

  DEVICE void keep_inputs() const {
    const int first = max(span.start, span.end - INPUT_RING);
    ROLLED for (int position = first; position < span.end; ++position)
      reinterpret_cast<uint2*>(kept_input(position))[lane] = input(position);
  }
};

extern "C" __global__ void __launch_bounds__(32 * PARTS, RESIDENT_WARPS / PARTS)
    delta_solve(const __grid_constant__ Step step) {
  __shared__ Shared shared;
  await_inputs();
  let_next_kernel_start();
  const int index = blockIdx.x / KEY_HEADS, sequence = step.owners[index];
  if (sequence >= step.sequences) return;
  const Solver solver{step, shared, sequence, step.spans[sequence]};
  const Span& span = solver.span;

  // One block takes all the chunks that read the rings, and can then write the inputs' ring.
  const int last_reader = (min(span.start + WIDTH - 1, span.end) - 1) / CHUNK;
  int chunk = index - span.to_chunk;
  const bool leads = chunk == span.base / CHUNK;
  if (!leads && chunk <= last_reader) return;
  for (;; __syncthreads()) {
    solver.run(chunk);
    if (++chunk > last_reader) break;
  }
  if (leads) solver.keep_inputs();
}
