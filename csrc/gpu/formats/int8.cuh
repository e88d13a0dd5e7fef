// Weights in int8.
#pragma once
#include "common.cuh"

#define FORMAT_INT8

constexpr int WEIGHT_BITS = 8;

INLINE float value_of(W item, int input) { return to_float(item); }

// The byte, offset by 128, becomes the low mantissa bits of 2^23. A conversion instruction is slower.
INLINE void unpack_weights(uint4 vector, float zero, float (&values)[16]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 16; ++i)
    values[i] = __uint_as_float(__byte_perm(words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4)) - 8388736.0f;
}

// Converts the int8 values in bytes 0 and 2, exactly: they become mantissa bits, and the exponent's share
// is subtracted. bf16 has room for only seven, so there the sign bit chooses between 128 and 256.
template <class V> INLINE u32 widen_int8_pair(u32 bytes) {
  if constexpr (same<V, bf16>)
    return subtract_pairs<V>(mask_and_flip(bytes, 0x007f007f, 0x43004300),
                             mask_and_flip(bytes, 0x00800080, 0x43004300));
  else
    return subtract_pairs<V>(mask_and_flip(bytes, 0x00ff00ff, 0x64806480), 0x64806480);
}
