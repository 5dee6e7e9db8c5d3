// Paged causal attention, for prefill, decode and verification. Read attention.cuh first.
//
// A block has two groups of four warps, each of which attends for 64 lines. GROUPS of them form a
// *team*, which works on one tile at a time. For each team, one more warp draws items from the
// queue, and sends each one's queries and then its pages through a ring of stages.
//
// Also defined by the caller: HEAD_DIM, KV_HEADS, and GROUP, the query heads for each key head.

#include "attention.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4 * GROUPS, LINES = 64 * GROUPS, TILE_TOKENS = LINES / GROUP;
constexpr int HALVES = HEAD_DIM / 64;
// A stage holds a page's keys and then its values, each as HALVES tiles of 64 channels.
constexpr int HALF_BYTES = PAGE * ROW_BYTES, STAGE_BYTES = 2 * HALVES * HALF_BYTES;
constexpr int MAX_STAGES = 12, HEADER_BYTES = 1024;

struct Attention {
  Sequences batch;
  Queue* queue;
  const Item* items;
  u32* arrivals;    // [slots, KV_HEADS]
  float* partials;  // [slots, KV_HEADS, LINES, PARTIAL_FLOATS]
  u16* out;         // [tokens, KV_HEADS, GROUP, HEAD_DIM]
  float scale;      // For powers of two.
  int teams, stages;
};

// What comes with a tile's queries.
struct alignas(16) Job {
  int visits;  // 0 if there is no more work.
  int token, tokens, kv_head, parts, part, first_slot;
};

// What comes with a page. The tile's token t, from `first` up to `end`, sees `reach + t` keys.
struct alignas(16) Visit {
  int first, end, reach, starts_segment;
};

struct Header {
  u64 barriers[2 * MAX_STAGES];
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

  DEVICE void send_job(const Job& job) {
    await_inputs();
    if (is_elected()) {
      ring.await_emptied();
      header.jobs[ring.stage] = job;
      const u32 filled = ring.filled(ring.stage), to = stages + ring.stage * STAGE_BYTES;
      arrive_and_expect(filled, job.visits ? HALVES * TILE_TOKENS * GROUP * ROW_BYTES : 0);
      for (int half = 0; half < HALVES && job.visits; ++half)
        load_tile(to + half * LINES * ROW_BYTES, filled, queries, 64 * half, job.kv_head * GROUP,
                  job.token);
    }
    ring.advance();
  }

  // An unwritten slot may hold NaN, which a weight of zero would not cancel. The cache's map is
  // made so that the box runs past its edge there: such slots are not read, and arrive as zeros.
  DEVICE void send_page(const Visit& visit, int page, int kv_head) {
    if (is_elected()) {
      const int written = min(visit.reach + visit.end - 1, PAGE);
      const int row = (2 * page * KV_HEADS + kv_head) * PAGE + written;
      ring.await_emptied();
      header.visits[ring.stage] = visit;
      const u32 filled = ring.filled(ring.stage), to = stages + ring.stage * STAGE_BYTES;
      arrive_and_expect(filled, STAGE_BYTES);
      UNROLL for (int i = 0; i < 2 * HALVES; ++i)
        load_tile(to + i * HALF_BYTES, filled, cache, i % HALVES * 64, PAGE - written,
                  row + i / HALVES * KV_HEADS * PAGE);
    }
    ring.advance();
  }

