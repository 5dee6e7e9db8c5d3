// RoPE, the cache write and attention in one launch, for a few decodes with short contexts. It has
// the bits of `rotary.cu` and `attention.cu`.
//
// Such a step waits for latency, not for memory. So a cluster takes one token and key head, each of
// its blocks takes a segment, and they load the earlier steps' keys and values while the projection
// still runs. These wait in registers, which leaves most of shared memory to the products' weights.
//
// Products are formed transposed. A thread's four results are those of query heads 2 * (lane % 4)
// and the next, for key or channel lane / 4 and then for the one 8 further.
//
// Defined by the caller: what those two files take; BLOCKS in a cluster; and STAGES.

#include "rotary.cuh"
#include "softmax.cuh"

constexpr int WARPS = HEAD_DIM / 16, PAGES = 1 << MIN_SHIFT, KEYS = PAGES * PAGE;
constexpr int KEY_TILES = KEYS / 16 / WARPS, WARPS_PER_PAGE = WARPS / PAGES;
// A *part* is a page's keys or its values, in tiles of 64 channels.
constexpr int PARTS = 2 * PAGES, TILE_BYTES = PAGE * ROW_BYTES, PART_BYTES = 2 * PAGE * HEAD_DIM;
// The lines of `Scratch::heads`, after the queries. A key is *fresh* if it is of this step.
constexpr int MAX_FRESH = 4, FRESH_KEYS = 8, FRESH_VALUES = 12, ZEROS = 16;

struct Decodes {
  u16* out;
  const float* sinks;
  const i64* token_rows;
  const int* page_table;
  i64 table_stride;
  float scale, steepness;
  int tokens;
};

struct Scratch {
  // By merging warp and sending block: the mixed values, and then the peaks and masses.
  float4 received[(WARPS + BLOCKS - 1) / BLOCKS][BLOCKS][2][32];
  u16 heads[ZEROS + 1][HEAD_DIM + 8], weights[8][KEYS + 8];
  float2 tops[WARPS][4];
  float decays[PAGES][8];
};

struct Memory {
  union {
    u8 stages[STAGES][PART_BYTES];
    Scratch scratch;
  };
  u64 landed[PARTS], received;
};
static_assert(sizeof(Scratch) <= STAGES * PART_BYTES);

// This block's work. Keys are counted from the start of its segment.
struct Segment {
  int token, kv_head, position;
  int oldest, first_fresh, end;
  const int* pages;

  DEVICE Segment(const Projections& step, const Decodes& call)
      : token(blockIdx.x / BLOCKS / KV_HEADS), kv_head(blockIdx.x / BLOCKS % KV_HEADS) {
    const int other = min(threadIdx.x % 32, call.tokens - 1);
    const int its_row = __ldcg(call.token_rows + other);
    const int its_position = __ldcg(step.positions + other);
    const int row = __shfl_sync(ALL_LANES, its_row, token);
    position = __shfl_sync(ALL_LANES, its_position, token);
    const int start = (oldest_key(position) / KEYS + blockIdx.x % BLOCKS) * KEYS;
    oldest = oldest_key(position) - start, end = position + 1 - start;
    first_fresh = __reduce_min_sync(ALL_LANES, its_row == row ? its_position : position) - start;
    pages = call.page_table + row * call.table_stride + start / PAGE;
  }

  DEVICE bool sees(int key) const { return (!WINDOW || oldest <= key) && key < end; }
  DEVICE bool is_fresh(int key) const { return first_fresh <= key && key < end; }

  DEVICE int cached_keys(int page) const {
    return oldest >= (page + 1) * PAGE ? 0 : max(min(first_fresh - page * PAGE, PAGE), 0);
  }
};

// As in `Loader::send_page`, the slots that are not cached arrive as zeros.
struct Part {
  int index, keys, row;

  DEVICE Part(const Projections& step, const Segment& segment, int index)
      : index(index), keys(segment.cached_keys(index % PAGES)) {
    const int page = keys ? __ldcg(segment.pages + index % PAGES) : 0;
    const int head = index / PAGES * KV_HEADS + segment.kv_head;
    row = page * int(step.page_stride / HEAD_DIM) + head * PAGE;
  }

  DEVICE void load(const TensorMap& cache, Memory& memory) const {
    const u32 to = shared_address(memory.stages[index % STAGES]);
    const u32 landed = shared_address(memory.landed + index);
    if (!keys) return arrive(landed);
    arrive_and_expect(landed, PART_BYTES);
    UNROLL for (int tile = 0; tile < HEAD_DIM / 64; ++tile)
      load_tile(to + tile * TILE_BYTES, landed, cache, 64 * tile, PAGE - keys, row + keys);
  }
};

