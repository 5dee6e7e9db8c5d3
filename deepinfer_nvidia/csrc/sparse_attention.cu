// DeepSeek-V4.1's attention, at 64 heads of 512 channels of which the last 64 are rotated.
//
// Both products are formed transposed, so that entries are their left operand, which tensor cores
// take from registers. Entries then stay packed in shared memory, and a block can take as few as 16
// heads, with the same bits. The caller defines HEADS, DEPTH and SHARED_BYTES.
//
// In a round, each of two groups of warps scores and weighs one tile of entries, and then mixes
// half the channels of both. In a third group, two warps load entries and two load queries.
//
// The previous kernel writes the window's newest entries, and has waited for all else that is read
// here. So the selected entries come first, and only the window waits.

#include "fp8_codes.cuh"
#include "sparse_attention.cuh"
#include "wgmma.cuh"

constexpr int SUMS = HEADS / 2, OWN_HEADS = HEADS / 4;
// Unpacked values are 2 ** -32 of the true ones.
constexpr float GROW = 0x1p32f;
constexpr float SCALE = 0.04419417382415922f * LOG2_E * GROW;
// Values are mixed in float16, so that rounding their weights adds next to no error. They are then
// 2 ** -7 of the true ones, which is exact for the selected, and within 2 ** -18 for the window.
constexpr float GROW_MIXED = 0x1p7f;
// A head's peak starts as its sink, and rises only once a weight passes 2 ** 15, so the mixed values
// seldom need rescaling. A weight too small for float16 errs by 2 ** -25 of the sum at most.
constexpr u32 MAX_WEIGHT_BITS = (15 + 15) << 10;
// The next product takes the result in rows of eight heads.
constexpr int ROWS = HEADS / 8, ROW_CODES = 8 * WIDTH;

// `packing.unpack`, less the product with the scale. Each half of a word is treated alike.
struct Pairs {
  u32 of[4];

  DEVICE static Pairs from_fp4(u32 word) {
    constexpr u32 FIELDS = 0x81C081C0;
    return {word & FIELDS, word << 3 & FIELDS, (word & 0x20072007) * 68 & FIELDS,
            word >> 3 & 0x01C001C0 | word << 1 & 0x80008000};
  }

  DEVICE static Pairs from_fp8(u32 first, u32 second) {
    auto other = [](u32 word) { return word << 4 & 0x80F080F0 | word >> 4 & 0x07000700; };
    return {first & 0x87F087F0, other(first), second & 0x87F087F0, other(second)};
  }
};

// The same pairs in float16, whose sizes lie three bits nearer to the sign.
struct Float16Pairs {
  u32 of[4];

  // The compiler would mask each part by itself.
  DEVICE static u32 blend(u32 where_set, u32 elsewhere, u32 mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(where_set) : "r"(elsewhere), "r"(mask));
    return where_set;
  }

  DEVICE static Float16Pairs from_fp4(u32 word) {
    constexpr u32 FIELDS = 0x8E008E00;
    const u32 moved = blend(word, word << 3, 0xF000F000);
    return {moved & FIELDS, moved << 3 & FIELDS, (moved & 0x20382038) * 68 & FIELDS,
            blend(word << 1, word, 0x80008000) & FIELDS};
  }

  DEVICE static Float16Pairs from_fp8(u32 first, u32 second) {
    auto join = [](u32 sign, u32 size) { return blend(sign, size, 0x80008000) & 0xBF80BF80; };
    auto one = [&](u32 word) { return join(word, word << 3); };
    auto other = [&](u32 word) { return join(word << 4, blend(word >> 1, word << 7, 0x38003800)); };
    return {one(first), other(first), one(second), other(second)};
  }
};

// Return the factors of bytes `odd` and `odd + 2` of a word of scales.
template <bool WINDOW>
DEVICE u32 factors_of(u32 scales, int odd) {
  if constexpr (WINDOW) return (odd ? scales >> 1 : scales << 7) & 0x7F807F80;
  constexpr u32 ROOT = (127 + (120 + 126 - 32) / 2) * 0x00800080;
  return multiply_pairs(multiply_pairs((odd ? scales >> 4 : scales << 4) & 0x07F007F0, ROOT), ROOT);
}

