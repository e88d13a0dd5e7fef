// Weights in int8.
#pragma once
#include "common.cuh"

// The byte, offset by 128, becomes the low mantissa bits of 2^23. A conversion instruction is slower.
INLINE void unpack_weights(uint4 vector, float (&values)[16]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 16; ++i)
    values[i] = __uint_as_float(__byte_perm(words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4)) - 8388736.0f;
}
