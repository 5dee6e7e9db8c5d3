// `indexer.score` on the FP8 tensor cores, at 32 heads of 128 channels and blocks of 8 entries.
//
// The four runs of a key, or of a query, take the largest of their scales. Those are powers of two,
// so FP4 becomes FP8 exactly while they lie within 14 binades. Each warp copies its own keys, and
// converts them into the registers from which tensor cores take them. A few thread blocks share a
// multiprocessor, and fill each other's gaps.
//
// The caller defines TOKENS, the tokens of a sequence that share the conversion of its keys, and
// RESIDENT. The previous kernel has waited for everything but the queries and their weights.

#include "places.cuh"
#include "wgmma.cuh"

constexpr int HEADS = 32, COLUMNS = TOKENS * HEADS, SIZE = 8, TILE_BLOCKS = 8;
// A block's codes and scales, in units of 16 bytes.
constexpr int CODE_UNITS = 32, SCALE_UNITS = 2;
// The addresses of so many blocks are looked up at once.
constexpr int LISTED_BLOCKS = 512, STAGES = 4;

struct Scoring {
  const u8* queries;
  const uint4* keys;
  const float* weights;
  const Place* places;
  const int *page_table, *within;
  u16 *ranks, *peaks;
  i64 table_stride;
  int first, tokens, splits, row_blocks, ratio, per_page, within_blocks;
};

// A warp's two blocks of a tile. Each line of codes is two keys, padded against bank conflicts.
struct alignas(16) Keys {
  uint4 codes[8][9];
  uint2 scales[8];
};

struct alignas(16) Memory {
  u8 queries[COLUMNS * ROW_BYTES];
  Keys keys[STAGES][4];
  uint2 magnitudes[256];
  float weights[4][COLUMNS / 4 + 4];  // For each of four lanes, and padded likewise.
  // Of each block: where its codes and scales are, and its first entry.
  uint2 addresses[LISTED_BLOCKS];
  int first_entries[LISTED_BLOCKS];
};

// Columns go [pair of heads, token, 2], which leaves all of a token's heads in one thread.
DEVICE int line_of(int column, int count) {
  return min(column / 2 % TOKENS, count - 1) * HEADS + column / (2 * TOKENS) * 2 + column % 2;
}

// FP4's eight magnitudes as FP8, for a run whose scale is so many binades under the top.
DEVICE uint2 magnitudes(int binades) {
  const float unit = __uint_as_float(max(127 + 6 - binades, 0) << 23);
  auto pair = [&](float first, float second) { return to_fp8_pair(first * unit, second * unit); };
  return {pair(0, 0.5f) | pair(1, 1.5f) << 16, pair(2, 3) | pair(4, 6) << 16};
}

// Fill one row of the operands. `packing.arrange` has laid out the bits, and
// `indexer.prepare_queries` follows the order in which the channels come out.
DEVICE void convert(u32* operands, const u32 (&words)[4], uint2 sizes) {
  constexpr u32 SIGNS = 0x80808080;
  UNROLL for (int step = 0; step < 4; ++step) {
    const u32 word = words[step], fields = pick_bytes(word, word * 4, 0x7520);
    const u32 indices = fields & 0x07070707 | fields * 2 & 0x70707070;
    operands[4 * step] =
        pick_bytes(sizes.x, sizes.y, indices) | pick_bytes(word * 4, word * 8, 0x7351) & SIGNS;
    operands[4 * step + 2] =
        pick_bytes(sizes.x, sizes.y, indices >> 16) | pick_bytes(word, word * 2, 0x7351) & SIGNS;
  }
}

// Products are below 2 ** 25, and a clamping multiplication has twice the rate of a maximum.
DEVICE float rectify(float product) { return __saturatef(product * 0x1p-25f); }

// `indexer.rank` for two, of which all but the first `visible` are 0.
DEVICE u32 rank(const float (&scores)[2], int visible) {
  const u32 bits = to_bfloat16_pair(scores[0], scores[1]), signs = pick_bytes(bits, 0, 0xBB99);
  return (bits ^ (signs | 0x80008000)) + (signs & 0x00010001) &
         __funnelshift_lc(~0u, 0, 16 * max(visible, 0));
}

