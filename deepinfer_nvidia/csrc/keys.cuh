// Integer keys of floats, so that a warp can find the largest in one reduction.
#pragma once

#include "ptx.cuh"

// Below the key of every float, NaN too.
constexpr int TAKEN = -2147483647 - 1;

// Floats and their keys have the same order.
DEVICE int key_of(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? -(bits & 0x7FFFFFFF) : bits;
}

DEVICE float value_of(int key) { return __int_as_float(key < 0 ? -key | TAKEN : key); }
