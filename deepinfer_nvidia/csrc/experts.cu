// Each pick's row of x times its expert's matrix, in bfloat16 with float32 sums. `experts.py`
// describes the weights' layout. The inner dimension is summed in order, whatever the tiles.
//
// The product is formed transposed, so that a tile is 128 rows of a matrix by only as many picks as
// the expert has. One warp claims tiles, one thread loads their weights, and four warps gather
// their rows of x. Two groups of four warps take the tiles in turn, so that one multiplies while
// the other stores.
//
// Defined by the caller: PICKS, the most that a tile may have; GATED; and GELU, in place of SiLU.

#include "ptx.cuh"
#include "wgmma.cuh"

constexpr int WEIGHT_BYTES = 128 * ROW_BYTES;
constexpr int TILES_IN_FLIGHT = 4, PICK_STEP = 16;
// Tiles walk so many runs of an expert's picks for each run of its rows, which keeps both in L2.
constexpr int BAND = 8;
enum NamedBarrier { FIRST_GROUPS_TURN = 1, SECOND_GROUPS_TURN };

struct Product {
  const uint4* x;
  const u8* weights;
  const int *picks, *counts;  // As in `PickLists`.
  const float* factors;
  u8* out;
  u32* claims;  // Each tile adds one, and the last makes it zero again.
  int experts, total, picks_per_row;
  int x_stride;  // In units of 16 bytes.
  int tiles_across, steps, stages;
  int room;  // For so many picks in a stage.
  int streams;  // Whether most weights are read only once.
};

struct alignas(16) Tile {
  u32 picks[PICKS];
  float factors[PICKS];
  u32 sources[PICKS];  // Where each pick's row of x begins.
  int expert, across;
  int count;  // Zero: the work is done.
};

// The barriers, then the stages, the tiles, and what `ListedPicks` keeps.
struct Memory {
  Ring queue, ring;  // Of the tiles, and of the stages.
  u32 wanted, stages, stage_bytes;
  Tile* tiles;

  DEVICE Memory(u8* start, const Product& product)
      : queue{shared_address(start), TILES_IN_FLIGHT},
        ring{queue.filled(TILES_IN_FLIGHT), product.stages},
        wanted(ring.filled(product.stages)),
        stages(shared_address(start + 1024)),
        stage_bytes(WEIGHT_BYTES + product.room * ROW_BYTES),
        tiles(reinterpret_cast<Tile*>(start + 1024 + product.stages * stage_bytes)) {}

  DEVICE u32 stage() const { return stages + ring.stage * stage_bytes; }

  DEVICE const Tile& await_tile() const {
    queue.await_filled();
    return tiles[queue.stage];
  }
};

// Finds tiles among up to 32 picks, which no kernel has listed. A lane holds each.
struct LoosePicks {
  int expert = -1, rank, tiles;
  float factor = 0;

  DEVICE LoosePicks(const Product& product, int2*) {
    const int lane = threadIdx.x % 32;
    if (lane < product.total) expert = __ldcg(product.picks + lane);
    if (GATED && lane < product.total) factor = __ldcg(product.factors + lane);
    const int leader = __ffs(__match_any_sync(ALL_LANES, expert)) - 1;
    const u32 leaders = __ballot_sync(ALL_LANES, expert >= 0 && lane == leader);
    rank = expert < 0 ? -1 : __popc(leaders & (1u << leader) - 1);
    tiles = __popc(leaders) * product.tiles_across;
  }

  DEVICE void describe(const Product& product, int index, Tile& tile) const {
    const int lane = threadIdx.x % 32;
    const bool mine = rank == index / product.tiles_across;
    const u32 members = __ballot_sync(ALL_LANES, mine);
    if (!mine) return;
    const int place = __popc(members & (1u << lane) - 1);
    tile.picks[place] = lane, tile.factors[place] = factor;
    tile.sources[place] = lane / product.picks_per_row * product.x_stride;
    tile.expert = expert, tile.across = index % product.tiles_across, tile.count = __popc(members);
  }
};

struct ListedPicks {
  int2* ends;  // For each expert, its runs of picks with those of all before it, and its picks.
  int tiles;

  DEVICE ListedPicks(const Product& product, int2* ends) : ends(ends) {
    const int lane = threadIdx.x % 32, each = ceil_div(product.experts, 32);
    const int first = lane * each, end = min(first + each, product.experts);
    int own = 0;
    for (int i = first; i < end; ++i) {
      const int count = __ldcg(product.counts + i);
      ends[i] = {own += ceil_div(count, product.room), count};
    }
    int sum = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    for (int i = first; i < end; ++i) ends[i].x += sum - own;
    tiles = __shfl_sync(ALL_LANES, sum, 31) * product.tiles_across;
    __syncwarp();
  }

