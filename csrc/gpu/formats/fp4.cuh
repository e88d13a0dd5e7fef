// Weights in e2m1, for MXFP4 and NVFP4. A code's three low bits, moved to the bottom of a wider float's exponent and
// the top of its mantissa, give the code's value times a power of two. That holds for the subnormal 0.5 too.
#pragma once
#include "formats/nibbles.cuh"

#define FORMAT_FP4

// Values i and i + 4 of a word, times 2^-126. The three bits must lie six further from their sign than they do, and
// one merge of two shifted copies arranges that for both codes of a byte.
INLINE u32 tiny_bf16_pair(u32 word, int i) {
  const u32 signs = i < 2 ? word << 8 : word, magnitudes = i < 2 ? word << 2 : word >> 6;
  return merge_bits(signs, magnitudes, 0xfe00fe00) << (i % 2 ? 0 : 4) & 0x81c081c0;
}

INLINE float2 float_pair(u32 word, int i) {
  return unpack_pair<bf16>(multiply_pairs<bf16>(tiny_bf16_pair(word, i), power_of_two_pair<bf16>(126)));
}

INLINE float value_of(W item, int input) { return float_pair(code_of(item, input), 0).x; }

INLINE void unpack_weights(uint4 vector, float zero, float (&values)[32]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 16; ++i) {
    const float2 pair = float_pair(words[i / 4], i % 4);
    values[i / 4 * 8 + i % 4] = pair.x;
    values[i / 4 * 8 + i % 4 + 4] = pair.y;
  }
}

template <class V> class Dequantizer {
  u32 factor;

 public:
  INLINE Dequantizer(u32 scale, u32 zero)
      : factor(same<V, bf16> ? multiply_pairs<V>(scale, power_of_two_pair<V>(126 - HEADROOM<V>)) : scale) {}

  INLINE u32 pair(u32 word, int i) const {
    if constexpr (same<V, bf16>) return multiply_pairs<V>(tiny_bf16_pair(word, i), factor);
    // fp16 has no range to spare, so it restores the values before it scales them.
    const u32 codes = word << (12 - 4 * i), tiny = (codes & 0x80008000) | (codes >> 3 & 0x0e000e00);
    return multiply_pairs<V>(multiply_pairs<V>(tiny, power_of_two_pair<V>(14)), factor);
  }
};
