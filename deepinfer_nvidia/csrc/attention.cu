// Paged causal attention, for prefill, decode and verification. Read attention.cuh first.
//
// A block has BLOCK_GROUPS groups of four warps, two or three, each of which attends for 64 lines.
// GROUPS of them form a *team*, which works on one tile at a time and has a loader of its own.
//
// Also defined by the caller: HEAD_DIM; KV_HEADS; GROUP, the query heads for each key head; and
// whether there are SINKS, the scores are CAPPED, and the cache is in FP8.

#include "attention_loader.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int ATTENDERS = 4 * BLOCK_GROUPS;
// A thread's registers. With 232, the loop over a prompt's pages would spill.
constexpr int REGISTERS = GROUPS > 2 ? 160 : BLOCK_GROUPS > 2 ? 152 : GROUPS > 1 ? 240 : 232;
constexpr int LOADER_REGISTERS = GROUPS > 2 ? 32 : BLOCK_GROUPS > 2 ? 56 : GROUPS > 1 ? 24 : 40;
// So many tiles of a wide head's queries wait in 32 KB after the stages. Registers hold the others.
constexpr int PARKED = WIDE_HEAD ? TILES / GROUPS : 0, HELD = TILES - PARKED;

using Queries = u32[HELD ? 16 * HELD : 1];

// A thread has two lines, 8 apart, and a quarter of each one's keys and channels.
struct Attender {
  const Attention& call;
  Header& header;
  Ring ring;
  u32 stages;
  int team, warp;
  int oldest[2];  // The first key that each line sees.

  DEVICE int line(int which) const { return 16 * warp + threadIdx.x % 32 / 4 + 8 * which; }