// A warp has some of the keys, with all their channels.
struct Keys {
  u32 words[KEY_TILES][HEAD_DIM / 16][4];

  // Each tile has two of a thread's items.
  static DEVICE int key(int item) {
    return threadIdx.x / 32 * 16 * KEY_TILES + item * 8 + threadIdx.x % 32 / 4;
  }

  DEVICE void read(u32 stage) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 % WARPS_PER_PAGE * KEY_TILES;
    UNROLL for (int tile = 0; tile < KEY_TILES; ++tile) {
      const u32 row = stage + (16 * (first + tile) + lane % 16) * ROW_BYTES;
      UNROLL for (int step = 0; step < HEAD_DIM / 16; ++step)
        load_fragment(words[tile][step], row + step / 4 * TILE_BYTES +
                                             16 * ((step % 4 * 2 + lane / 16) ^ lane % 8));
    }
  }

  DEVICE void add_fresh(const Segment& segment, const Scratch& scratch) {
    UNROLL for (int item = 0; item < 2 * KEY_TILES; ++item) {
      if (!segment.is_fresh(key(item))) continue;
      const u16* from = scratch.heads[FRESH_KEYS + key(item) - segment.first_fresh];
      UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i)
        words[item / 2][i / 2][i % 2 * 2 + item % 2] =
            reinterpret_cast<const u32*>(from)[4 * i + threadIdx.x % 4];
    }
  }
};

// A warp has 16 channels of all the values.
struct Values {
  u32 words[KEYS / 16][4];

  // Which of 16 keys, and which unit of 8 channels, a lane names to `load_transposed`.
  static DEVICE int key() { return threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8; }
  static DEVICE int unit() { return threadIdx.x / 32 * 2 + threadIdx.x / 8 % 2; }

  DEVICE void read(u32 stage, int page) {
    const u32 own = stage + unit() / 8 * TILE_BYTES + 16 * (unit() % 8 ^ key() % 8);
    UNROLL for (int step = 0; step < 4; ++step)
      load_transposed(words[4 * page + step], own + (16 * step + key()) * ROW_BYTES);
  }

  DEVICE void add_fresh(const Segment& segment, const Scratch& scratch) {
    const int index = key() - segment.first_fresh & 15;
    const int line = segment.is_fresh(segment.first_fresh + index) ? FRESH_VALUES + index : ZEROS;
    u32 fresh[4];
    load_transposed(fresh, shared_address(scratch.heads[line] + 8 * unit()));
    // A bit for each eight keys that have a fresh one. A shift by 32 or more leaves none.
    auto bit = [](int key) { return __funnelshift_lc(0, 1, key >> 3); };
    const u32 eights = bit(segment.first_fresh) | bit(segment.end - 1);
    UNROLL for (int i = 0; i < KEYS / 4; ++i)
      if (eights >> i / 2 & 1) words[i / 4][i % 4] |= fresh[i % 4];
  }
};

// Some lanes take each line of `Scratch::heads`.
struct Rotation {
  const int line = threadIdx.x / LANES_PER_HEAD;
  const int back;  // How many tokens before the block's own.
  const Gains gains;
  const Angles angles;
  const u16* from = nullptr;
  u16* cached = nullptr;

  DEVICE Rotation(const Projections& step, const Segment& segment)
      : back(line < FRESH_KEYS ? 0 : segment.end - 1 - segment.first_fresh - line % MAX_FRESH),
        gains(line < FRESH_KEYS ? step.query_gain : step.key_gain),
        angles(step.angles + i64(segment.position - max(back, 0)) * HEAD_DIM) {
    const bool is_query = line < FRESH_KEYS;
    const int own = (line >= FRESH_VALUES) * KV_HEADS + segment.kv_head;
    const int head = is_query ? segment.kv_head * GROUP + line : GROUP * KV_HEADS + own;
    if (is_query ? line < GROUP : back >= 0)
      from = step.qkv + (segment.token - back) * step.qkv_stride + head * HEAD_DIM;
    if (!is_query && !back && blockIdx.x % BLOCKS == 0)
      cached = step.cached(__ldcg(step.slots + segment.token), own);
  }

  DEVICE void run(Scratch& scratch, float eps) const {
    Head head;
    if (from) head.load(from);
    if (line < FRESH_VALUES) head = head.turned(gains, angles, eps);
    head.store(scratch.heads[line]);
    if (cached) head.store(cached);
  }
};