  DEVICE void send_item(const Item& item, int kv_head) {
    const int lane = threadIdx.x % 32, sequence = item.sequence + min(lane, item.members - 1);
    const int first = item.parts > 1 ? first_page_of(item.part) : 0;
    const int end = item.parts > 1 ? first_page_of(item.part + 1) : 1 << 30;

    // Each lane describes one member's own pages. A lone member has all its pages as shared ones.
    const int start = call.batch.start(sequence) - item.token;
    const int stop = call.batch.start(sequence + 1) - item.token;
    Run own{call.batch.pages(sequence), max(first, item.shared_pages), 0, max(start, 0),
            min(stop, item.tokens), call.batch.length(sequence) - stop};
    own.end_page = min(end, ceil_div(own.position + own.end_token, PAGE));
    const int own_visits = lane < item.members ? max(own.end_page - own.first_page, 0) : 0;

    Run run = own.of_lane(0);
    run.first_page = first, run.end_page = min(end, item.shared_pages), run.end_token = item.tokens;
    const int visits = max(run.end_page - first, 0) + __reduce_add_sync(ALL_LANES, own_visits);

    bool announced = false;
    for (u32 members = __ballot_sync(ALL_LANES, own_visits);; members &= members - 1) {
      for (int from = run.first_page; from < run.end_page; from += 32) {
        const int pages = __ldcg(run.pages + min(from + lane, run.end_page - 1));
        if (!announced)
          send_job({visits, item.token, item.tokens, kv_head, item.parts, item.part,
                    item.first_slot});
        announced = true;
        for (int index = from; index < min(from + 32, run.end_page); ++index)
          send_page({run.first_token, run.end_token, run.position + 1 - index * PAGE,
                     starts_segment(index)},
                    __shfl_sync(ALL_LANES, pages, index - from), kv_head);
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

// A thread has two lines, 8 apart, and a quarter of each one's keys and channels.
struct Attender {
  const Attention& call;
  Header& header;
  Ring ring;
  u32 stages;
  int team, warp;

  DEVICE int line(int which) const { return 16 * warp + threadIdx.x % 32 / 4 + 8 * which; }

  DEVICE void release(int stage) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.emptied(stage));
  }

  // The groups of a team take turns at the tensor cores, so that one weighs while one multiplies.
  DEVICE void await_turn() const {
    if constexpr (GROUPS > 1) sync_threads(3 + warp / 4, 32 * WARPS);
  }

  DEVICE void end_turn() const {
    if constexpr (GROUPS > 1) signal_threads(4 - warp / 4, 32 * WARPS);
  }

  DEVICE u16* out_of(const Job& job, int line) const {
    const i64 token = job.token + line / GROUP;
    return call.out + ((token * KV_HEADS + job.kv_head) * GROUP + line % GROUP) * HEAD_DIM;
  }

  DEVICE float* partial_of(const Job& job, int part, int line) const {
    const i64 slot = job.first_slot + part;
    return call.partials + ((slot * KV_HEADS + job.kv_head) * LINES + line) * PARTIAL_FLOATS;
  }

  DEVICE void read_queries(u32 (&queries)[HEAD_DIM / 4], int lines) const {
    const int lane = threadIdx.x % 32;
    const u32 row = stages + ring.stage * STAGE_BYTES + (16 * warp + lane % 16) * ROW_BYTES;
    UNROLL for (int step = 0; step < HEAD_DIM / 16; ++step)
      load_fragment(queries + 4 * step, row + step / 4 * LINES * ROW_BYTES +
                                            16 * ((step % 4 * 2 + lane / 16) ^ lane % 8));
    UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) queries[i] = line(i % 2) < lines ? queries[i] : 0;
    pin(queries);
  }

  DEVICE void start_scores(float (&scores)[PAGE / 2], const u32 (&queries)[HEAD_DIM / 4]) const {
    const u64 keys = describe_tile(stages + ring.stage * STAGE_BYTES);
    begin_products();
    UNROLL for (int step = 0; step < HEAD_DIM / 16; ++step)
      multiply_registers<false>(scores, queries + 4 * step,
                                keys + (step / 4 * HALF_BYTES + step % 4 * 32) / 16, step);
    commit_products();
  }

  DEVICE void start_mixing(Softmax& softmax, u32 (&weights)[PAGE / 4], int stage) const {
    const u64 values = describe_tile(stages + stage * STAGE_BYTES + STAGE_BYTES / 2, HALF_BYTES);
    pin(softmax.mixed), pin(weights);
    begin_products();
    UNROLL for (int step = 0; step < PAGE / 16; ++step)
      multiply_registers<true>(softmax.mixed, weights + 4 * step, values + step * ROW_BYTES, true);
    commit_products();
  }

  DEVICE void weigh(Softmax& softmax, float (&scores)[PAGE / 2], int tokens) const {
    pin(scores);
    const Visit visit = header.visits[ring.stage];
    bool reads[2] = {true, true};
    if (visit.reach < PAGE || visit.first > 0 || visit.end < tokens) {
      UNROLL for (int which = 0; which < 2; ++which) {
        const int token = line(which) / GROUP;
        reads[which] = visit.first <= token && token < visit.end;
        mask(scores, which, reads[which] ? visit.reach + token : 0);
      }
    }
    softmax.weigh(scores, call.scale, visit.starts_segment, reads);
    pin(scores);
  }

  // The weights of each page are worked out while the tensor cores mix the page before it.
  DEVICE void attend(Softmax& softmax, int visits, int tokens) {
    u32 queries[HEAD_DIM / 4], weights[PAGE / 4];
    float scores[PAGE / 2] = {};
    read_queries(queries, tokens * GROUP);
    release(ring.stage);
    ring.advance();

    ring.await_filled();
    start_scores(scores, queries);
    await_products<0>();
    weigh(softmax, scores, tokens);
    softmax.ends_segment = false;  // There is none yet.
    int previous = ring.stage;
    ring.advance();
    for (int visit = 1; visit < visits; ++visit) {
      round_weights(weights, scores);
      pin(weights), pin(scores);
      ring.await_filled();
      await_turn();
      start_scores(scores, queries);
      softmax.rescale();
      start_mixing(softmax, weights, previous);
      end_turn();
      await_products<1>();
      weigh(softmax, scores, tokens);
      // This never waits. With no branch here, the assembler would move the next wait up.
      ring.await_filled();
      await_products<0>();
      pin(softmax.mixed), pin(weights);
      release(previous);
      previous = ring.stage;
      ring.advance();
    }
    round_weights(weights, scores);
    softmax.rescale();
    start_mixing(softmax, weights, previous);
    await_products<0>();
    pin(softmax.mixed), pin(weights), pin(queries);
    release(previous);
    softmax.finish();
  }

  // The block that ends a tile's last part merges them all.
  DEVICE void merge_if_last(const Job& job) const {
    const int thread = threadIdx.x % (32 * WARPS);
    sync_threads(1 + team, 32 * WARPS);
    if (thread == 0) {
      __threadfence();
      u32* arrivals = call.arrivals + job.first_slot * KV_HEADS + job.kv_head;
      header.merges = atomicInc(arrivals, job.parts - 1) == job.parts - 1;
      __threadfence();
    }
    sync_threads(1 + team, 32 * WARPS);
    if (!header.merges) return;
    constexpr int SHARERS = HEAD_DIM / 4;
    for (int i = thread; i < job.tokens * GROUP * SHARERS; i += 32 * WARPS)
      merge_partials(out_of(job, i / SHARERS), partial_of(job, 0, i / SHARERS),
                     KV_HEADS * LINES * PARTIAL_FLOATS, job.parts, i % SHARERS * 4);
  }

  DEVICE void run() {
    if (warp >= 4) end_turn();
    while (true) {
      ring.await_filled();
      const Job job = header.jobs[ring.stage];
      if (!job.visits) return;
      Softmax softmax;
      attend(softmax, job.visits, job.tokens);
      UNROLL for (int which = 0; which < 2; ++which) {
        const bool real = line(which) < job.tokens * GROUP;
        if (job.parts == 1) softmax.store(out_of(job, line(which)), which, real);
        else if (real) softmax.store_partial(partial_of(job, job.part, line(which)), which);
      }
      if (job.parts > 1) merge_if_last(job);
    }
  }
};

// The loaders are in a third group, which gives most of its registers to the other two.
extern "C" __global__ void __launch_bounds__(384, 1)
    hopper_attention(const __grid_constant__ TensorMap queries,
                     const __grid_constant__ TensorMap cache,
                     const __grid_constant__ Attention call) {
  // For each team, a header and then the stages.
  extern __shared__ __align__(1024) u8 memory[];
  auto header_of = [&](int team) -> Header& {
    return *reinterpret_cast<Header*>(memory + team * (HEADER_BYTES + call.stages * STAGE_BYTES));
  };
  auto ring_of = [&](int team) { return Ring{shared_address(&header_of(team)), call.stages}; };
  const int warp = warp_index(), team = warp < 8 ? warp / WARPS : warp - 8;
  const u32 stages = shared_address(&header_of(team)) + HEADER_BYTES;

  let_next_kernel_start();
  if (threadIdx.x == 256) prefetch(queries), prefetch(cache);
  for (int each = 0; each < call.teams; ++each) ring_of(each).init(WARPS);
  __syncthreads();

  if (warp < 8) {
    take_registers<232>();
    if (team < call.teams)
      Attender{call, header_of(team), ring_of(team), stages, team, warp % WARPS}.run();
  } else {
    give_registers<40>();
    if (team < call.teams)
      Loader{call, queries, cache, header_of(team), ring_of(team), stages}.run(team);
  }
}
