// Cuts a batch into the items of the attention kernel, once a step. It works on the device, from
// the page tables alone, so one graph serves any sequences and whatever they share.

#include "attention.cuh"

constexpr int THREADS = 1024;
// One thread groups at most this many sequences.
constexpr int MAX_RUN = 64;
constexpr int BUCKETS = 128;

// For each sequence, count the leading pages that it has in common with the one before it. Only
// pages before all their queries are counted. One warp takes a sequence.
//
// Behind a window the tables are stale. But sequences that share a page have the same tokens before
// it, so one's copy of an earlier page serves both.
extern "C" __global__ void count_common_pages(Sequences batch, int* common, int sequences) {
  await_inputs();
  const int sequence = blockIdx.x * blockDim.x / 32 + warp_index(), lane = threadIdx.x % 32;
  if (sequence >= sequences) return;
  int found = 0;
  if (sequence && batch.count(sequence) && batch.count(sequence - 1)) {
    const int past = batch.past(sequence), other_past = batch.past(sequence - 1);
    const int first = oldest_page(max(past, other_past)), limit = min(past, other_past) / PAGE;
    const int *own = batch.pages(sequence), *other = batch.pages(sequence - 1);
    found = first;
    for (int run = 32; run == 32; found += run) {
      const int index = found + lane;
      const u32 differs = __ballot_sync(ALL_LANES, index >= limit || own[index] != other[index]);
      run = differs ? __ffs(differs) - 1 : 32;
    }
    if (found == first) found = 0;
  }
  if (lane == 0) common[sequence] = found;
}

struct Tile {
  int sequence, members, token, tokens, shared_pages;
  int oldest, pages;  // Where the pages that it sees begin and end.
  int visits;         // How many pages it reads.
  int parts;
};

struct Plan {
  const int* common;
  Tile* tiles;
  Queue* queue;
  Item* items;
  u32* arrivals;
  int sequences, group, kv_heads, slots;
  int tile_tokens;
  int fewest, most;  // It takes the sequences that have so many tokens in this step.
  int teams;         // How many items are worked on at once.
};

struct Tally {
  int sequences, tiles, slots;
  u32 visits;
  int buckets[BUCKETS], starts[BUCKETS];
};

DEVICE void add_tile(const Plan& plan, Tally& tally, const Tile& tile) {
  plan.tiles[atomicAdd(&tally.tiles, 1)] = tile;
  atomicAdd(&tally.visits, tile.visits);
}

DEVICE bool takes(const Plan& plan, int count) {
  return plan.fewest <= count && count <= plan.most;
}

// Return how many members a tile should have, if the tiles are to fill whole rounds of the teams.
DEVICE int even_members(const Plan& plan, const Tally& tally) {
  const int most = min(plan.tile_tokens, MAX_MEMBERS), tiles = max(plan.teams / plan.kv_heads, 1);
  const int sequences = max(tally.sequences, 1);
  return ceil_div(sequences, ceil_div(sequences, most * tiles) * tiles);
}

// Make a tile of `first` and of the next sequences that gain by it. Return how many those are.
DEVICE int gather_members(const Sequences& batch, const Plan& plan, Tally& tally, int first,
                          int end, int enough) {
  auto common = [&](int which) { return which < end ? plan.common[which] : 0; };
  const int pages = ceil_div(batch.length(first), PAGE);
  const int oldest = oldest_page(batch.past(first));
  Tile tile{first, 1, batch.start(first), batch.count(first), pages, oldest, pages, pages - oldest};
  int latest = oldest;  // Every member sees the shared pages from this one on.
  for (; tile.members < MAX_MEMBERS; ++tile.members) {
    const int next = first + tile.members, shared = min(tile.shared_pages, common(next));
    if (!shared) break;
    const int own_oldest = oldest_page(batch.past(next));
    latest = max(latest, own_oldest);
    const int saved = shared - latest, lost = (tile.members - 1) * (tile.shared_pages - shared);
    if (saved <= lost || common(next + 1) - latest >= 2 * saved) break;
    const int count = batch.count(next), own = ceil_div(batch.length(next), PAGE);
    if (!takes(plan, count) || tile.tokens + count > plan.tile_tokens) break;
    // Once the members' own pages outweigh the shared ones, even shares of the work matter more.
    if (tile.members >= enough && tile.visits + lost >= 2 * (shared - tile.oldest)) break;
    tile.tokens += count;
    tile.shared_pages = shared;
    tile.visits += lost + max(tile.oldest - own_oldest, 0) + own - shared;
    tile.oldest = min(tile.oldest, own_oldest);
    tile.pages = max(tile.pages, own);
  }
  add_tile(plan, tally, tile);
  return tile.members;
}

