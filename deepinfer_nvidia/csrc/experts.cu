// Each pick's row of x through its expert's two matrices, in bfloat16 with float32 sums. The
// weights are those of compact.cuh. The inner dimension is summed in order, whatever the tiles.
//
// The products are formed transposed, so that a tile is some rows of a matrix by only as many picks
// as the expert has. One warp claims tiles, one thread loads their weights, and four warps gather
// their rows of x. GROUPS groups of four warps each multiply a run of 128 rows, so that one of two
// widens its weights while the other has the tensor cores.
//
// Defined by the caller: GROUPS; PICKS, the most that a tile may have; and GELU, in place of SiLU.

#include "experts_queue.cuh"
#include "wgmma.cuh"

// The next tile is claimed so many steps before the last is loaded, and so many are prefetched.
constexpr int NOTICE_STEPS = 10, EARLY_STEPS = 12;
enum NamedBarrier { FIRST_GROUPS_TURN = 1, SECOND_GROUPS_TURN };

DEVICE void load_weights(const Mixture& mixture, Memory memory) {
  const u64 policy = mixture.streams ? evict_first() : evict_normally();
  for (;; memory.queue.advance()) {
    const Tile& tile = memory.await_tile(memory.queue);
    if (!tile.count) return;
    const Product& product = mixture.products[tile.product];
    const u8* from[GROUPS];
    u32 bytes[GROUPS], all_bytes = 0;
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      const u64 first_step = tile.run_in_stack(product, group) * product.steps;
      from[group] = product.weights + first_step * FULL_TILE_BYTES;
      all_bytes += bytes[group] = tile.weight_bytes[group];
    }
    const int notice = min(product.steps, NOTICE_STEPS);
    ROLLED for (int left = product.steps; left; --left) {
      const u32 filled = memory.ring.filled(memory.ring.stage);
      memory.ring.await_emptied();
      arrive_and_expect(filled, all_bytes);
      UNROLL for (int i = 0; i < GROUPS; from[i] += bytes[i], ++i)
        load_bytes(memory.stage() + i * FULL_TILE_BYTES, filled, from[i], bytes[i], policy);
      if (left == notice) arrive(memory.wanted);
      memory.ring.advance();
    }
  }
}

// Each thread copies 16 bytes of every sixteenth row. Every copy has a condition, also where it is
// known to hold: the assembler would otherwise pass all the addresses through one register.
// Addresses from wide multiplications, in place of shifts, made a prefill 3 to 8% slower.
template <int PASSES>
DEVICE void gather_tile(const Product& product, Memory& memory, const Tile& tile, int count) {
  if constexpr (16 * PASSES < PICKS)
    if (count > 16 * PASSES) return gather_tile<PASSES / 2 * 2 + 2>(product, memory, tile, count);

  const int row = threadIdx.x % 128 / 8, chunk = threadIdx.x % 8;
  const u32 own = WEIGHT_BYTES + row * ROW_BYTES + (chunk ^ row % 8) * 16;
  u32 sources[PASSES];
  UNROLL for (int i = 0; i < PASSES; ++i) sources[i] = tile.sources[16 * i + row] + chunk;
  const uint4* from = product.x;
  ROLLED for (int left = product.steps; left; --left, from += 8) {
    u32 to[] = {memory.stage() + own};
    pin(to);
    memory.ring.await_emptied();
    UNROLL for (int i = 0; i < PASSES; ++i)
      begin_copy_if(16 * i < count - row, to[0] + 16 * i * ROW_BYTES, from, sources[i]);
    arrive_after_copies(memory.ring.filled(memory.ring.stage));
    memory.ring.advance();
  }
}

DEVICE void gather(const Mixture& mixture, Memory memory) {
  for (;; memory.ready.advance()) {
    const Tile& tile = memory.await_tile(memory.queue);
    const int count = __shfl_sync(ALL_LANES, tile.count, 0);
    if (!count) return;
    const Product& product = mixture.products[__shfl_sync(ALL_LANES, tile.product, 0)];
    // The scales land with the first stage.
    const int group = threadIdx.x / 32 % 4, own = threadIdx.x % 32 * 4;
    if (group < GROUPS)
      begin_copy(shared_address(tile.scales[group] + own),
                 product.scales + 128 * tile.run_in_stack(product, group) + own);
    memory.ready.await_filled();
    gather_tile<1>(product, memory, tile, count);
    // Any sooner, and the next kernels would sit waiting where a shared expert could run.
    let_next_kernel_start();
    memory.queue.advance();
  }
}

using Sums = float[2][PICKS / 2];

