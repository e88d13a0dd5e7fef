// Loads a warp's 16 rows of a weight block from shared memory, as the A operands of the four instructions that
// multiply them by one atom of the tokens.
#pragma once
#include "gemm_scales.cuh"

using Fragments = u32[4][4];

// Like `twice`, it costs nothing in this spelling.
INLINE u32 high_half_twice(u32 word) {
  u32 pair;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(pair) : "r"(word));
  return pair;
}

// A group's scale in both halves of a pair.
template <class V, class Scale> INLINE u32 scale_pair(u32 bits) {
  if constexpr (same<Scale, V>) return twice(bits);
  if constexpr (same<Scale, e8m0> && same<V, bf16>) return bits * 0x00800080;
  if constexpr (same<Scale, e4m3> && same<V, f16>) return twice(widen_e4m3_pair(bits));
  float scale;
  if constexpr (same<Scale, float>) scale = __uint_as_float(bits);
  else if constexpr (same<Scale, e4m3>) scale = to_float(f16{u16(widen_e4m3_pair(bits))});
  else scale = to_float(Scale{decltype(Scale::bits)(bits)});
  if constexpr (same<Scale, e4m3>) return high_half_twice(__float_as_uint(scale));  // it needs no rounding
  return pack_pair<V>(scale, scale);
}

// Where the fragments are: `weights` is the block, and `atom` counts along the stage.
struct FragmentSource {
  u32 weights;
  StageScales scales;
  int step, block, atom;

  INLINE int first_instruction() const { return atom % ATOMS_PER_K_BLOCK * 4; }  // along the k-block

  // Of the thread's row(h) in half `half` of the atom, whose 32 inputs the four lanes of a row share out in eights.
  INLINE u32 input(const ThreadCoord& coord, int half) const {
    return 64 * atom + (GROUP_INPUTS < 64 ? 32 * half : 0) + (GROUP_INPUTS < 32 ? coord.lane % 4 / 2 * 16 : 0);
  }
  INLINE u32 scale(const ThreadCoord& coord, int half, int h) const {
    return scale_pair<T, GroupScale>(ScaleTable::read(scales.address, coord, step, block, h, input(coord, half)));
  }
  INLINE u32 zero(const ThreadCoord& coord, int half, int h) const {
    return HAS_ZEROS ? ZeroTable::read(scales.zeros(), coord, step, block, h, input(coord, half)) : USUAL_ZERO;
  }
};

#if defined(FORMAT_INT4) || defined(FORMAT_FP4)

constexpr float SUM_FACTOR = HEADROOM<T> ? 0x1p66f : 1.0f;
static_assert(!TRANSPOSED && (HEADROOM<T> == 66 || HEADROOM<T> == 0));

INLINE void load_fragments(const FragmentSource& source, const ThreadCoord& coord, Fragments& a) {
  u32 words[4], scales[4], zeros[4];  // 2 x half + h
  const int chunk = source.first_instruction() / 2 + coord.lane / 16;
  load_matrices<false>(source.weights + swizzle<K_BLOCK_BYTES>(16 * coord.warp + coord.lane % 16, chunk), words);
  UNROLL for (int i = 0; i < 4; ++i) {
    const bool same_group = i >= 2 && GROUP_INPUTS >= 64;
    scales[i] = same_group ? scales[i % 2] : source.scale(coord, i / 2, i % 2);
    zeros[i] = same_group ? zeros[i % 2] : source.zero(coord, i / 2, i % 2);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const Dequantizer<T> dequantizer(scales[i], zeros[i]);
    UNROLL for (int j = 0; j < 4; ++j) a[i / 2 * 2 + j / 2][j % 2 * 2 + i % 2] = dequantizer.pair(words[i], j);
  }
}

#elif defined(FORMAT_INT8)

constexpr float SUM_FACTOR = 1.0f;
static_assert(!TRANSPOSED || GROUP == 0);