DEVICE void cut_sequence(const Sequences& batch, const Plan& plan, Tally& tally, int sequence) {
  const int start = batch.start(sequence), count = batch.count(sequence);
  const int past = batch.past(sequence);
  Tile* tiles = plan.tiles + atomicAdd(&tally.tiles, ceil_div(count, plan.tile_tokens));
  u32 visits = 0;
  // The short tile comes first, where it has the fewest pages to read.
  for (int end = count; end > 0; end -= plan.tile_tokens) {
    const int tokens = min(end, plan.tile_tokens), pages = ceil_div(past + end, PAGE);
    const int oldest = oldest_page(past + end - tokens);
    *tiles++ = {sequence, 1, start + end - tokens, tokens, pages, oldest, pages, pages - oldest};
    visits += pages - oldest;
  }
  atomicAdd(&tally.visits, visits);
}

DEVICE void make_tiles(const Sequences& batch, const Plan& plan, Tally& tally) {
  const int enough = even_members(plan, tally), run = MAX_RUN / enough * enough;
  for (int first = threadIdx.x; first < plan.sequences; first += THREADS) {
    if (plan.common[first] && first % run) continue;  // The thread of an earlier one takes it.
    const int end = min((first / run + 1) * run, plan.sequences);
    int sequence = first;
    do {
      const int count = batch.count(sequence);
      if (!takes(plan, count)) ++sequence;
      else if (count > plan.tile_tokens) cut_sequence(batch, plan, tally, sequence++);
      else sequence += gather_members(batch, plan, tally, sequence, end, enough);
    } while (sequence < end && plan.common[sequence]);
  }
}

// A tile is split if the others would wait for it, and its lines are few enough to merge quickly.
// So fewer than SPLIT_SHARE / kv_heads tiles are, which bounds the slots.
DEVICE int parts_of(const Tile& tile, const Plan& plan, const Tally& tally) {
  const bool lags = u64(tile.visits) * SPLIT_SHARE > u64(tally.visits) * plan.kv_heads;
  const bool pays = tile.visits > 4 + tile.tokens * plan.group / 4;
  return lags && pays ? segment_of(tile.pages - 1) + 1 - segment_of(tile.oldest) : 1;
}

// The longest items go first, so that none starts late. There are four buckets to an octave.
DEVICE int bucket_of(const Tile& tile, int part) {
  int visits = tile.visits;
  if (tile.parts > 1) {
    const int segment = segment_of(tile.oldest) + part;
    const int first = max(first_page_of(segment), tile.oldest);
    const int end = min(first_page_of(segment + 1), tile.pages);
    visits = (end - first) * (end > tile.shared_pages ? tile.members : 1);
  }
  return BUCKETS - 1 - ((__float_as_int(visits) - __float_as_int(1.f)) >> 21);
}

// It never lets the next kernel start early. So attention may read the plan, and the batch, before
// it waits for the kernel just before it.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    plan_attention(Sequences batch, Plan plan) {
  __shared__ Tally tally;
  if (threadIdx.x == 0) tally.sequences = tally.tiles = tally.slots = tally.visits = 0;
  if (threadIdx.x < BUCKETS) tally.buckets[threadIdx.x] = 0;
  await_inputs();
  __syncthreads();
  for (int sequence = threadIdx.x; sequence < plan.sequences; sequence += THREADS)
    if (takes(plan, batch.count(sequence))) atomicAdd(&tally.sequences, 1);
  __syncthreads();
  make_tiles(batch, plan, tally);
  for (int i = threadIdx.x; i < plan.slots * plan.kv_heads; i += THREADS) plan.arrivals[i] = 0;
  __syncthreads();

  for (int index = threadIdx.x; index < tally.tiles; index += THREADS) {
    Tile& tile = plan.tiles[index];
    tile.parts = parts_of(tile, plan, tally);
    for (int part = 0; part < tile.parts; ++part)
      atomicAdd(&tally.buckets[bucket_of(tile, part)], 1);
  }
  __syncthreads();
  if (threadIdx.x <= BUCKETS) {
    int before = 0;
    for (int bucket = 0; bucket < threadIdx.x; ++bucket) before += tally.buckets[bucket];
    if (threadIdx.x < BUCKETS) tally.starts[threadIdx.x] = before;
    else *plan.queue = {before, 0};
  }
  __syncthreads();

  for (int index = threadIdx.x; index < tally.tiles; index += THREADS) {
    const Tile tile = plan.tiles[index];
    const int first_slot = tile.parts > 1 ? atomicAdd(&tally.slots, tile.parts) : 0;
    for (int part = 0; part < tile.parts; ++part)
      plan.items[atomicAdd(&tally.starts[bucket_of(tile, part)], 1)] = {
          tile.sequence, tile.members, tile.token, tile.tokens,
          tile.shared_pages, tile.parts, part, first_slot};
  }
  __threadfence();
}
