// Weights of 4-bit integers, which stand for (code - zero point) x scale. Without HAS_ZEROS the zero point is 8.
#pragma once
#include "formats/nibbles.cuh"

#define FORMAT_INT4

INLINE float value_of(W item, int input) { return code_of(item, input); }

// A code stays where it is in the mantissa, under the exponent that gives its lowest bit the value 1.
INLINE void unpack_weights(uint4 vector, float zero, float (&values)[32]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 32; ++i) {
    const int shift = i % 4 * 4;
    const u32 leading_one = (127 + 23 - shift) << 23;
    const u32 bits = mask_and_flip(words[i / 8] >> i / 4 % 2 * 16, 15 << shift, leading_one);
    values[i] = __uint_as_float(bits) - (__uint_as_float(leading_one) + zero);
  }
}

// A byte's codes stay in place, so the high one reads as 16 times itself. In bf16 they are subnormals, and in fp16
// they lie under 1,024.
template <class V> class Dequantizer {
  static constexpr bool BF16 = same<V, bf16>;
  // 8 x scale is exact, so in bf16 one instruction subtracts it and scales, and still rounds only once.
  static constexpr bool ONE_STEP = BF16 && !HAS_ZEROS;
  u32 factor[2], offset[2];  // for a byte's low code and its high one

 public:
  INLINE Dequantizer(u32 scale, u32 zero) {
    factor[0] = factor[1] = BF16 ? multiply_pairs<V>(scale, power_of_two_pair<V>(133 - HEADROOM<V>)) : scale;
    if constexpr (ONE_STEP) {
      factor[1] = multiply_pairs<V>(scale, power_of_two_pair<V>(129 - HEADROOM<V>));
      offset[0] = offset[1] = multiply_pairs<V>(scale, power_of_two_pair<V>(3 - HEADROOM<V>) | 0x80008000);
    } else {
      offset[0] = twice(BF16 ? 0x8000 + zero : 0xe400 + zero);         // -zero, or -(1,024 + zero)
      offset[1] = BF16 ? offset[0] : twice(0xd400 + 16 * zero);        // -(64 + zero)
    }
  }

  INLINE u32 pair(u32 word, int i) const {
    const int high = i % 2;
    const u32 codes = mask_and_flip(word >> i / 2 * 8, 0x000f000f << 4 * high, BF16 ? 0 : 0x64006400);
    if constexpr (ONE_STEP) return fma_pairs<V>(codes, factor[high], offset[high]);
    return multiply_pairs<V>(fma_pairs<V>(codes, power_of_two_pair<V>(-4 * high), offset[high]), factor[high]);
  }
};