INLINE void load_fragments(const FragmentSource& source, const ThreadCoord& coord, Fragments& a) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int k = source.first_instruction() + 2 * half;
    if constexpr (TRANSPOSED) {
      u32 m[4];  // each holds two inputs of two neighbouring outputs
      load_matrices<true>(source.weights + swizzle<64>(16 * k + coord.lane, coord.warp), m);
      UNROLL for (int i = 0; i < 8; ++i) a[2 * half + i / 4][i % 4] = widen_int8_pair<T>(m[i / 2] >> i % 2 * 8);
    } else {
      const u32 spread = coord.lane % 2 ? 0x3322 : 0x1100;
      u32 scales[2];
      UNROLL for (int h = 0; GROUP && h < 2; ++h) scales[h] = source.scale(coord, half, h);
      UNROLL for (int i = 0; i < 8; ++i) {
        const u32 chunk = source.weights + swizzle<K_BLOCK_BYTES>(coord.row(0), k + i / 4) + i % 2 * 8 * K_BLOCK_BYTES;
        const u32 word = load_shared_word(chunk + i / 2 % 2 * 8 + coord.lane % 4 / 2 * 4);
        const u32 values = widen_int8_pair<T>(__byte_perm(word, 0, spread));
        a[2 * half + i / 4][i % 4] = GROUP ? multiply_pairs<T>(values, scales[i % 2]) : values;
      }
    }
  }
}

#else

constexpr float SUM_FACTOR = 1.0f;

// Tensor cores cannot transpose 8-bit operands. A thread needs four consecutive inputs, so the matrices take
// alternate pairs of rows.
INLINE void load_transposed_fp8_fragment(u32 block, const ThreadCoord& coord, int k, u32 (&a)[4]) {
  const int matrix = coord.lane / 8, row = coord.lane % 8;
  const int input = 32 * k + matrix / 2 * 16 + row / 2 * 4 + matrix % 2 * 2 + row % 2;
  u32 m[4];
  load_matrices<true>(block + swizzle<64>(input, coord.warp), m);
  UNROLL for (int i = 0; i < 4; i += 2) {
    a[i] = __byte_perm(m[i], m[i + 1], 0x6420);
    a[i + 1] = __byte_perm(m[i], m[i + 1], 0x7531);
  }
}

INLINE void load_fragments(const FragmentSource& source, const ThreadCoord& coord, Fragments& a) {
  UNROLL for (int k = 0; k < 4; ++k) {
    if constexpr (FP8 && TRANSPOSED) load_transposed_fp8_fragment(source.weights, coord, k, a[k]);
    else load_16_bit_fragment<TRANSPOSED>(source.weights, coord.warp, coord.lane, k, a[k]);
  }
}

#endif

INLINE void load_fragments(u32 stage, StageScales scales, const ThreadCoord& coord, int step, int block, int atom,
                           Fragments& a) {
  const u32 weights = block_address(stage, atom / ATOMS_PER_K_BLOCK, coord.warpgroup, block);
  load_fragments({weights, scales, step, block, atom}, coord, a);
}

// Adds one atom's product for N tokens, which start at `tokens`, to sums[block], by mma.sync.
template <int N>
INLINE void multiply_atom(const ThreadCoord& coord, const Fragments (&a)[2], u32 tokens, float* const (&sums)[2]) {
  UNROLL for (int k = 0; k < 4; k += 2) {
    u32 b[N / 8][4];  // eight tokens each, for k and k + 1
    UNROLL for (int j = 0; j < N / 8; ++j)
      load_matrices<false>(tokens + swizzle<128>(8 * j + coord.lane % 8, 2 * k + coord.lane / 8), b[j]);
    UNROLL for (int i = 0; i < N / 2; ++i) {
      const int half = i / (N / 4), j = i / 2 % (N / 8), block = i % 2;
      mma<Input>(sums[block] + 4 * j, a[block][k + half], b[j][2 * half], b[j][2 * half + 1]);
    }
  }
}
