#include "simd.h"

void rms_norm(float *out, const float *x, const float *gain, int64_t rows, int64_t width,
              float eps) {
#pragma omp parallel for if (rows * width > WORTH_SHARING)
  for (int64_t at = 0; at < rows * width; at += width) {
    normalize(out + at, x + at, gain, width, eps);
  }
}

void add_rms_norm(float *out, float *total, const float *x, const float *residual,
                  const float *gain, int64_t rows, int64_t width, float eps, float scale) {
#pragma omp parallel for if (rows * width > WORTH_SHARING)
  for (int64_t at = 0; at < rows * width; at += width) {
#pragma omp simd
    for (int64_t i = at; i < at + width; i++) total[i] = residual[i] + x[i] * scale;
    normalize(out + at, total + at, gain, width, eps);
  }
}