using TileScores = float[KEY_TILES][4];

// Also leave the warp's highest scores in `Scratch::tops`.
DEVICE void score(TileScores& scores, const Decodes& call, const Segment& segment, const Keys& keys,
                  Scratch& scratch) {
  const int lane = threadIdx.x % 32;
  u32 queries[4];
  UNROLL for (int step = 0; step < HEAD_DIM / 16; ++step) {
    if (step % 2 == 0)
      load_fragment(queries, shared_address(scratch.heads[lane % 8] + 16 * step + lane / 8 * 8));
    UNROLL for (int tile = 0; tile < KEY_TILES; ++tile)
      multiply_in_warp(scores[tile], keys.words[tile][step], queries + step % 2 * 2);
  }
  float top[2];
  UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) {
    float& own = scores[i / 4][i % 4];
    if constexpr (CAPPED) own = fmaf(reciprocal(1 + power_of_two(own * call.steepness)), -2, 1);
    if (!segment.sees(Keys::key(i / 2))) own = __int_as_float(0xFF800000);
    top[i % 2] = i < 2 ? own : fmaxf(top[i % 2], own);
  }
  UNROLL for (int i = 0; i < 6; ++i)
    top[i % 2] = fmaxf(top[i % 2], __shfl_xor_sync(ALL_LANES, top[i % 2], 4 << i / 2));
  if (lane < 4) scratch.tops[threadIdx.x / 32][lane] = {top[0], top[1]};
}

// Follow the peaks from page to page, as `Softmax` would.
DEVICE void weigh(float (&peaks)[2], const TileScores& scores, float scale, Scratch& scratch) {
  const int head = threadIdx.x % 4 * 2;
  float own_peaks[2];
  UNROLL for (int i = 0; i < 2 * PAGES; ++i) {
    const int page = i / 2, which = i % 2;
    const float2 first = scratch.tops[page * WARPS_PER_PAGE][head / 2];
    const float2 last = scratch.tops[(page + 1) * WARPS_PER_PAGE - 1][head / 2];
    const float top = which ? fmaxf(first.y, last.y) : fmaxf(first.x, last.x), old = peaks[which];
    peaks[which] = fmaf(top, scale, -old) > 1.5f ? fmaf(top, scale, HEADROOM) : old;
    if (threadIdx.x < 4) scratch.decays[page][head + which] = power_of_two(old - peaks[which]);
    if (page <= threadIdx.x / 32 / WARPS_PER_PAGE) own_peaks[which] = peaks[which];
  }
  UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) {
    const float weight = power_of_two(fmaf(scores[i / 4][i % 4], scale, -own_peaks[i % 2]));
    scratch.weights[head + i % 2][Keys::key(i / 2)] = to_bfloat16_pair(weight, 0);
  }
}

// Return the mass of query head lane / 4, summed as `Softmax` would.
DEVICE float mix(float (&mixed)[4], const Values& values, const Scratch& scratch) {
  const int lane = threadIdx.x % 32;
  const u16* line = scratch.weights[lane % 8] + lane / 8 * 8;
  float mass = 0;
  UNROLL for (int page = 0; page < PAGES; ++page) {
    u32 weights[8];
    UNROLL for (int i = 0; i < 2; ++i)
      load_fragment(weights + 4 * i, shared_address(line + page * PAGE + 32 * i));
    UNROLL for (int i = 0; i < 4 && page; ++i)
      mixed[i] *= scratch.decays[page][lane % 4 * 2 + i % 2];
    UNROLL for (int step = 0; step < 4; ++step)
      multiply_in_warp(mixed, values.words[4 * page + step], weights + 2 * step);
    float sums[2];
    UNROLL for (int i = 0; i < 8; ++i) {
      const float2 pair = from_bfloat16_pair(weights[i]);
      sums[i % 2] = i < 2 ? pair.x + pair.y : sums[i % 2] + (pair.x + pair.y);
    }
    mass = mass * scratch.decays[page][lane / 4] + (sums[0] + sums[1]);
  }
  mass += __shfl_xor_sync(ALL_LANES, mass, 1);
  return mass + __shfl_xor_sync(ALL_LANES, mass, 2);
}