  DEVICE void release(int stage) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.emptied(stage));
  }

  // The groups of a team take turns at the tensor cores, so that one weighs while one multiplies.
  DEVICE void await_turn() const {
    if constexpr (GROUPS > 1) sync_threads(4 + warp / 4, 256);
  }

  DEVICE void end_turn() const {
    if constexpr (GROUPS > 1) signal_threads(4 + (warp / 4 + 1) % GROUPS, 256);
  }

  DEVICE u16* out_of(const Job& job, int line) const {
    const i64 token = job.token + line / GROUP;
    return call.out + ((token * KV_HEADS + job.kv_head) * GROUP + line % GROUP) * HEAD_DIM;
  }

  DEVICE float* partial_of(const Job& job, int part, int line) const {
    const i64 slot = job.first_slot + part;
    return call.partials + ((slot * KV_HEADS + job.kv_head) * LINES + line) * PARTIAL_FLOATS;
  }

  DEVICE float sink_of(const Job& job, int line) const {
    return SINKS ? __ldg(call.sinks + job.kv_head * GROUP + line % GROUP) : 0;
  }

  DEVICE u32 parking() const { return stages + call.stages * STAGE_BYTES; }

  DEVICE void park_queries(int lines) const {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 4 * PARKED; ++i) {
      const int row = 16 * warp + i % 4 * 4 + lane / 8;
      const u32 offset = (i / 4 * LINES + row) * ROW_BYTES + lane % 8 * 16;
      const u32 from = stages + ring.stage * STAGE_BYTES + HELD * LINES * ROW_BYTES + offset;
      *in_shared(parking() + offset) = row < lines ? *in_shared(from) : uint4{};
    }
    publish_to_tma();
    sync_threads(7 + warp / 4, 128);
  }

  DEVICE void read_queries(Queries& queries, int lines) const {
    if constexpr (PARKED) park_queries(lines);
    const int lane = threadIdx.x % 32;
    const u32 row = stages + ring.stage * STAGE_BYTES + (16 * warp + lane % 16) * ROW_BYTES;
    UNROLL for (int step = 0; step < 4 * HELD; ++step)
      load_fragment(queries + 4 * step, row + step / 4 * LINES * ROW_BYTES +
                                            16 * ((step % 4 * 2 + lane / 16) ^ lane % 8));
    UNROLL for (int i = 0; i < 16 * HELD; ++i) queries[i] = line(i % 2) < lines ? queries[i] : 0;
    pin(queries);
    // Without a fence the stage's release would not wait for these reads, which can be slow.
    publish_to_tma();
  }

  DEVICE void start_scores(Scores& scores, const Queries& queries) const {
    const u64 keys = describe_tile(stages + ring.stage * STAGE_BYTES);
    const u64 parked = describe_tile(parking() + warp / 4 * 64 * ROW_BYTES);
    begin_products();
    UNROLL for (int step = 0; step < HEAD_DIM / 16; ++step) {
      const u64 own_keys = keys + (step / 4 * TILE_BYTES + step % 4 * 32) / 16;
      const u64 own_parked = parked + ((step / 4 - HELD) * LINES * ROW_BYTES + step % 4 * 32) / 16;
      if (step < 4 * HELD) multiply_registers<false>(scores, queries + 4 * step, own_keys, step);
      else multiply_shared(scores, own_parked, own_keys, step);
    }
    commit_products();
  }

  DEVICE void start_mixing(Softmax& softmax, Weights& weights, int stage) const {
    const u64 values = describe_tile(stages + stage * STAGE_BYTES + TILES * TILE_BYTES, TILE_BYTES);
    pin(softmax.mixed), pin(weights);
    begin_products();
    UNROLL for (int step = 0; step < PAGE / 16; ++step)
      multiply_registers<true>(softmax.mixed, weights + 4 * step, values + step * ROW_BYTES, true);
    commit_products();
  }

  DEVICE bool reads(const Visit& visit, int which) const {
    const int token = line(which) / GROUP;
    return visit.first <= token && token < visit.end;
  }

  DEVICE void adjust(Scores& scores, int flags) const {
    pin(scores);
    if constexpr (CAPPED) cap(scores, call.steepness);
    if (!(flags & (HIDES_OLD | HIDES_NEW))) return;
    const Visit visit = header.visits[ring.stage];
    UNROLL for (int which = 0; which < 2 && WINDOW && flags & HIDES_OLD; ++which)
      mask<true>(scores, which, oldest[which] - visit.position);
    UNROLL for (int which = 0; which < 2 && flags & HIDES_NEW; ++which)
      mask<false>(scores, which, reads(visit, which) ? visit.reach + line(which) / GROUP : 0);
  }

  DEVICE void weigh(Softmax& softmax, Weights& weights, Scores& scores, int flags) const {
    adjust(scores, flags);
    bool restarts[2] = {};
    if (flags & STARTS_SEGMENT) {
      const Visit visit = header.visits[ring.stage];
      restarts[0] = reads(visit, 0), restarts[1] = reads(visit, 1);
      softmax.end_segment(restarts);
    } else if (!softmax.weigh(weights, scores, call.scale)) {
      return;
    }
    softmax.raise_peaks(scores, call.scale, restarts);
    softmax.weigh(weights, scores, call.scale);
  }

  // In its turn a group mixes one page and scores the next. It must not weigh before both have
  // ended: the assembler would give the new weights the registers that the first still reads.
  DEVICE void attend(Softmax& softmax, Queries& queries, int visits) {
    Weights weights;
    Scores scores = {};
    ring.await_filled();
    start_scores(scores, queries);
    const int first_flags = header.visits[ring.stage].flags;
    await_products<0>();
    adjust(scores, first_flags);
    softmax.raise_peaks(scores, call.scale, {true, true});
    softmax.weigh(weights, scores, call.scale);
    int previous = ring.stage;
    ring.advance();
    for (int visit = 1; visit < visits; ++visit) {
      pin(scores);
      await_turn();
      start_mixing(softmax, weights, previous);
      ring.await_filled();
      const int flags = header.visits[ring.stage].flags;
      start_scores(scores, queries);
      end_turn();
      await_products<1>();
      pin(softmax.mixed), pin(weights);
      release(previous);
      softmax.add_mass(weights);
      pin(softmax.mass);
      await_products<0>();
      weigh(softmax, weights, scores, flags);
      previous = ring.stage;
      ring.advance();
    }
    start_mixing(softmax, weights, previous);
    await_products<0>();
    pin(softmax.mixed), pin(weights), pin(queries);
    release(previous);
    softmax.add_mass(weights);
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
                     KV_HEADS * LINES * PARTIAL_FLOATS, job.parts, i % SHARERS * 4,
                     sink_of(job, i / SHARERS));
  }

  DEVICE void run() {
    if (warp / 4 == GROUPS - 1) end_turn();
    // An offset of 0 that the compiler cannot know keeps this in local memory.
    float4 total[HEAD_DIM / 8 + WIDE_HEAD];
    const int offset = WIDE_HEAD ? call.teams - 1 : 0;
    while (true) {
      ring.await_filled();
      const Job job = header.jobs[ring.stage];
      if (!job.visits) return;
      UNROLL for (int which = 0; which < 2 && WINDOW; ++which) {
        const int token = min(line(which) / GROUP, job.tokens - 1);
        const i64* listed = call.positions + job.token + token;
        oldest[which] = oldest_key(job.position < 0 ? int(__ldcg(listed)) : job.position + token);
      }
      Queries queries = {};
      read_queries(queries, job.tokens * GROUP);
      release(ring.stage);
      ring.advance();

      Softmax softmax(total + offset, line(0) < job.tokens * GROUP);
      attend(softmax, queries, job.visits);
      softmax.finish();
      UNROLL for (int which = 0; which < 2; ++which) {
        const bool real = line(which) < job.tokens * GROUP;
        if (job.parts == 1)
          softmax.store(out_of(job, line(which)), which, real, sink_of(job, line(which)));
        else if (real) softmax.store_partial(partial_of(job, job.part, line(which)), which);
      }
      if (job.parts > 1) merge_if_last(job);
    }
  }
};