// A thread's weights in the ring's present stage, once that is filled.
struct Stage {
  u32 weights, record, x, emptied;

  DEVICE Stage(const Memory& memory, int group, bool is_full)
      : weights(memory.stage() + group * FULL_TILE_BYTES),
        x(memory.stage() + WEIGHT_BYTES),
        emptied(memory.ring.emptied(memory.ring.stage)) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    Header header = in_shared<Header>(weights + HEADERS)[warp];
    if (is_full) header = Header::of_full_tile(warp);
    u32 own[] = {weights + header.record(lane)};
    pin(own);  // The compiler would branch.
    record = header.has_record(lane) ? own[0] : memory.start;
  }

  DEVICE Slice slice(int i) const {
    const u32 thread = threadIdx.x % 128, from = weights + i * SLICE_BYTES;
    return {in_shared<uint4>(from)[thread], in_shared<uint2>(from + LOW_BYTES)[thread],
            in_shared<uint2>(record)[i]};
  }

  // The tensor cores read on past the tile's picks, into sums that nobody stores.
  template <int WIDTH>
  DEVICE void start(Sums& sums, const Fragments& fragments, int i, bool adds) const {
    UNROLL for (int part = 0; part < 2; ++part)
      multiply_registers<false>(reinterpret_cast<float(&)[WIDTH / 2]>(sums[part]),
                                fragments + 4 * part, move_tile(describe_tile(x), 32 * i), adds);
  }

  // No product may run on into the loop's next pass. The assembler would reserve its registers
  // throughout the kernel, and so for each width.
  DEVICE void finish() const {
    await_products<0>();
    if (threadIdx.x % 32 == 0) arrive(emptied);
  }
};

// A lone group has nothing to hide its reads behind, so it reads each stage a step early.
template <int WIDTH>
DEVICE void add_up_alone(Memory& memory, Sums& sums, int steps, bool is_full) {
  Ring& ring = memory.ring;
  ring.await_filled();
  Stage next(memory, 0, is_full);
  Slice slices[4];
  UNROLL for (int i = 0; i < 4; ++i) slices[i] = next.slice(i);
  int step = 0;
  ROLLED do {
    const Stage stage = next;
    if (step + 1 < steps) ring.advance(), ring.await_filled();
    next = Stage(memory, 0, is_full);
    Fragments fragments[4];
    UNROLL for (int i = 0; i < 4; ++i) slices[i].widen(fragments[i]), pin(fragments[i]);
    UNROLL for (int i = 0; i < 4; ++i) slices[i] = next.slice(i);
    begin_products();
    UNROLL for (int i = 0; i < 4; ++i) stage.start<WIDTH>(sums, fragments[i], i, i || step);
    commit_products();
    stage.finish();
  } while (++step < steps);
  ring.advance();
}

// A group widens half of a stage before its turn, and the rest during its first products.
template <int WIDTH>
DEVICE void add_up_in_turns(Memory& memory, Sums& sums, int steps, bool is_full, int group) {
  int step = 0;
  ROLLED do {
    memory.ring.await_filled();
    const Stage stage(memory, group, is_full);
    Slice slices[2] = {stage.slice(0), stage.slice(1)};
    UNROLL for (int half = 0; half < 2; ++half) {
      Fragments fragments[2];
      UNROLL for (int i = 0; i < 2; ++i) slices[i].widen(fragments[i]), pin(fragments[i]);
      if (!half) {
        UNROLL for (int i = 0; i < 2; ++i) slices[i] = stage.slice(2 + i);
        sync_threads(FIRST_GROUPS_TURN + group, 256);
      }
      begin_products();
      UNROLL for (int i = 0; i < 2; ++i)
        stage.start<WIDTH>(sums, fragments[i], 2 * half + i, half || i || step);
      commit_products();
    }
    signal_threads(SECOND_GROUPS_TURN - group, 256);
    memory.ring.advance();
    stage.finish();
  } while (++step < steps);
}

template <int WIDTH>
DEVICE void add_up(Memory& memory, Sums& sums, int steps, bool is_full, int group, int count) {
  if constexpr (WIDTH < PICKS)
    if (count > WIDTH) return add_up<WIDTH + PICK_STEP>(memory, sums, steps, is_full, group, count);

  if constexpr (GROUPS == 1) add_up_alone<WIDTH>(memory, sums, steps, is_full);
  else add_up_in_turns<WIDTH>(memory, sums, steps, is_full, group);
  pin(sums[0]), pin(sums[1]);
}

