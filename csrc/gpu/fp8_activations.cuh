// Quantises activations to e4m3, with one scale per token and 128 values. Config: POWER_OF_TWO_SCALES.
#pragma once
#include "common.cuh"

constexpr int FP8_BLOCK = 128;

INLINE u32 pack_e4m3(float v0, float v1, float v2, float v3) {
  return pack_e4m3_pair(v0, v1) | u32(pack_e4m3_pair(v2, v3)) << 16;
}

INLINE void unpack_e4m3(u32 word, float* values) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const float2 pair = unpack_pair<f16>(widen_e4m3_pair(u16(word >> 16 * i)));
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

// One correction of a product with the reciprocal rounds as a division does, in three instructions.
INLINE float divide(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  return fmaf(fmaf(-estimate, divisor, x), reciprocal, estimate);
}

// Neighbouring lanes hold a block, N values each. The whole warp must call. Returns the block's scale.
template <int N> INLINE float quantize_block(const float (&values)[N], u32 (&packed)[N / 4]) {
  float largest = 1e-10f;  // keeps the scale of a dormant row, and its reciprocal, finite
  UNROLL for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values[i]));
  UNROLL for (int bit = 1; bit < FP8_BLOCK / N; bit *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, bit));

  float scale = divide(largest, 448.0f, 1.0f / 448.0f);
  // An infinite value makes the scale NaN, which must stay NaN.
  if (POWER_OF_TWO_SCALES && scale == scale) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
  const float reciprocal = quick_reciprocal(scale);
  const auto scaled = [&](int i) { return divide(values[i], scale, reciprocal); };
  UNROLL for (int i = 0; i < N; i += 4)
    packed[i / 4] = pack_e4m3(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
  return scale;
}
