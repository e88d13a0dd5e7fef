// Loads a warp's 16 rows of a weight block from shared memory, as the A operand of one instruction.
// `k` counts instructions along the k-block.
#pragma once
#include "gemm_tile.cuh"

// Converts the int8 values in bytes 0 and 2, exactly: they become mantissa bits, and the exponent's share
// is subtracted. bf16 has room for only seven, so there the sign bit chooses between 128 and 256.
INLINE u32 widen_int8_pair(u32 bytes) {
  if constexpr (same<T, bf16>)
    return subtract_pairs<T>(mask_and_flip(bytes, 0x007f007f, 0x43004300),
                             mask_and_flip(bytes, 0x00800080, 0x43004300));
  else
    return subtract_pairs<T>(mask_and_flip(bytes, 0x00ff00ff, 0x64806480), 0x64806480);
}

// Fragments k and k + 1, for an even k.
INLINE void load_int8_fragments(u32 block, const ThreadCoord& coord, int k, u32 (*a)[4]) {
  if constexpr (TRANSPOSED) {
    u32 m[4];  // each holds two inputs of two neighbouring outputs
    load_matrices<true>(block + swizzle_64(16 * k + coord.lane, coord.warp), m);
    UNROLL for (int i = 0; i < 4; ++i) {
      a[i / 2][i % 2 * 2] = widen_int8_pair(m[i]);
      a[i / 2][i % 2 * 2 + 1] = widen_int8_pair(m[i] >> 8);
    }
  } else {
    const u32 spread = coord.lane % 2 ? 0x3322 : 0x1100;
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 chunk = block + swizzle_128(coord.row(0), k + i / 4) + i % 2 * 8 * 128;
      const u32 word = load_shared_word(chunk + i / 2 % 2 * 8 + coord.lane % 4 / 2 * 4);
      a[i / 4][i % 4] = widen_int8_pair(__byte_perm(word, 0, spread));
    }
  }
}

// wgmma cannot transpose 8-bit operands. A thread needs four consecutive inputs, so the matrices take
// alternate pairs of rows.
INLINE void load_transposed_fp8_fragment(u32 block, const ThreadCoord& coord, int k, u32 (&a)[4]) {
  const int matrix = coord.lane / 8, row = coord.lane % 8;
  const int input = 32 * k + matrix / 2 * 16 + row / 2 * 4 + matrix % 2 * 2 + row % 2;
  u32 m[4];
  load_matrices<true>(block + swizzle_64(input, coord.warp), m);
  UNROLL for (int i = 0; i < 4; i += 2) {
    a[i] = __byte_perm(m[i], m[i + 1], 0x6420);
    a[i + 1] = __byte_perm(m[i], m[i + 1], 0x7531);
  }
}