DEVICE void merge(const Decodes& call, const float4 (&parts)[BLOCKS][2][32],
                  const float (&sinks)[2]) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int which = 0; which < 2; ++which) {
    float peak = NO_PEAK, mass = 0, low = 0, high = 0;
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const float4 mixed = parts[block][0][lane], sums = parts[block][1][lane];
      const Merger merger(peak, mass, which ? sums.y : sums.x, which ? sums.w : sums.z);
      low = merger(low, which ? mixed.y : mixed.x), high = merger(high, which ? mixed.w : mixed.z);
    }
    const float factor = normalizer(peak, mass, sinks[which]);
    const int head = lane % 4 * 2 + which, first = blockIdx.x / BLOCKS * GROUP;
    const u32 pair = to_bfloat16_pair(low * factor, high * factor);
    u16* to = call.out + (first + head) * HEAD_DIM + threadIdx.x / 32 * 16 + lane / 4;
    if (head < GROUP) to[0] = pair, to[8] = pair >> 16;
  }
}

DEVICE void load_segment(Keys& keys, Values& values, const TensorMap& cache,
                         const Projections& step, const Segment& segment, Memory& memory) {
  // Each part has a thread that loads it.
  const Part own(step, segment, threadIdx.x % PARTS);
  __syncthreads();
  if (threadIdx.x < STAGES) own.load(cache, memory);
  else if (threadIdx.x < PARTS && own.keys)
    prefetch_bytes(step.cache + i64(own.row) * HEAD_DIM, 2 * own.keys * HEAD_DIM, evict_first());
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const u32 stage = shared_address(memory.stages[part % STAGES]);
    await_phase(shared_address(memory.landed + part), 0);
    if (segment.cached_keys(part % PAGES)) {
      if (part >= PAGES) values.read(stage, part - PAGES);
      else if (warp_index() / WARPS_PER_PAGE == part) keys.read(stage);
    }
    publish_to_tma();  // Without a fence the barrier would not wait for those reads.
    __syncthreads();
    if (part + STAGES < PARTS && threadIdx.x == part + STAGES) own.load(cache, memory);
  }
}

// With more registers, a product's block would not fit beside this one.
extern "C" __global__ void __maxnreg__(192)
    attention_few(const __grid_constant__ TensorMap cache, const __grid_constant__ Projections step,
                  const __grid_constant__ Decodes call) {
  extern __shared__ __align__(1024) u8 shared[];
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  Scratch& scratch = memory.scratch;
  const u32 received = shared_address(&memory.received);
  const int warp = warp_index(), lane = threadIdx.x % 32, rank = blockIdx.x % BLOCKS;
  let_next_kernel_start();
  if (threadIdx.x < PARTS) init_barrier(shared_address(memory.landed + threadIdx.x), 1);
  if (!threadIdx.x) {
    prefetch(cache);
    init_barrier(received, 1);
    arrive_and_expect(received, ceil_div(WARPS - rank, BLOCKS) * sizeof scratch.received[0]);
  }
  publish_barriers();

  // The batch and the earlier keys are older than the plan, whose kernel lets none start early.
  const Segment segment(step, call);
  const Rotation rotation(step, segment);
  float sinks[2] = {};
  UNROLL for (int i = 0; i < 2 && SINKS; ++i)
    sinks[i] = __ldg(call.sinks + segment.kv_head * GROUP + min(lane % 4 * 2 + i, GROUP - 1));
  Keys keys = {};
  Values values = {};
  load_segment(keys, values, cache, step, segment, memory);
  signal_cluster();  // The stages may now be overwritten.
  if (threadIdx.x < HEAD_DIM) scratch.heads[ZEROS][threadIdx.x] = 0;

  await_inputs();
  rotation.run(scratch, step.eps);
  __syncthreads();
  keys.add_fresh(segment, scratch);
  TileScores scores = {};
  score(scores, call, segment, keys, scratch);
  values.add_fresh(segment, scratch);
  __syncthreads();
  float peaks[2] = {NO_PEAK, NO_PEAK}, mixed[4] = {};
  weigh(peaks, scores, call.scale, scratch);
  __syncthreads();
  const float mass = mix(mixed, values, scratch);

  // Each warp's channels are merged by the same warp of some block.
  auto& parts = scratch.received[warp / BLOCKS];
  auto mass_of = [&](int which) { return __shfl_sync(ALL_LANES, mass, lane % 4 * 8 + 4 * which); };
  await_cluster();
  send(warp % BLOCKS, shared_address(&parts[rank][1][lane]), received,
       {peaks[0], peaks[1], mass_of(0), mass_of(1)});
  send(warp % BLOCKS, shared_address(&parts[rank][0][lane]), received,
       {mixed[0], mixed[1], mixed[2], mixed[3]});
  if (warp % BLOCKS != rank) return;
  await_phase(received, 0);
  merge(call, parts, sinks);
}
