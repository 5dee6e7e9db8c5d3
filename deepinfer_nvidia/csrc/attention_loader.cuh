// What feeds attention's teams. A warp draws items from the queue, and sends each one's queries and
// then its pages through a ring of stages.
#pragma once

#include "attention.cuh"

constexpr int WARPS = 4 * GROUPS, LINES = 64 * GROUPS, TILE_TOKENS = LINES / GROUP;
// A stage holds a page's keys and then its values, or else the queries, in tiles of 64 channels.
constexpr int TILES = HEAD_DIM / 64, TILE_BYTES = PAGE * ROW_BYTES;
constexpr int STAGE_BYTES = (GROUPS > 2 ? GROUPS : 2) * TILES * TILE_BYTES;
// A tile of FP8 codes has 128 channels. It lands in the first of the two tiles that it becomes.
constexpr int LOADED = FP8 ? (TILES + 1) / 2 : TILES, SPREAD = TILES / LOADED;
constexpr int MAX_STAGES = 12, HEADER_BYTES = 1024;

struct Attention {
  Sequences batch;
  Queue* queue;
  const Item* items;
  u32* arrivals;    // [slots, KV_HEADS]
  float* partials;  // [slots, KV_HEADS, LINES, PARTIAL_FLOATS]
  u16* out;         // [tokens, KV_HEADS, GROUP, HEAD_DIM]
  const i64* positions;  // [tokens]
  const float* sinks;    // [KV_HEADS, GROUP]
  float scale;           // For powers of two.
  float steepness;       // Of the cap.
  int page_rows;         // From one page of the cache to the next.
  int teams, stages;
};

// What comes with a tile's queries.
struct alignas(16) Job {
  int visits;  // 0 if there is no more work.
  int token, tokens, kv_head, parts, part, first_slot;
  int position;  // That of its first token, or -1 if it has several members.
};

// Keys are hidden from some line, by its window or else by its position or sequence.
enum { STARTS_SEGMENT = 1, HIDES_NEW = 2, HIDES_OLD = 4 };

// What comes with a page. The tile's token t, from `first` up to `end`, sees `reach + t` keys.
struct alignas(16) Visit {
  short first, end;
  int reach;
  int position;  // That of its first key.
  int flags;
};

struct Header {
  u64 barriers[2 * MAX_STAGES];
  u64 landed[MAX_STAGES];  // In FP8, a stage is filled only when it has been widened too.
  Job jobs[MAX_STAGES];
  Visit visits[MAX_STAGES];
  bool merges;
};
static_assert(sizeof(Header) <= HEADER_BYTES);

// Some pages of one sequence, and the tile's tokens that read them.
struct Run {
  const int* pages;
  int first_page, end_page, first_token, end_token;
  int position;  // That of the tile's token 0, if it belonged to this sequence.

  DEVICE Run of_lane(int lane) const {
    auto read = [&](auto value) { return __shfl_sync(ALL_LANES, value, lane); };
    return {reinterpret_cast<const int*>(read(u64(pages))), read(first_page), read(end_page),
            read(first_token), read(end_token), read(position)};
  }
};

struct Loader {
  const Attention& call;
  const TensorMap &queries, &cache;
  Header& header;
  Ring ring;
  u32 stages;

  DEVICE u32 landed() const {
    return FP8 ? shared_address(header.landed + ring.stage) : ring.filled(ring.stage);
  }

  DEVICE void send_job(const Job& job) {
    await_inputs();
    if (is_elected()) {
      ring.await_emptied();
      header.jobs[ring.stage] = job;
      const u32 filled = landed(), to = stages + ring.stage * STAGE_BYTES;
      arrive_and_expect(filled, job.visits ? TILES * TILE_TOKENS * GROUP * ROW_BYTES : 0);
      for (int tile = 0; tile < TILES && job.visits; ++tile)
        load_tile(to + tile * LINES * ROW_BYTES, filled, queries, 64 * tile, job.kv_head * GROUP,
                  job.token);
    }
    ring.advance();
  }

