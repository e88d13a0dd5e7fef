// Weights in bf16, fp16 or fp32. Every header in this folder defines the same first three names.
#pragma once
#include "common.cuh"

constexpr int WEIGHT_BITS = 8 * sizeof(W);

// The value at `input` of a row, from the item that holds it, before any scale or zero point.
INLINE float value_of(W item, int input) { return to_float(item); }

// The values in 16 bytes of a row, less their zero point if the format has one.
INLINE void unpack_weights(uint4 vector, float zero, float (&values)[128 / WEIGHT_BITS]) {
  unpack_vector<W>(vector, values);
}