  DEVICE void describe(const Product& product, int index, Tile& tile) const {
    const int lane = threadIdx.x % 32, across = product.tiles_across;
    int before = 0;
    for (int i = lane; i < product.experts; i += 32) before += ends[i].x * across <= index;
    const int expert = __reduce_add_sync(ALL_LANES, before);
    const int start = expert ? ends[expert - 1].x : 0, runs = ends[expert].x - start;
    const int top = (index - start * across) / (BAND * across) * BAND;
    const int within = index - (start + top) * across, tall = min(runs - top, BAND);

    // Runs differ in length by at most one step, since a short one would load its weights in vain.
    const int run = top + within % tall, steps = ceil_div(ends[expert].y, PICK_STEP);
    const int each = steps / runs, longer = steps % runs;
    const int first = PICK_STEP * (run * each + min(run, longer));
    const int count = min(PICK_STEP * (each + (run < longer)), ends[expert].y - first);

    const int* list = product.picks + i64(expert) * product.total + first;
    int picks[(PICKS + 31) / 32];
    UNROLL for (int i = 0; 32 * i < PICKS; ++i)
      picks[i] = __ldcg(list + min(32 * i + lane, count - 1));
    UNROLL for (int i = 0; 32 * i < PICKS; ++i) {
      const int place = min(32 * i + lane, PICKS - 1);
      if (GATED) tile.factors[place] = __ldcg(product.factors + picks[i]);
      tile.picks[place] = picks[i];
      tile.sources[place] = u32(picks[i]) / product.picks_per_row * product.x_stride;
    }
    tile.expert = expert, tile.across = within / tall, tile.count = count;
  }
};

// Tiles differ in size, and multiprocessors in their share of the memory's bandwidth. So after its
// first, a block claims each tile only when it is about to need one.
template <class Picks>
DEVICE void claim(const Product& product, Memory memory) {
  const bool leads = threadIdx.x % 32 == 0;
  auto post = [&](auto describe) {
    memory.queue.await_emptied();
    describe(memory.tiles[memory.queue.stage]);
    __syncwarp();
    if (leads) arrive(memory.queue.filled(memory.queue.stage));
    memory.queue.advance();
  };

  // The second product's picks are older than the previous kernel, which has waited for them.
  if (GATED) await_inputs();
  const Picks picks(product, reinterpret_cast<int2*>(memory.tiles + TILES_IN_FLIGHT));
  for (int index = blockIdx.x, parity = 0; index < picks.tiles; parity ^= 1) {
    post([&](Tile& tile) { picks.describe(product, index, tile); });
    if (picks.tiles <= gridDim.x) break;
    await_inputs();
    await_phase(memory.wanted, parity);
    if (leads) index = gridDim.x + atomicInc(product.claims, picks.tiles - 1);
    index = __shfl_sync(ALL_LANES, index, 0);
  }
  for (int group = 0; group < 2; ++group) post([](Tile& tile) { tile.count = 0; });
  await_inputs();  // The next kernel takes this one's end for the end of all before it.
}

// This does not wait for the previous kernel, so memory is busy while that one ends. Fetching the
// second product's weights into L2 as well made a lone request's layer 1 to 4% slower.
DEVICE void load_weights(const Product& product, Memory memory) {
  const u64 policy = product.streams ? evict_first() : evict_normally();
  for (;; memory.queue.advance()) {
    const Tile& tile = memory.await_tile();
    if (!tile.count) return;
    const u64 first_step = u64(tile.expert * product.tiles_across + tile.across) * product.steps;
    const u8* from = product.weights + first_step * WEIGHT_BYTES;
    ROLLED for (int step = 0; step < product.steps; ++step, from += WEIGHT_BYTES) {
      const u32 filled = memory.ring.filled(memory.ring.stage);
      memory.ring.await_emptied();
      arrive_and_expect(filled, WEIGHT_BYTES);
      load_bytes(memory.stage(), filled, from, WEIGHT_BYTES, policy);
      if (step == product.steps / 2) arrive(memory.wanted);
      memory.ring.advance();
    }
  }
}

// Each thread copies 16 bytes of every sixteenth row. Every copy has a condition, also where it is
// known to hold: the assembler would otherwise pass all the addresses through one register.
template <int PASSES>
DEVICE void gather_tile(const Product& product, Memory& memory, const Tile& tile, int count) {
  if constexpr (16 * PASSES < PICKS)
    if (count > 16 * PASSES) return gather_tile<PASSES / 2 * 2 + 2>(product, memory, tile, count);

  const int row = threadIdx.x % 128 / 8, chunk = threadIdx.x % 8;
  const u32 own = WEIGHT_BYTES + row * ROW_BYTES + (chunk ^ row % 8) * 16;
  u32 sources[PASSES];
  UNROLL for (int i = 0; i < PASSES; ++i) sources[i] = tile.sources[16 * i + row] + chunk;
  const uint4* from = product.x;
  ROLLED for (int step = 0; step < product.steps; ++step, from += 8) {
    u32 to[] = {memory.stage() + own};
    pin(to);
    memory.ring.await_emptied();
    UNROLL for (int i = 0; i < PASSES; ++i)
      begin_copy_if(16 * i < count - row, to[0] + 16 * i * ROW_BYTES, from, sources[i]);
    arrive_after_copies(memory.ring.filled(memory.ring.stage));
    memory.ring.advance();
  }
}