// The weights' rows are so ordered that a thread has four neighbouring sums of each of its picks.
template <bool GATED>
DEVICE void store(const Product& product, const Sums& sums, const Tile& tile, int group) {
  constexpr int EACH = GATED ? 2 : 4;
  const u32 row_bytes = product.row_runs * 64 * EACH;
  const int own = threadIdx.x % 4 * 2, quad = threadIdx.x % 128 / 4, count = uniform(tile.count);
  const float4 scales = reinterpret_cast<const float4*>(tile.scales[group])[quad];
  u8* out = product.out + (tile.row_run(product, group) * 32 + quad) * 2 * EACH;
  UNROLL for (int first = 0; first < PICKS; first += 8) {
    if (first % PICK_STEP == 0 && first >= count) return;
    UNROLL for (int next = 0; next < 2; ++next) {
      const int row = first + own + next, i = first / 2 + next;
      const float a = sums[0][i] * scales.x, b = sums[1][i] * scales.y;
      const float c = sums[0][i + 2] * scales.z, d = sums[1][i + 2] * scales.w;
      u8* to = out + u64(tile.picks[row]) * row_bytes;
      if constexpr (GATED) {
        auto activate = [&](float gate, float up) {
          return (GELU ? geglu : swiglu)(gate, up) * tile.factors[row];
        };
        store_if(row < count, to, to_bfloat16_pair(activate(a, b), activate(c, d)));
      } else {
        store_if(row < count, to, to_bfloat16_pair(a, b), to_bfloat16_pair(c, d));
      }
    }
  }
}

DEVICE void multiply(const Mixture& mixture, Memory memory, int group) {
  Sums sums = {};
  if (GROUPS > 1 && group) signal_threads(FIRST_GROUPS_TURN, 256);
  for (Ring& ready = memory.ready;; ready.advance()) {
    const Tile& tile = memory.await_tile(ready);
    const int count = uniform(tile.count);
    if (!count) return;
    const int steps = uniform(mixture.products[tile.product].steps);
    const bool is_full = tile.weight_bytes[group] == FULL_TILE_BYTES;
    add_up<PICK_STEP>(memory, sums, steps, is_full, group, count);
    if (uniform(tile.product)) store<false>(mixture.products[1], sums, tile, group);
    else store<true>(mixture.products[0], sums, tile, group);
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ready.emptied(ready.stage));
  }
}

// A lone token would otherwise wait for memory twice before its first weights arrive.
DEVICE void prefetch_sizes(const Mixture& mixture) {
  auto prefetch_line = [](const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); };
  UNROLL for (const Product& product : mixture.products) {
    const int first = 32 * (blockIdx.x + threadIdx.x * gridDim.x);
    if (first < mixture.experts * product.row_runs) prefetch_line(product.tile_bytes + first);
  }
  if (!threadIdx.x && blockIdx.x <= mixture.experts) prefetch_line(mixture.counters + blockIdx.x);
}

// Memory is idle while the picks are made, and a batch most likely picks the first experts.
DEVICE void prefetch_weights(const Mixture& mixture) {
  const Product& first = mixture.products[0];
  if (blockIdx.x >= mixture.experts * first.row_runs) return;
  const u8* from = first.weights + u64(blockIdx.x) * first.steps * FULL_TILE_BYTES;
  for (int step = 0; step < min(EARLY_STEPS, first.steps); ++step)
    prefetch_bytes(from + step * HEADERS, HEADERS, evict_first());
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS + 256, 1)
    hopper_experts(const __grid_constant__ Mixture mixture) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory(shared, mixture);
  const int warp = uniform(threadIdx.x / 32);

  if (!threadIdx.x) init_barrier(memory.wanted, 1);
  if (threadIdx.x < RECORD_BYTES) shared[threadIdx.x] = u8(USUAL_FAR_NIBBLES);
  memory.queue.init(1), memory.ready.init(4 * GROUPS), memory.ring.init(4 * GROUPS, 1 + 128);
  prefetch_sizes(mixture);
  if (GROUPS > 1 && !warp && is_elected()) prefetch_weights(mixture);
  __syncthreads();

  const int helper = warp - 4 * GROUPS;
  if (helper < 0) {
    if constexpr (GROUPS > 1) take_registers<224>();
    multiply(mixture, memory, warp / 4);
  } else {
    if constexpr (GROUPS > 1) give_registers<32>();
    await_inputs();
    if (helper < 4) gather(mixture, memory);
    else if (helper == 4 && mixture.counts) claim<ListedPicks>(mixture, memory);
    else if (helper == 4) claim<LoosePicks>(mixture, memory);
    else if (helper == 5 && is_elected()) load_weights(mixture, memory);
    else if (helper == 6 && is_elected()) publish(mixture, memory);
  }
}
