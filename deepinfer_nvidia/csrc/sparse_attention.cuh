// What `sparse_attention.cu` is given, and how its loaders bring that into shared memory.
// `v41/entries.py` describes the entries.
#pragma once

#include "places.cuh"

constexpr int ALL_HEADS = 64, PARTS = ALL_HEADS / HEADS, WIDTH = 512, ROPE = 64;
// A *round* is two tiles of entries, and eight warps work on it.
constexpr int TILE = 64, WARPS = 8;
// A stage holds a tile of selected entries, or half the channels of a tile of the window. Each row
// has codes, then scales, and then padding that keeps neighbouring rows in different banks.
constexpr int CODE_BYTES = 256, PITCH = 304, STAGES = HEADS == 64 ? 6 : 8;
constexpr int SELECTED_BYTES = CODE_BYTES + 32, WINDOW_BYTES = 2 * CODE_BYTES + 16;
// The selected entries of so many tiles are looked up at once.
constexpr int LOOKED_UP = HEADS == 64 ? 4 : 8;

struct Attention {
  u16* queries;  // The result takes their place, unless it goes to `rows`.
  const u8 *window, *fresh, *entries;
  const int *selected, *page_table;
  const Place* places;
  const float *rotary, *sinks;
  u8* rows;  // If given, for the result as `fp8_rows.py` describes it.
  i64 query_stride, table_stride;
  int tokens, ring, span, causal, top_k, ratio, per_page;
  u32 per_page_inverse;  // 2 ** 32 times it, rounded up.

  DEVICE int selected_rounds(const Place& place) const {
    return ceil_div(min((place.position + 1) / ratio, top_k), 2 * TILE);
  }
  DEVICE int window_rounds() const { return ceil_div(span, 2 * TILE); }
};

// What comes with a token's queries.
struct alignas(16) Job {
  float angles[ROPE];
  int selected_rounds;
};

struct Memory {
  u8 queries[WIDTH / 64][HEADS * ROW_BYTES], weights[2][HEADS * ROW_BYTES];
  u8 stages[STAGES][TILE * PITCH];
  // For each tile and each run of 16 channels, every entry's scale as float16. Lines are padded.
  u8 factors[2][32][ROW_BYTES + 16];
  float4 masses[HEADS / 16][32 * WARPS];  // Each thread's own, for which it has no registers.
  float peaks[HEADS], by_head[HEADS], tops[WARPS][HEADS];
  u16 row_peaks[HEADS / 8][WARPS];
  int slots[2][LOOKED_UP][32];
  Job jobs[2];  // The queries are free before the last token's result has been rotated back.
  u64 barriers[STAGES + 2][2];

  DEVICE Ring stage_ring() const { return {shared_address(barriers), STAGES}; }
  DEVICE Ring query_ring() const { return {shared_address(barriers + STAGES), 1}; }
  DEVICE Ring weight_ring() const { return {shared_address(barriers + STAGES + 1), 1}; }
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE int first_head() { return blockIdx.x % PARTS * HEADS; }
#define FOR_EACH_TOKEN \
  for (int token = blockIdx.x / PARTS; token < call.tokens; token += gridDim.x / PARTS)

DEVICE void arrive_as_warp(u32 barrier) {
  __syncwarp();
  if (lane() == 0) arrive(barrier);
}

DEVICE u32 rotate(u32 pair, float cos, float sin) {
  const auto [u, v] = from_bfloat16_pair(pair);
  return to_bfloat16_pair(u * cos - v * sin, u * sin + v * cos);
}

// Each of two warps takes half of the heads. A word of codes holds four pairs of channels, which
// all go to one thread. Tensor cores want them in four threads, so the queries' pairs move too.
DEVICE void load_queries(const Attention& call, Memory& memory, int warp) {
  constexpr int OWN = HEADS / 2, LINES = WIDTH / 64, ROTATED = LINES - 1;
  const int first = warp * OWN * ROW_BYTES + lane() % 8 * 16 + lane() / 8 * 4;
  auto target = [&](int eight, int head, int line) {
    return memory.queries[line] + (first ^ head * 16) + (eight + head) * ROW_BYTES;
  };
  Ring ring = memory.query_ring();
  FOR_EACH_TOKEN {
    const u16* heads =
        call.queries + token * call.query_stride + (first_head() + warp * OWN) * WIDTH;
    auto copy = [&](int first_line, int end_line) {
      ROLLED for (int eight = 0; eight < OWN; eight += 8) {
        const u16* from = heads + eight * WIDTH + 2 * lane();
        UNROLL for (int head = 0; head < 8; ++head) {
          UNROLL for (int line = first_line; line < end_line; ++line)
            begin_word_copy(shared_address(target(eight, head, 0)) + line * HEADS * ROW_BYTES,
                            from + head * WIDTH + 64 * line);
        }
      }
      commit_copies();
    };
    if (is_elected()) prefetch_bytes(heads, 2 * OWN * WIDTH, evict_normally());
    const Place place = Place::of(call.places, token);
    const float* angles = call.rotary + i64(place.position) * ROPE + lane();
    const float cos = angles[0], sin = angles[ROPE / 2];

    ring.await_emptied();
    copy(ROTATED, LINES), copy(0, ROTATED);
    Job& job = memory.jobs[ring.parity];
    job.angles[warp * ROPE / 2 + lane()] = warp ? sin : cos;
    if (!warp && !lane()) job.selected_rounds = call.selected_rounds(place);
    await_committed_copies<1>();
    ROLLED for (int eight = 0; eight < OWN; eight += 8) {
      auto pair = [&](int head) { return reinterpret_cast<u32*>(target(eight, head, ROTATED)); };
      u32 pairs[8];
      UNROLL for (int head = 0; head < 8; ++head) pairs[head] = *pair(head);
      UNROLL for (int head = 0; head < 8; ++head) *pair(head) = rotate(pairs[head], cos, sin);
    }
    await_copies();
    publish_to_tma();
    arrive_as_warp(ring.filled(0));
    ring.advance();
  }
}

// Each of two warps loads half of each tile, and four lanes share each of their four entries. An
// absent entry arrives as zeros, which no true scale is.
struct EntryLoader {
  const Attention& call;
  Memory& memory;
  int warp;
  Ring ring = memory.stage_ring();