// From the factors of `Pairs` to those of `Float16Pairs`. Both formats need the same.
DEVICE u32 float16_factors(u32 factors) {
  const auto [low, high] = from_bfloat16_pair(multiply_pairs(factors, (127 - 87) * 0x00800080));
  return to_float16_pair(low, high);
}

// A *turn* unpacks the operands of two products. Those of DEPTH turns are in flight.
struct Operands {
  u32 turns[DEPTH][8];

  DEVICE u32* take(int turn) {
    if (turn >= DEPTH) await_products<DEPTH - 1>(), pin(turns[turn % DEPTH]);
    return turns[turn % DEPTH];
  }

  // `multiply` is given the turn, which of its two products, and the operand.
  template <class Multiply>
  DEVICE void give(int turn, Multiply multiply) {
    pin(turns[turn % DEPTH]);
    begin_products();
    UNROLL for (int i = 2 * turn; i < 2 * (turn + 1); ++i)
      multiply(i / 2, i % 2, turns[i / 2 % DEPTH] + i % 2 * 4);
    commit_products();
  }

  DEVICE void finish() {
    await_products<0>();
    UNROLL for (auto& turn : turns) pin(turn);
  }
};

// In a product's result, item i of a thread is of its row i / 2 % 2, and of its own head
// i / 4 * 2 + i % 2.
DEVICE int item_of(int own, int row) { return own / 2 * 4 + 2 * row + own % 2; }
DEVICE int head_of(int own) { return own / 2 * 8 + lane() % 4 * 2 + own % 2; }
DEVICE void sync_warps() { sync_threads(1, 32 * WARPS); }

DEVICE u32 weights_of(float first, float second, float2 peaks) {
  return to_float16_pair(power_of_two(fmaf(first, SCALE, -peaks.x)),
                         power_of_two(fmaf(second, SCALE, -peaks.y)));
}

struct Attender {
  const Attention& call;
  Memory& memory;
  int warp;
  Ring stages = memory.stage_ring(), queries = memory.query_ring(), mixing = memory.weight_ring();
  int held[2][2];  // The stages of the round's tiles.
  // A warp mixes two neighbouring pieces of each quarter of the channels. Lanes 8q to 8q + 3 have
  // quarter q's even channels, and the next four its odd ones. Pair p of piece b is row p % 2 of
  // part 2b + p / 2.
  float mixed[4][SUMS];

  // A thread has two neighbouring pieces of every eight, in each quarter of two entries' channels.
  template <bool WINDOW>
  DEVICE void score(float (&logits)[SUMS]) {
    const u32 quad = lane() % 4, first = (warp % 4 * 16 + lane() / 4) * PITCH;
    auto codes_of = [&](int half, int row) {
      return memory.stages[warp < 4 ? held[0][half] : held[1][half]] + first + 8 * row * PITCH;
    };
    auto read = [&](int turn, int row) {
      const int piece = turn / 8 * 8 + 2 * quad + turn / 4 % 2;
      return reinterpret_cast<const uint4*>(codes_of(WINDOW ? turn / 2 % 2 : 0, row))[piece];
    };
    constexpr int PER_READ = WINDOW ? 2 : 4;
    uint4 codes[2], next[2] = {read(0, 0), read(0, 1)};
    u32 factors[2][4];
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32* scales = reinterpret_cast<const u32*>(codes_of(0, i / 4) + CODE_BYTES);
      factors[i / 4][i % 4] = factors_of<WINDOW>(scales[((i & 2) * 2 + quad) >> WINDOW], i % 2);
    }

