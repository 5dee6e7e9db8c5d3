// Writes the format of compact.cuh. A block takes a run of 128 rows.
//
// Each thread takes a quarter of four neighbouring rows, so that its sums are neighbours too.

#include "compact.cuh"

struct Compaction {
  const u32* weights;
  u8* tiles;
  float* scales;  // For each row, what its sums must be multiplied by.
  int* tile_bytes;  // For each run.
  int steps;
};

struct Rows {
  const u32* pairs;
  int steps;
  u32 factors[4];

  DEVICE u32 pair(int row, int eighth) const { return pairs[row * 32 * steps + 4 * eighth]; }

  // Rows are never scaled down, which could round their smallest weights.
  DEVICE float choose_scale(int row) {
    u32 peaks = 0;
    for (int i = 0; i < 8 * steps; ++i) peaks = __vmaxu2(peaks, pair(row, i) & 0x7F807F80);
    int exponent = max(peaks >> 23, peaks >> 7 & 255);
    UNROLL for (int distance = 1; distance < 4; distance *= 2)
      exponent = max(exponent, __shfl_xor_sync(ALL_LANES, exponent, distance));
    exponent = max(min(exponent, 127), 1);
    factors[row] = (254 - exponent << 7) * 0x10001;
    return __int_as_float(exponent << 23);
  }

  // Return whether the thread needs a record.
  DEVICE bool read(Slice (&slices)[4], int step) const {
    u32 unusual = 0;
    UNROLL for (int slice = 0; slice < 4; ++slice) {
      Fragments scaled;
      UNROLL for (int i = 0; i < 8; ++i) {
        const int row = i % 2 * 2 + i / 4;
        scaled[i] = multiply_pairs(pair(row, 8 * step + 2 * slice + i / 2 % 2), factors[row]);
      }
      const uint2 fars = (slices[slice] = Slice::of(scaled)).fars;
      unusual |= fars.x ^ USUAL_FAR_NIBBLES | fars.y ^ USUAL_FAR_NIBBLES;
    }
    return unusual;
  }
};

extern "C" __global__ void __launch_bounds__(128) compact_weights(Compaction call) {
  __shared__ int records_of_warp[4];
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const u64 first_row = u64(blockIdx.x) * 128 + thread / 4 * 4;
  await_inputs();

  Rows rows{call.weights + first_row * 32 * call.steps + thread % 4, call.steps};
  UNROLL for (int row = 0; row < 4; ++row) call.scales[first_row + row] = rows.choose_scale(row);

  Slice slices[4];
  int records = 0;
  for (int step = 0; step < call.steps; ++step)
    records = max(records, __syncthreads_count(rows.read(slices, step)));
  // Tiles begin on lines of the cache. The headers take as much as a record.
  const int lines = ceil_div((1 + records) * RECORD_BYTES, 128);
  const int bytes = min(HEADERS + 128 * lines, FULL_TILE_BYTES);
  call.tile_bytes[blockIdx.x] = bytes;

  u8* tile = call.tiles + u64(blockIdx.x) * call.steps * FULL_TILE_BYTES;
  for (int step = 0; step < call.steps; ++step, tile += bytes) {
    const u32 lanes = __ballot_sync(ALL_LANES, rows.read(slices, step));
    Header header = Header::of_full_tile(warp);
    if (bytes < FULL_TILE_BYTES) {
      records_of_warp[warp] = __popc(lanes);
      __syncthreads();
      header = {lanes, HEADERS + RECORD_BYTES};
      for (int i = 0; i < warp; ++i) header.records += RECORD_BYTES * records_of_warp[i];
      __syncthreads();
      reinterpret_cast<Header*>(tile + HEADERS)[warp] = header;
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint4*>(tile + i * SLICE_BYTES)[thread] = slices[i].lows;
      reinterpret_cast<uint2*>(tile + i * SLICE_BYTES + LOW_BYTES)[thread] = slices[i].nears;
      if (header.has_record(lane))
        reinterpret_cast<uint2*>(tile + header.record(lane))[i] = slices[i].fars;
    }
  }
}