DEVICE void gather(const Product& product, Memory memory) {
  await_inputs();
  for (;; memory.queue.advance()) {
    const Tile& tile = memory.await_tile();
    const int count = __shfl_sync(ALL_LANES, tile.count, 0);
    if (!count) return;
    gather_tile<1>(product, memory, tile, count);
    // Any sooner, and the next kernels would sit waiting where a shared expert could run.
    let_next_kernel_start();
  }
}

using Sums = float[2][PICKS / 2];

// The tensor cores read on past the tile's picks, into sums that nobody stores.
template <int WIDTH>
DEVICE void add_up(const Product& product, Memory& memory, Sums& sums, int count, int group) {
  if constexpr (WIDTH < PICKS)
    if (count > WIDTH) return add_up<WIDTH + PICK_STEP>(product, memory, sums, count, group);

  using Part = float[WIDTH / 2];
  Ring& ring = memory.ring;
  auto release = [&](int stage) {
    if (threadIdx.x % 32 == 0) arrive(ring.emptied(stage));
  };
  int previous = 0;
  ROLLED for (int step = 0; step < product.steps; ++step) {
    const u64 weights = describe_tile(memory.stage());
    ring.await_filled();
    begin_products();
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int part = 0; part < 2; ++part)
        multiply_shared(reinterpret_cast<Part&>(sums[part]),
                        weights + (part * 64 * ROW_BYTES + 32 * i) / 16,
                        weights + (WEIGHT_BYTES + 32 * i) / 16, i || step);
    }
    commit_products();
    await_products<1>();
    if (step) release(previous);
    previous = ring.stage;
    ring.advance();
  }
  signal_threads(SECOND_GROUPS_TURN - group, 256);
  await_products<0>();
  pin(sums[0]), pin(sums[1]);
  release(previous);
}

// The weights' rows are so ordered that a thread has four neighbouring sums of each of its picks.
DEVICE void store(const Product& product, const Sums& sums, const Tile& tile, int count) {
  constexpr int EACH = GATED ? 2 : 4;
  const u32 row_bytes = product.tiles_across * 64 * EACH;
  const int own = threadIdx.x % 4 * 2;
  u8* out = product.out + (tile.across * 32 + threadIdx.x % 128 / 4) * 2 * EACH;
  UNROLL for (int first = 0; first < PICKS; first += 8) {
    if (first % PICK_STEP == 0 && first >= count) return;
    UNROLL for (int next = 0; next < 2; ++next) {
      const int place = first + own + next, i = first / 2 + next;
      u8* to = out + u64(tile.picks[place]) * row_bytes;
      if constexpr (GATED) {
        auto activate = [&](int at) {
          return (GELU ? geglu : swiglu)(sums[0][at], sums[1][at]) * tile.factors[place];
        };
        store_if(place < count, to, to_bfloat16_pair(activate(i), activate(i + 2)));
      } else {
        store_if(place < count, to, to_bfloat16_pair(sums[0][i], sums[1][i]),
                 to_bfloat16_pair(sums[0][i + 2], sums[1][i + 2]));
      }
    }
  }
}

DEVICE void multiply(const Product& product, Memory memory, int group) {
  Ring &queue = memory.queue, &ring = memory.ring;
  auto pass_over_a_tile = [&] {
    const int end = ring.stage + product.steps;
    ring.stage = end % ring.stages, ring.parity ^= end / ring.stages % 2;
    queue.advance();
  };
  if (group) pass_over_a_tile(), signal_threads(FIRST_GROUPS_TURN, 256);

  Sums sums = {};
  for (;; queue.advance(), pass_over_a_tile()) {
    const Tile& tile = memory.await_tile();
    const int count = __shfl_sync(ALL_LANES, tile.count, 0);
    if (!count) return;
    sync_threads(FIRST_GROUPS_TURN + group, 256);
    add_up<PICK_STEP>(product, memory, sums, count, group);
    store(product, sums, tile, count);
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(queue.emptied(queue.stage));
  }
}

extern "C" __global__ void __launch_bounds__(512, 1)
    hopper_experts(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory(shared, product);
  const int warp = warp_index();

  if (!threadIdx.x) init_barrier(memory.wanted, 1);
  memory.queue.init(4), memory.ring.init(4, 1 + 128);
  __syncthreads();

  if (warp < 8) {
    if constexpr (PICKS > 64) take_registers<224>();
    multiply(product, memory, warp / 4);
  } else {
    if constexpr (PICKS > 64) give_registers<32>();
    if (warp < 12) gather(product, memory);
    else if (warp == 12 && product.counts) claim<ListedPicks>(product, memory);
    else if (warp == 12) claim<LoosePicks>(product, memory);
    else if (warp == 13 && is_elected()) load_weights(product, memory);
  }
}