    Operands operands;
    const u64 tiles = describe_tile(shared_address(memory.queries));
    UNROLL for (int turn = 0; turn < 16; ++turn) {
      const int quarter = turn % 4;
      if (turn % PER_READ == 0) codes[0] = next[0], codes[1] = next[1];
      if (turn % PER_READ == PER_READ - 2 && turn < 14)
        next[0] = read(turn + 2, 0), next[1] = read(turn + 2, 1);
      u32* own = operands.take(turn);
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32 words[4] = {codes[row].x, codes[row].y, codes[row].z, codes[row].w};
        const Pairs pairs = WINDOW ? Pairs::from_fp8(words[turn % 2 * 2], words[turn % 2 * 2 + 1])
                                   : Pairs::from_fp4(words[quarter]);
        const u32 factor = twice(factors[row][turn / 8 * 2 + quarter % 2], quarter / 2);
        UNROLL for (int i = 0; i < 4; ++i) own[2 * i + row] = multiply_pairs(pairs.of[i], factor);
      }
      operands.give(turn, [&](int turn, int i, const u32* entries) {
        const int line = turn % 4 * 2 + turn / 8, offset = turn / 4 % 2 * 64 + 32 * i;
        const u64 tile = move_tile(tiles, line * HEADS * ROW_BYTES + offset);
        multiply_registers<false>(logits, entries, tile, turn || i);
      });
    }

    mixing.await_emptied();
    const u32 line = shared_address(memory.factors[warp / 4][lane()]) + warp % 4 * 32;
    UNROLL for (int row = 0; row < 2; ++row) {
      u32 converted[4];
      UNROLL for (int i = 0; i < 4; ++i) converted[i] = float16_factors(factors[row][i]);
      store_transposed(line + 16 * row, converted);
    }
    operands.finish();
    pin(logits);
    if (__any_sync(ALL_LANES, !factors[0][0] || !factors[1][0])) {
      UNROLL for (int i = 0; i < SUMS; ++i)
        if (!factors[i / 2 % 2][0]) logits[i] = __int_as_float(0xFF800000);
    }
  }

  DEVICE float& mass_of(int own, int thread) const {
    return (&memory.masses[own / 4][thread].x)[own % 4];
  }

  // Only a head's own logits decide on its peak, so its bits are the same beside any other heads.
  DEVICE void raise_peaks(const float (&logits)[SUMS]) {
    UNROLL for (int own = 0; own < OWN_HEADS; ++own) {
      float top = fmaxf(logits[item_of(own, 0)], logits[item_of(own, 1)]);
      UNROLL for (int distance = 4; distance < 32; distance *= 2)
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
      if (lane() < 4) memory.tops[warp][head_of(own)] = top;
    }
    sync_warps();
    if (const int head = threadIdx.x; head < HEADS) {
      float top = memory.tops[0][head];
      UNROLL for (int each = 1; each < WARPS; ++each) top = fmaxf(top, memory.tops[each][head]);
      const float peak = memory.peaks[head];
      const bool rises = u16(weights_of(top, top, {peak, peak})) > MAX_WEIGHT_BITS;
      if (rises) memory.peaks[head] = top * SCALE;
      memory.by_head[head] = rises ? power_of_two(peak - top * SCALE) : 1;
    }
    sync_warps();
    UNROLL for (int own = 0; own < OWN_HEADS; ++own) {
      const float decay = memory.by_head[head_of(own)];
      mass_of(own, threadIdx.x) *= decay;
      UNROLL for (int i = 0; i < 8; ++i) mixed[i / 2][item_of(own, i % 2)] *= decay;
    }
  }

  DEVICE void weigh(const float (&logits)[SUMS]) {
    const u32 lines = shared_address(memory.weights[warp / 4]) +
                      (lane() / 16 * 8 + lane() % 8) * ROW_BYTES +
                      ((warp % 4 * 2 + lane() / 8 % 2) ^ lane() % 8) * 16;
    u32 weights[SUMS / 2];
    auto publish = [&] {
      UNROLL for (int i = 0; i < SUMS; i += 2) {
        const float2 peaks = *reinterpret_cast<const float2*>(memory.peaks + head_of(i / 4 * 2));
        weights[i / 2] = weights_of(logits[i], logits[i + 1], peaks);
      }
      UNROLL for (int i = 0; i < HEADS / 16; ++i)
        store_transposed(lines + 16 * i * ROW_BYTES, weights + 4 * i);
      publish_to_tma();
    };
    publish();
    u32 top = 0;  // The bits of both types are in the order of their values.
    UNROLL for (const u32 pair : weights) top = larger_pairs(top, pair);
    if (any_thread(1, 32 * WARPS, larger_half(top) > MAX_WEIGHT_BITS))
      raise_peaks(logits), publish(), sync_warps();

    // The mass is of the rounded weights, so that their errors cancel where one entry dominates.
    UNROLL for (int i = 0; i < HEADS / 16; ++i) {
      auto pair = [&](int which) -> float2 {
        return {from_float16(weights[4 * i + which]), from_float16(weights[4 * i + which] >> 16)};
      };
      float4& mass = memory.masses[i][threadIdx.x];
      mass = {mass.x + pair(0).x + pair(1).x, mass.y + pair(0).y + pair(1).y,
              mass.z + pair(2).x + pair(3).x, mass.w + pair(2).y + pair(3).y};
    }
  }

  // Each word that is read has the same channels of two neighbouring entries.
  template <bool WINDOW>
  DEVICE void read_values(u32 (&words)[4], int turn) const {
    const int tile = turn / 8, piece = 2 * warp + turn % 2, first = turn % 8 / 2 * 16;
    if constexpr (WINDOW) {
      const u8* stage = memory.stages[lane() < 16 ? held[tile][0] : held[tile][1]];
      UNROLL for (int i = 0; i < 2; ++i) {
        const u8* codes =
            stage + (first + 8 * i + lane() % 4 * 2) * PITCH + 16 * piece + (lane() & 8);
        const uint2 even = *reinterpret_cast<const uint2*>(codes);
        const uint2 odd = *reinterpret_cast<const uint2*>(codes + PITCH);
        const u32 halves = lane() & 4 ? 0x7632 : 0x5410;
        words[2 * i] = pick_bytes(even.x, odd.x, halves);
        words[2 * i + 1] = pick_bytes(even.y, odd.y, halves);
      }
    } else {
      const u32 stage = shared_address(memory.stages[held[tile][0]]);
      load_transposed(words, stage + (first + lane() % 16) * PITCH + 16 * (piece + lane() / 16));
    }
  }

  template <bool WINDOW>
  DEVICE void mix() {
    const int quarter = lane() % 8 / 2;
    const int run = warp / 4 * 16 + quarter % 2 * 8 + warp % 4 * 2 + quarter / 2;
    const u32 line = shared_address(memory.factors[0][run]) + lane() / 8 * 16;
    const u64 weights = describe_tile(shared_address(memory.weights));
    u32 words[2][4], factors[2][4];
    constexpr int PER_READ = WINDOW ? 1 : 2;
    auto read_ahead = [&](int turn) {
      if (turn % PER_READ == 0) read_values<WINDOW>(words[turn / PER_READ % 2], turn);
      if (turn % 4 == 0)
        load_fragment(factors[turn / 4 % 2],
                      line + turn / 8 * sizeof(memory.factors[0]) + turn % 8 * 16);
    };

    Operands operands;
    UNROLL for (auto& part : mixed) pin(part);
    read_ahead(0);
    UNROLL for (int turn = 0; turn < 16; ++turn) {
      if (turn < 15) read_ahead(turn + 1);
      const u32* read = words[turn / PER_READ % 2];
      u32* own = operands.take(turn);
      UNROLL for (int i = 0; i < 2; ++i) {
        const auto pairs = WINDOW ? Float16Pairs::from_fp8(read[2 * i], read[2 * i + 1])
                                  : Float16Pairs::from_fp4(read[turn % 2 * 2 + i]);
        const u32 factor = factors[turn / 4 % 2][(turn & 2) + i];
        UNROLL for (int p = 0; p < 4; ++p)
          own[p / 2 * 4 + 2 * i + p % 2] = multiply_float16_pairs(pairs.of[p], factor);
      }
      operands.give(turn, [&](int turn, int i, const u32* values) {
        const u64 tile = move_tile(weights, turn / 8 * HEADS * ROW_BYTES + turn % 8 / 2 * 32);
        multiply_float16(mixed[turn % 2 * 2 + i], values, tile, true);
      });
    }
    operands.finish();
    UNROLL for (auto& part : mixed) pin(part);
  }

  template <bool WINDOW>
  DEVICE void release(int tile) const {
    UNROLL for (int half = 0; half < 1 + WINDOW; ++half)
      arrive_as_warp(stages.emptied(held[tile][half]));
  }

  // A token's last tile is not released, since its result leaves through those stages.
  template <bool WINDOW>
  DEVICE void do_round(bool is_last) {
    UNROLL for (int i = 0; i < 2 << WINDOW; ++i, stages.advance()) {
      if (i >> WINDOW == warp / 4) stages.await_filled();
      held[i >> WINDOW][i & WINDOW] = stages.stage;
    }
    float logits[SUMS];
    score<WINDOW>(logits);
    if (is_last) arrive_as_warp(queries.emptied(0));
    weigh(logits);
    mix<WINDOW>();
    arrive_as_warp(mixing.emptied(0));
    mixing.advance();
    release<WINDOW>(0);
    if (!is_last) release<WINDOW>(1);
  }

  // Four threads sum a head's masses. They also set its peak for the next token.
  DEVICE void find_norms(float sink) const {
    sync_warps();
    if (const u32 head = threadIdx.x / 4; head < HEADS) {
      float mass = 0;
      UNROLL for (int i = 0; i < 2 * WARPS; ++i)
        mass += mass_of(head / 8 * 2 + head % 2, 16 * i + lane() % 4 * 4 + head % 8 / 2);
      mass += __shfl_xor_sync(ALL_LANES, mass, 1);
      mass += __shfl_xor_sync(ALL_LANES, mass, 2);
      if (lane() % 4 == 0) {
        mass += power_of_two(sink - memory.peaks[head]);
        memory.by_head[head] = reciprocal(mass) * GROW_MIXED;
        memory.peaks[head] = sink;
      }
    }
    sync_warps();
  }

  // After the transposition a thread has a piece of each of its heads, and two lanes fill a sector.
  DEVICE u32 own_channel() const { return lane() % 4 * 128 + 16 * warp + (lane() & 4) * 2; }

  DEVICE void finish(uint4 (&pieces)[OWN_HEADS], const Job& job) const {
    const u32 channel = own_channel();
    const float4* angles = reinterpret_cast<const float4*>(job.angles) + channel % ROPE / 8;
    const float4 cos = angles[0], sin = angles[ROPE / 8];
    UNROLL for (int own = 0; own < OWN_HEADS; ++own) {
      const float norm = memory.by_head[head_of(own)];
      auto pair = [&](int p) {
        const int i = item_of(own, p % 2);
        return transpose(to_bfloat16_pair(mixed[p / 2][i] * norm, mixed[2 + p / 2][i] * norm));
      };
      uint4& piece = pieces[own] = {pair(0), pair(1), pair(2), pair(3)};
      if (channel >= WIDTH - ROPE)
        piece = {rotate(piece.x, cos.x, -sin.x), rotate(piece.y, cos.y, -sin.y),
                 rotate(piece.z, cos.z, -sin.z), rotate(piece.w, cos.w, -sin.w)};
    }
  }

  DEVICE void store_values(const uint4 (&pieces)[OWN_HEADS], int token) const {
    u16* out = call.queries + token * call.query_stride + (first_head() + lane() / 8 * 2) * WIDTH;
    UNROLL for (int own = 0; own < OWN_HEADS; ++own)
      *reinterpret_cast<uint4*>(out + (own / 2 * 8 + own % 2) * WIDTH + own_channel()) = pieces[own];
  }

  // Rounding with the row's scale at once gives what rounding by runs does, wherever that survives.
  // The codes are put in order in shared memory, in swizzled lines of a quarter of a head.
  DEVICE void store_rows(const uint4 (&pieces)[OWN_HEADS], int token) const {
    auto peaks_of = [](uint4 a) {
      return larger_pairs(larger_pairs(a.x, a.y), larger_pairs(a.z, a.w));
    };
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const u32 own = larger_pairs(peaks_of(pieces[2 * row]), peaks_of(pieces[2 * row + 1]));
      const u32 peak = __reduce_max_sync(ALL_LANES, larger_half(own));
      if (lane() == 0) memory.row_peaks[row][warp] = peak;
    }
    sync_warps();
    const uint4 peaks = *reinterpret_cast<uint4*>(memory.row_peaks[lane() % ROWS]);
    const float scale = scale_of(larger_half(peaks_of(peaks)));
    auto lines_of = [&](int row) {
      u8* stage = memory.stages[row < 4 ? held[1][0] : held[1][1]];
      return reinterpret_cast<u32*>(stage + row % 4 * ROW_CODES) + lane() / 8 * 256;
    };
    const u32 swizzle = lane() / 8 % 2 * 4 + lane() / 16 * 16, quarter = lane() % 4;
    const u32 word =
        (warp % 2 * 16 + (lane() & 4) * 2 + warp / 2 ^ swizzle ^ quarter) + 32 * quarter;
    UNROLL for (int own = 0; own < OWN_HEADS; ++own) {
      const u32 inverse = (254 << 23) - __float_as_uint(__shfl_sync(ALL_LANES, scale, own / 2));
      auto two = [&](u32 pair) {
        const float2 values = from_bfloat16_pair(multiply_pairs(pair, twice(inverse, 1)));
        return to_fp8_pair(values.x, values.y);
      };
      u32* line = lines_of(own / 2) + own % 2 * 128;
      line[word] = two(pieces[own].x) | two(pieces[own].y) << 16;
      line[word ^ 4] = two(pieces[own].z) | two(pieces[own].w) << 16;
    }
    sync_warps();

    if (warp >= ROWS) return;
    u8* row = call.rows + (i64(token) * 8 + first_head() / 8 + warp) * (ROW_CODES + ROW_TAIL);
    if (lane() == warp) *reinterpret_cast<float*>(row + ROW_CODES) = scale;
    UNROLL for (int line = 0; line < 8; ++line) {
      const uint4 read =
          *reinterpret_cast<uint4*>(lines_of(warp) + 32 * line + (lane() % 8 * 4 ^ swizzle));
      const u32 words[4] = {read.x, read.y, read.z, read.w}, first = line % 4;
      reinterpret_cast<uint4*>(row)[(lane() / 8 * 8 + line) * 8 + lane() % 8] = {
          words[first], words[first ^ 1], words[first ^ 2], words[first ^ 3]};
    }
  }

  DEVICE void run() {
    const u32 head = threadIdx.x / 4 % HEADS;
    const float sink = fmaxf(call.sinks[first_head() + head] * LOG2_E, -1e30f);
    memory.peaks[head] = sink;
    sync_warps();
    FOR_EACH_TOKEN {
      UNROLL for (int i = 0; i < 4 * SUMS; ++i) mixed[i / SUMS][i % SUMS] = 0;
      UNROLL for (auto& masses : memory.masses) masses[threadIdx.x] = {};
      queries.await_filled();
      const Job& job = memory.jobs[queries.parity];
      // The assembler lets products overlap only if it knows that all lanes take one branch.
      for (int left = __shfl_sync(ALL_LANES, job.selected_rounds, 0); left > 0; --left)
        do_round<false>(false);
      int left = call.window_rounds();
      do do_round<true>(--left == 0);
      while (left);

      find_norms(sink);
      uint4 pieces[OWN_HEADS];
      finish(pieces, job);
      call.rows ? store_rows(pieces, token) : store_values(pieces, token);
      release<true>(1);
      queries.advance();
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1)
    sparse_attention(const __grid_constant__ Attention call) {
  extern __shared__ __align__(1024) u8 shared[];
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  const int warp = warp_index();
  if (warp < STAGES + 2 && is_elected()) {
    init_barrier(shared_address(&memory.barriers[warp][0]), warp < STAGES ? TILE : 2);
    init_barrier(shared_address(&memory.barriers[warp][1]), WARPS);
  }
  __syncthreads();

  if (warp < WARPS) {
    if constexpr (HEADS == 64) take_registers<232>();
    Attender{call, memory, warp}.run();
  } else {
    if constexpr (HEADS == 64) give_registers<40>();
    if (warp < WARPS + 2) EntryLoader{call, memory, warp - WARPS}.run();
    else load_queries(call, memory, warp - WARPS - 2);
  }
}