  // Neighbouring quads take rows that lie in different banks.
  DEVICE static u32 first_row() { return lane() / 8 + (lane() & 4); }

  // The codes and the scales lie so far into an entry, and the scales take so many lanes.
  template <int CODES, int SCALES, int LANES>
  DEVICE void send(const u8* const (&entries)[4], const bool (&present)[4]) {
    const u32 stage = shared_address(memory.stages[ring.stage]);
    const u32 to = stage + (32 * warp + first_row()) * PITCH + lane() % 4 * 16;
    ring.await_emptied();
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int part = 0; part < CODE_BYTES; part += 64)
        begin_copy_or_zero(to + 8 * i * PITCH + part, entries[i] + CODES + part, present[i]);
    }
    if (int(lane() % 4) < LANES) {
      UNROLL for (int i = 0; i < 4; ++i)
        begin_copy_or_zero(to + 8 * i * PITCH + CODE_BYTES, entries[i] + SCALES, present[i]);
    }
    arrive_after_copies(ring.filled(ring.stage));
    ring.advance();
  }

  // Find where the selected entries of some tiles lie, and return how many tiles there are in all.
  DEVICE int look_up(int token, int first_tile) {
    const int first = first_tile * TILE + 32 * warp + lane() % 4 * 8 + lane() / 4;
    const int* selected = call.selected + i64(token) * call.top_k + first;
    int numbers[LOOKED_UP], pages[LOOKED_UP];
    UNROLL for (int i = 0; i < LOOKED_UP; ++i)
      numbers[i] = first + i * TILE < call.top_k ? __ldcg(selected + i * TILE) : -1;
    const Place place = Place::of(call.places, token);
    const int* table = call.page_table + place.row * call.table_stride;
    auto index = [&](int i) -> int { return __umulhi(max(numbers[i], 0), call.per_page_inverse); };
    UNROLL for (int i = 0; i < LOOKED_UP; ++i) pages[i] = __ldcg(table + index(i));
    __syncwarp();
    UNROLL for (int i = 0; i < LOOKED_UP; ++i) {
      const int slot = (pages[i] - index(i)) * call.per_page + numbers[i];
      memory.slots[warp][i][lane()] = numbers[i] < 0 ? -1 : slot;
    }
    __syncwarp();
    return 2 * call.selected_rounds(place);
  }

  DEVICE void send_selected(int token) {
    for (u32 tile = 0, tiles = call.top_k; tile < tiles; ++tile) {
      if (tile % LOOKED_UP == 0) tiles = look_up(token, tile);
      if (!tiles) break;
      const int4 read = reinterpret_cast<int4*>(memory.slots[warp][tile % LOOKED_UP])[first_row()];
      const int slots[4] = {read.x, read.y, read.z, read.w};
      const u8* entries[4];
      bool present[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        entries[i] = call.entries + lane() % 4 * 16 + i64(slots[i]) * SELECTED_BYTES;
        present[i] = slots[i] >= 0;
      }
      send<0, CODE_BYTES, 2>(entries, present);
    }
  }

  // `attend.find_window_entries`
  DEVICE void send_window(int token) {
    const Place place = Place::of(call.places, token);
    const int ahead = call.causal ? 0 : place.after, newest = u32(place.position) % call.ring;
    await_inputs();
    let_next_kernel_start();
    for (int tile = 0; tile < 2 * call.window_rounds(); ++tile) {
      const u8* entries[4];
      bool present[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int number = tile * TILE + 32 * warp + 8 * i + first_row(), back = number - ahead;
        const int slot = place.row * call.ring + newest - back + (back > newest ? call.ring : 0);
        const bool is_fresh = call.fresh && back <= place.before;
        present[i] = number < call.span && place.position - back >= place.floor;
        entries[i] = (is_fresh ? call.fresh : call.window) + lane() % 4 * 16 +
                     i64(is_fresh ? token - back : slot) * WINDOW_BYTES;
      }
      send<0, 2 * CODE_BYTES, 1>(entries, present);
      send<CODE_BYTES, 0, 0>(entries, present);
    }
  }

  DEVICE void run() {
    FOR_EACH_TOKEN send_selected(token), send_window(token);
    await_copies();
  }
};
