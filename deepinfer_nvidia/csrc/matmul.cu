// out = x times the transposed weight, in bfloat16 with float32 sums.
//
// The inner dimension is summed in order and never split, so every tiling gives the same bits.
// One warp loads, and GROUPS groups of four warps multiply 64 rows by COLUMNS columns each. The
// blocks of a cluster take tiles above each other, and each loads a part of the weight for all.
//
// Also defined by the caller: DEPTH, the runs of 64 inner values in a stage; GATED, if the weight's
// rows are gate and up in turn; GELU, in place of SiLU; OUT_BYTES, the size of an output; and
// CHUNK_BYTES and BUFFERS: a warp's outputs leave in chunks that are so wide, through so many buffers.

#include "ptx.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4 * GROUPS;
// What one thread's two neighbouring sums become.
constexpr int PAIR_BYTES = GATED ? OUT_BYTES : 2 * OUT_BYTES;
constexpr int BUFFER_BYTES = 16 * CHUNK_BYTES;
// Clusters walk this many rows for each run of columns, which keeps both operands in L2.
constexpr int BAND_ROWS = 2048;

struct Product {
  const u16* bias;
  int rows, columns, steps;
  int held_rows;  // Of a tile's rows of x. The tensor cores read on, into rows that nobody stores.
  int stages;
  int early_stages;  // So many get their weights before the previous kernel has ended.
  int cluster_size;
  int streams;  // Whether the weight is read about once.
};

// Which tiles this block computes.
struct Tiling {
  int cluster_size, rank, tiles_down, tiles_across, last_row;

  DEVICE Tiling(const Product& product)
      : cluster_size(product.cluster_size),
        rank(blockIdx.x % cluster_size),
        tiles_down(ceil_div(product.rows, 64 * GROUPS * cluster_size)),
        tiles_across(ceil_div(product.columns, COLUMNS)),
        last_row(max(product.rows - product.held_rows, 0)) {}

  DEVICE int first() const { return blockIdx.x / cluster_size; }
  DEVICE int stride() const { return gridDim.x / cluster_size; }
  DEVICE int end() const { return tiles_down * tiles_across; }

  // Return the first row as x, and the first column as y. The TMA is slow past the edge of x, so
  // the last tile overlaps the one above it, and stores the same bits again.
  DEVICE int2 corner(int tile) const {
    int band = BAND_ROWS / (64 * GROUPS * cluster_size), top = tile / (band * tiles_across) * band;
    int within = tile - top * tiles_across, tall = min(tiles_down - top, band);
    const int row = ((top + within % tall) * cluster_size + rank) * 64 * GROUPS;
    return {min(row, last_row), within / tall * COLUMNS};
  }
};

DEVICE int stage_bytes(const Product& product) {
  return DEPTH * (product.held_rows + COLUMNS) * ROW_BYTES;
}

DEVICE void load(const Product& product, const TensorMap& x, const TensorMap& weight, Ring ring,
                 u32 stages) {
  const Tiling tiling(product);
  const int weight_offset = COLUMNS / product.cluster_size * tiling.rank;
  const u16 cluster = (1 << product.cluster_size) - 1;
  const u64 policy = product.streams ? evict_first() : evict_normally();

  auto load_x = [&](int stage, int step, int row) {
    u32 to = stages + stage * stage_bytes(product);
    UNROLL for (int run = 0; run < DEPTH; ++run)
      load_tile(to + run * product.held_rows * ROW_BYTES, ring.filled(stage), x,
                64 * (step * DEPTH + run), row);
  };
  auto load_weight = [&](int stage, int step, int column) {
    u32 to = stages + stage * stage_bytes(product) +
             (DEPTH * product.held_rows + weight_offset) * ROW_BYTES;
    arrive_and_expect(ring.filled(stage), stage_bytes(product));
    UNROLL for (int run = 0; run < DEPTH; ++run)
      multicast_tile(to + run * COLUMNS * ROW_BYTES, ring.filled(stage), weight,
                     64 * (step * DEPTH + run), column + weight_offset, cluster, policy);
  };

  // The weight does not depend on the previous kernel, so memory is busy while that one ends.
  // Fetching the next product's weight into L2 as well made a lone request 2 to 10% slower.
  const int2 start = tiling.corner(tiling.first());
  const int early = product.early_stages;
  for (int step = 0; step < early; ++step) load_weight(step, step, start.y);
  await_inputs();
  let_next_kernel_start();
  for (int step = 0; step < early; ++step, ring.advance()) load_x(step, step, start.x);

  for (int tile = tiling.first(), step = early; tile < tiling.end(); tile += tiling.stride()) {
    const int2 corner = tiling.corner(tile);
    for (; step < product.steps; ++step, ring.advance()) {
      ring.await_emptied();
      load_weight(ring.stage, step, corner.y);
      load_x(ring.stage, step, corner.x);
    }
    step = 0;
  }
}