// The loaders are in one more group, which gives most of its registers to the others.
extern "C" __global__ void __launch_bounds__(32 * ATTENDERS + 128, 1)
    hopper_attention(const __grid_constant__ TensorMap queries,
                     const __grid_constant__ TensorMap cache,
                     const __grid_constant__ Attention call) {
  // For each team, a header and then the stages.
  extern __shared__ __align__(1024) u8 memory[];
  auto header_of = [&](int team) -> Header& {
    return *reinterpret_cast<Header*>(memory + team * (HEADER_BYTES + call.stages * STAGE_BYTES));
  };
  auto ring_of = [&](int team) { return Ring{shared_address(&header_of(team)), call.stages}; };
  const int warp = warp_index();
  const int team = FP8 ? 0 : warp < ATTENDERS ? warp / WARPS : warp - ATTENDERS;
  Header& header = header_of(team);
  const u32 stages = shared_address(&header) + HEADER_BYTES;

  let_next_kernel_start();
  if (threadIdx.x == 32 * ATTENDERS) prefetch(queries), prefetch(cache);
  if (FP8 && threadIdx.x < call.stages)
    init_barrier(shared_address(header.landed + threadIdx.x), 1);
  for (int each = 0; each < call.teams; ++each) ring_of(each).init(WARPS, FP8 ? WIDENERS : 1);
  __syncthreads();

  if (warp < ATTENDERS) {
    take_registers<REGISTERS>();
    if (FP8 && GROUPS == 1 && warp >= WARPS) widen_pages(header, ring_of(0), stages, warp % 4);
    else if (team < call.teams)
      Attender{call, header, ring_of(team), stages, team, warp % WARPS}.run();
  } else {
    give_registers<LOADER_REGISTERS>();
    if (warp - ATTENDERS < call.teams)
      Loader{call, queries, cache, header, ring_of(team), stages}.run(team);
    else if (FP8 && GROUPS > 1) widen_pages(header, ring_of(0), stages, warp % 4 - 1);
  }
}