  // An unwritten slot may hold NaN, which a weight of zero would not cancel. The cache's map is
  // made so that the box runs past its edge there: such slots are not read, and arrive as zeros.
  DEVICE void send_page(const Visit& visit, int page, int kv_head, u64 policy) {
    if (is_elected()) {
      const int written = min(visit.reach + visit.end - 1, PAGE);
      const int row = page * call.page_rows + kv_head * PAGE + written;
      ring.await_emptied();
      header.visits[ring.stage] = visit;
      const u32 filled = landed(), to = stages + ring.stage * STAGE_BYTES;
      arrive_and_expect(filled, 2 * LOADED * TILE_BYTES);
      UNROLL for (int i = 0; i < 2 * LOADED; ++i)
        load_tile(to + i * SPREAD * TILE_BYTES, filled, cache, i % LOADED * 64,
                  PAGE - written, row + i / LOADED * KV_HEADS * PAGE, policy);
    }
    ring.advance();
  }

  DEVICE void send_item(const Item& item, int kv_head) {
    const int lane = threadIdx.x % 32, sequence = item.sequence + min(lane, item.members - 1);

    // Each lane describes one member's own pages. A lone member has all its pages as shared ones.
    const int start = call.batch.start(sequence) - item.token;
    const int stop = call.batch.start(sequence + 1) - item.token;
    Run own{call.batch.pages(sequence), 0, 0, max(start, 0), min(stop, item.tokens),
            call.batch.length(sequence) - stop};

    // The shared pages are read through the table of the member that sees furthest back.
    const int own_oldest = 32 * oldest_page(own.position + own.first_token) + lane;
    const int leader = WINDOW ? __reduce_min_sync(ALL_LANES, own_oldest) : 0;
    // Before this key, some line's window has ended.
    const int own_edge = oldest_key(own.position + own.end_token - 1);
    const int edge = WINDOW ? __reduce_max_sync(ALL_LANES, own_edge) : 0;
    const int segment = segment_of(leader / 32) + item.part;
    const int first = max(leader / 32, item.parts > 1 ? first_page_of(segment) : 0);
    const int end = item.parts > 1 ? first_page_of(segment + 1) : 1 << 30;

    own.first_page = max(first, item.shared_pages);
    own.end_page = min(end, ceil_div(own.position + own.end_token, PAGE));
    const int own_visits = lane < item.members ? max(own.end_page - own.first_page, 0) : 0;

    Run run = own.of_lane(0);
    if constexpr (WINDOW) run.pages = own.of_lane(leader % 32).pages;
    run.first_page = first, run.end_page = min(end, item.shared_pages);
    run.end_token = item.tokens;
    const int visits = max(run.end_page - first, 0) + __reduce_add_sync(ALL_LANES, own_visits);
    const int position = item.members == 1 ? run.position : -1;

    bool announced = false;
    for (u32 members = __ballot_sync(ALL_LANES, own_visits);; members &= members - 1) {
      const bool for_all = run.first_token == 0 && run.end_token == item.tokens;
      // Other tiles also read a prompt's pages, and may read those that several members share.
      const bool is_read_once = GROUPS == 1 && (item.members == 1 || !for_all);
      for (int from = run.first_page; from < run.end_page; from += 32) {
        const int pages = __ldcg(run.pages + min(from + lane, run.end_page - 1));
        if (!announced)
          send_job({visits, item.token, item.tokens, kv_head, item.parts, item.part,
                    item.first_slot, position});
        announced = true;
        for (int index = from; index < min(from + 32, run.end_page); ++index) {
          const int reach = run.position + 1 - index * PAGE;
          const int flags = starts_segment(index) * STARTS_SEGMENT |
                            (index * PAGE < edge) * HIDES_OLD |
                            (reach < PAGE || !for_all) * HIDES_NEW;
          send_page({short(run.first_token), short(run.end_token), reach, index * PAGE, flags},
                    __shfl_sync(ALL_LANES, pages, index - from), kv_head,
                    is_read_once ? evict_first() : evict_normally());
        }
      }
      if (!members) break;
      run = own.of_lane(__ffs(members) - 1);
    }
  }