DEVICE float activate(float gate, float up) { return GELU ? geglu(gate, up) : swiglu(gate, up); }

DEVICE void write_pair(u8* to, float first, float second) {
  if constexpr (GATED) *reinterpret_cast<u16*>(to) = to_bfloat16_pair(activate(first, second), 0);
  else if constexpr (OUT_BYTES == 2) *reinterpret_cast<u32*>(to) = to_bfloat16_pair(first, second);
  else *reinterpret_cast<float2*>(to) = {first, second};
}

// Store a warp's 16 rows. They leave through shared memory, while the next tile is multiplied.
DEVICE void store(const Product& product, const TensorMap& out, float (&sums)[COLUMNS / 2],
                  u8* buffers, int row, int column) {
  const int lane = threadIdx.x % 32;
  if (row >= product.rows || column >= product.columns) return;
  if (product.bias) {
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
      int own = column + i / 4 * 8 + lane % 4 * 2 + i % 2;
      sums[i] += from_bfloat16(__ldg(product.bias + min(own, product.columns - 1)));
    }
  }

  constexpr int SUMS = CHUNK_BYTES / PAIR_BYTES;  // Of one thread, in one chunk.
  const int line = lane / 4 * CHUNK_BYTES, swizzle = line / 8 & (CHUNK_BYTES - 16);
  await_stores<0>();
  UNROLL for (int chunk = 0; chunk < COLUMNS / 2 / SUMS; ++chunk) {
    u8* buffer = buffers + chunk % BUFFERS * BUFFER_BYTES;
    if (chunk >= BUFFERS) await_stores<BUFFERS - 1>();
    __syncwarp();
    UNROLL for (int i = 0; i < SUMS; i += 2) {
      const int within = (i / 4 * 4 + lane % 4) * PAIR_BYTES ^ swizzle;
      write_pair(buffer + line + i % 4 * 4 * CHUNK_BYTES + within, sums[chunk * SUMS + i],
                 sums[chunk * SUMS + i + 1]);
    }
    publish_to_tma();
    __syncwarp();
    // The map counts in pairs of bytes.
    const int x = (column / 2 * PAIR_BYTES + chunk * CHUNK_BYTES) / 2;
    if (is_elected()) store_tile(out, x, row, shared_address(buffer));
  }
}

DEVICE void multiply(const Product& product, const TensorMap& out, Ring ring, u32 stages,
                     u8* buffers, int warp) {
  const Tiling tiling(product);
  const int lane = threadIdx.x % 32;
  auto release = [&](int stage) {
    if (lane < tiling.cluster_size) arrive_in_block(ring.emptied(stage), lane);
  };

  float sums[COLUMNS / 2] = {};
  for (int tile = tiling.first(); tile < tiling.end(); tile += tiling.stride()) {
    int previous = 0;
    for (int step = 0; step < product.steps; ++step) {
      const u32 stage = stages + ring.stage * stage_bytes(product);
      const u64 x = describe_tile(stage + warp / 4 * 64 * ROW_BYTES);
      const u64 weight = describe_tile(stage + DEPTH * product.held_rows * ROW_BYTES);
      ring.await_filled();
      begin_products();
      UNROLL for (int i = 0; i < 4 * DEPTH; ++i)
        multiply_shared(sums, x + (i / 4 * product.held_rows * ROW_BYTES + i % 4 * 32) / 16,
                        weight + (i / 4 * COLUMNS * ROW_BYTES + i % 4 * 32) / 16, i || step);
      commit_products();
      await_products<1>();
      if (step) release(previous);
      previous = ring.stage;
      ring.advance();
    }
    await_products<0>();
    pin(sums);
    release(previous);
    const int2 corner = tiling.corner(tile);
    store(product, out, sums, buffers, corner.x + warp * 16, corner.y);
    pin(sums);
  }
  await_stores<0>();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, 1)
    hopper_linear(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
                  const __grid_constant__ TensorMap out, const __grid_constant__ Product product) {
  // The barriers, then the stages, and then each warp's buffers for its outputs.
  extern __shared__ __align__(1024) u8 memory[];
  const Ring ring{shared_address(memory), product.stages};
  const u32 stages = shared_address(memory + 1024);
  const int warp = warp_index(), cluster_size = product.cluster_size;

  if (threadIdx.x == 32 * WARPS) prefetch(weight), prefetch(x), prefetch(out);
  ring.init(WARPS * cluster_size);
  cluster_size > 1 ? sync_cluster() : __syncthreads();

  u8* buffers = memory + 1024 + product.stages * stage_bytes(product);
  if (warp < WARPS)
    multiply(product, out, ring, stages, buffers + warp * BUFFERS * BUFFER_BYTES, warp);
  else if (is_elected())
    load(product, x, weight, ring, stages);

  // The other blocks go on arriving at this one's barriers.
  if (cluster_size > 1) sync_cluster();
}
