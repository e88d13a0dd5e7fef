// Weights in e4m3. Tensor cores take them as they are.
#pragma once
#include "fp8_activations.cuh"

constexpr int WEIGHT_BITS = 8;

INLINE float value_of(W item, int input) { return to_float(item); }

INLINE void unpack_weights(uint4 vector, float zero, float (&values)[16]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 4; ++i) unpack_e4m3(words[i], values + 4 * i);
}