  DEVICE void run(int team) {
    const int teams = gridDim.x * call.teams;
    const int size = __ldcg(&call.queue->size), total = size * KV_HEADS;
    for (int ticket = team * gridDim.x + blockIdx.x; ticket < total;) {
      // A prompt's tiles go head by head, so that the head's keys stay in L2.
      const int index = GROUPS > 1 ? ticket % size : ticket / KV_HEADS;
      const int4* words = reinterpret_cast<const int4*>(call.items + index);
      const int4 low = __ldcg(words), high = __ldcg(words + 1);
      send_item({low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w},
                GROUPS > 1 ? ticket / size : ticket % KV_HEADS);
      if (total <= teams) break;
      if (threadIdx.x % 32 == 0) ticket = teams + atomicInc(&call.queue->tickets, total - 1);
      ticket = __shfl_sync(ALL_LANES, ticket, 0);
    }
    send_job({});
  }
};

// Turn two E4M3 codes of a word into bfloat16, which is exact.
DEVICE u32 widen_pair(u32 codes, int pair) {
  constexpr u32 TWO_TO_120 = 0x7B807B80;  // What the two types' exponents differ by.
  const u32 signed_codes = pick_bytes(codes, 0, pair ? 0xB3A2 : 0x9180);
  return multiply_pairs(signed_codes << 4 & 0x87F087F0, TWO_TO_120);
}

// In FP8 a block has one team. The warps that it leaves idle widen each page in place.
constexpr int WIDENERS = GROUPS == 1 ? 4 : 3;

// Widen COUNT runs of eight rows. Lanes 0 to 7 take rows 0 and 5, which share no bank.
template <int COUNT>
DEVICE void widen_rows(u32 stage, u32 first_run) {
  const int lane = threadIdx.x % 32, row = lane / 8 ^ lane / 4 % 2 * 5;
  auto words = [&](u32 run, int tile, int index) -> uint4& {
    run += first_run, tile += run / 8 * SPREAD;
    return in_shared(stage + tile * TILE_BYTES + (run % 8 * 8 + row) * ROW_BYTES)[index ^ row];
  };
  uint4 codes[COUNT * SPREAD];
  UNROLL for (int i = 0; i < COUNT * SPREAD; ++i)
    codes[i] = words(i / SPREAD, 0, i % SPREAD * 4 + lane % 4);
  __syncwarp();
  UNROLL for (int i = 0; i < 2 * COUNT * SPREAD; ++i) {
    const uint4 own = codes[i / 2];
    const u32 low = i % 2 ? own.z : own.x, high = i % 2 ? own.w : own.y;
    words(i / 2 / SPREAD, i / 2 % SPREAD, lane % 4 * 2 + i % 2) = {
        widen_pair(low, 0), widen_pair(low, 1), widen_pair(high, 0), widen_pair(high, 1)};
  }
}

DEVICE void widen_pages(Header& header, Ring ring, u32 stages, u32 warp) {
  // The loader's neighbours have the registers for only one run at a time.
  constexpr int RUNS = 16 * LOADED, AT_ONCE = GROUPS == 1 ? RUNS / WIDENERS : 1;
  for (int pages_left = 0;; ring.advance()) {
    await_phase(shared_address(header.landed + ring.stage), ring.parity);
    const bool is_job = !pages_left--;
    if (is_job) pages_left = header.jobs[ring.stage].visits;
    for (int run = warp * AT_ONCE; run < RUNS && !is_job; run += WIDENERS * AT_ONCE)
      widen_rows<AT_ONCE>(stages + ring.stage * STAGE_BYTES, run);
    publish_to_tma();
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.filled(ring.stage));
    if (is_job && !pages_left) return;
  }
}
