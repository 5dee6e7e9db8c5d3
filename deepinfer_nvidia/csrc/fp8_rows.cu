// Rounds the input of `fp8_matmul.cu`, where that has too many rows to do so itself.

#include "fp8_rows.cuh"

constexpr int MAX_ROWS = 32;

struct Rounding {
  Floats x;
  u8* out;
  const int* expert_ids;  // If given, one for each row. They are older than the previous kernel.
  int out_stride, rows_each;
};

extern "C" __global__ void __launch_bounds__(1024) fp8_rows(const __grid_constant__ Rounding all) {
  __shared__ u32 peaks[MAX_ROWS];
  let_next_kernel_start();  // Memory is mostly idle here, so a product may fetch its weights.
  if (threadIdx.x < MAX_ROWS) peaks[threadIdx.x] = 0;
  __syncthreads();

  const int first = blockIdx.x * all.rows_each;
  Floats own = all.x;
  own.values += i64(first) * own.stride;
  own.rows = min(own.rows - first, all.rows_each);
  u8* out = all.out + i64(first) * all.out_stride;
  auto wanted = [&](int row) {
    return !all.expert_ids || __ldcg(all.expert_ids + first + row) >= 0;
  };
  round_rows(own, blockDim.x, peaks, wanted, [&](int row, int place, uint4 codes, float scale) {
    uint4* units = reinterpret_cast<uint4*>(out + row * all.out_stride);
    units[place] = codes;
    if (!place) *reinterpret_cast<float*>(units + own.units) = scale;
  });
}