extern "C" __global__ void __launch_bounds__(128, RESIDENT)
    index_scores(const __grid_constant__ Scoring call) {
  __shared__ __align__(1024) Memory memory;
  const u32 thread = threadIdx.x, lane = thread % 32, quad = lane % 4;

  // `indexer.find_share`
  const int index = blockIdx.x % call.tokens, token = call.first + index;
  const Place place = Place::of(call.places, token);
  const int count = min(min(TOKENS - place.before % TOKENS, place.after + 1), call.tokens - index);
  const int entries = (place.position + count) / call.ratio;
  const bool leads = place.after >= 0 && (place.before % TOKENS == 0 || index == 0);
  int total = leads ? ceil_div(entries, SIZE) : 0;
  if (call.within) total = min(total, call.within_blocks);
  const int share = ceil_div(total, TILE_BLOCKS * call.splits) * TILE_BLOCKS;
  const int begin = blockIdx.x / call.tokens * share, end = min(begin + share, total);
  if (__any_sync(ALL_LANES, begin >= end)) {
    if (blockIdx.x == 0) await_inputs();  // Or this kernel might end before the previous one.
    return;
  }

  auto list_blocks = [&](int first) {
    constexpr int EACH = LISTED_BLOCKS / 128;
    int numbers[EACH], pages[EACH];
    UNROLL for (int i = 0; i < EACH; ++i) {
      const int own = first + 128 * i + thread;
      numbers[i] = own < end ? own : -1;
      if (call.within && own < end)
        numbers[i] = __ldcg(call.within + i64(token) * call.within_blocks + own);
    }
    auto exists = [&](int i) { return numbers[i] >= 0 && numbers[i] * SIZE < entries; };
    const int* row = call.page_table + place.row * call.table_stride;
    UNROLL for (int i = 0; i < EACH; ++i)
      pages[i] = exists(i) ? __ldcg(row + numbers[i] * SIZE / call.per_page) : 0;
    UNROLL for (int i = 0; i < EACH; ++i) {
      const u32 each = call.per_page / SIZE, page = pages[i] * each * (CODE_UNITS + SCALE_UNITS);
      const u32 within = exists(i) ? numbers[i] % each : 0;
      memory.addresses[128 * i + thread] = {page + within * CODE_UNITS,
                                            page + each * CODE_UNITS + within * SCALE_UNITS};
      memory.first_entries[128 * i + thread] = exists(i) ? numbers[i] * SIZE : entries;
    }
    __syncthreads();
  };

  // Half a warp copies a block.
  const u32 warp = thread / 32, own_block = thread / 16, unit = thread % 16;
  int tiles;
  auto copy_keys = [&](u32 tile) {
    if (tile < tiles) {
      const uint2 address = memory.addresses[tile * TILE_BLOCKS + own_block];
      Keys& keys = memory.keys[tile % STAGES][warp];
      const u32 codes = shared_address(&keys.codes[lane / 16 * 4 + unit / 8][unit % 8]);
      const u32 scales = shared_address(keys.scales + lane / 16 * 4 + 2 * unit);
      begin_copy_if(true, codes, call.keys + unit, address.x);
      begin_copy_if(true, codes + 2 * sizeof(keys.codes[0]), call.keys + unit + 16, address.x);
      begin_copy_if(unit < SCALE_UNITS, scales, call.keys + unit, address.y);
    }
    commit_copies();
  };
  auto begin_list = [&](int first) {
    list_blocks(first);
    // The assembler lets products overlap only if it knows that all lanes take one branch.
    tiles = __shfl_sync(ALL_LANES, ceil_div(min(end - first, LISTED_BLOCKS), TILE_BLOCKS), 0);
    UNROLL for (int tile = 0; tile < STAGES - 1; ++tile) copy_keys(tile);
  };
  memory.magnitudes[thread] = magnitudes(thread), memory.magnitudes[128 + thread] = {};
  begin_list(begin);

  await_inputs();
  let_next_kernel_start();
  UNROLL for (int i = 0; i < COLUMNS / 16; ++i) {
    const int column = 16 * i + thread / 8;
    begin_copy(shared_address(memory.queries) + column * ROW_BYTES + (thread ^ column) % 8 * 16,
               call.queries + (i64(token) * HEADS + line_of(column, count)) * ROW_BYTES +
                   thread % 8 * 16);
  }
  if (thread < COLUMNS)
    memory.weights[thread / 2 % 4][thread / 8 * 2 + thread % 2] =
        call.weights[i64(token) * HEADS + line_of(thread, count)];
  await_copies();
  publish_to_tma();
  __syncthreads();

  float4 kept[COLUMNS / 16];
  auto read_weights = [&] {
    UNROLL for (int i = 0; i < COLUMNS / 16; ++i)
      kept[i] = reinterpret_cast<const float4*>(memory.weights[quad])[i];
  };
  // With more tokens, reading them for each tile frees the registers for another thread block.
  constexpr bool KEEPS = TOKENS == 1;
  if (KEEPS) read_weights();
  // A thread has one run of two neighbouring keys, and their scores for one token.
  const int own = TOKENS > 1 ? quad : 0, pair = thread / 4 % 4 * 2;
  const int visible = (place.position + 1 + own) / call.ratio - pair;
  const i64 row = i64(index + own) * call.row_blocks + own_block;
  const bool stores = quad < count, stores_peak = stores && call.peaks && !pair;
  for (int first = begin; first < end; first += LISTED_BLOCKS) {
    if (first > begin) __syncthreads(), begin_list(first);
    u16 *ranks = call.ranks + (row + first) * SIZE + pair, *peaks = call.peaks + row + first;
    ROLLED for (u32 tile = 0; tile < tiles;
                ++tile, ranks += TILE_BLOCKS * SIZE, peaks += TILE_BLOCKS) {
      await_committed_copies<STAGES - 2>();
      __syncwarp();
      const Keys& keys = memory.keys[tile % STAGES][warp];
      const uint2 stored = keys.scales[lane / 4];
      // Each half has one key's scale, twice.
      auto scales_of = [&](int run) {
        return pick_bytes(stored.x, stored.y, 0x4400 + 0x1111 * run);
      };
      const u32 tops =
          __vmaxu2(__vmaxu2(scales_of(0), scales_of(1)), __vmaxu2(scales_of(2), scales_of(3)));
      const u32 binades = tops - scales_of(quad);
      u32 operands[16];
      UNROLL for (int key = 0; key < 2; ++key) {
        u32 words[4];
        load_fragment(words, shared_address(&keys.codes[lane % 8][4 * key + lane / 8]));
        convert(operands + key, words, memory.magnitudes[key ? binades >> 24 : binades & 0xFF]);
      }

      float products[COLUMNS / 2];
      pin(operands);
      begin_products();
      UNROLL for (int step = 0; step < 4; ++step)
        multiply_fp8(products, operands + 4 * step,
                     describe_tile(shared_address(memory.queries)) + 2 * step, step);
      commit_products();
      copy_keys(tile + STAGES - 1);
      const int entry = memory.first_entries[tile * TILE_BLOCKS + own_block];
      await_products<0>();
      pin(products), pin(operands);

      float sums[4] = {}, scores[2];
      if (!KEEPS) read_weights();
      UNROLL for (int i = 0; i < COLUMNS / 2; ++i)
        sums[i % 4] =
            fmaf(rectify(products[i]), (&kept[i / 8].x)[i / 4 % 2 * 2 + i % 2], sums[i % 4]);
      UNROLL for (int key = 0; key < 2; ++key) {
        float sum = sums[2 * key] + sums[2 * key + 1];
        UNROLL for (int distance = TOKENS; distance < 4; distance *= 2)
          sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        const u32 top = key ? tops >> 24 : tops & 0xFF;
        scores[key] = sum * __uint_as_float((top - (126 - 32)) << 23);
      }
      const u32 found = rank(scores, visible - entry);
      store_if(stores, ranks, found);
      if constexpr (TOKENS > 1) {
        u32 best = max(found & 0xFFFF, found >> 16);
        best = max(best, __shfl_xor_sync(ALL_LANES, best, 4));
        best = max(best, __shfl_xor_sync(ALL_LANES, best, 8));
        if (stores_peak) *peaks = best;
      }
    }
  }
}
