// `fp8_norm.cuh` as a kernel of its own.

#include "fp8_norm.cuh"

extern "C" __global__ void __launch_bounds__(NORM_THREADS)
    fp8_norm(const __grid_constant__ Norm call) {
  normalize(call, blockIdx.x);
}
