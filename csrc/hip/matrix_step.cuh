// One step of the matrix cores: 16 weight rows by 16 tokens by 16 inputs, on a wave. It is MFMA on AMD's cards and
// MMAC on Hygon's.
//
// Lane l gives inputs 4 x (l / 16) to 4 x (l / 16) + 3 of token l % 16 and of weight row `step_weight_row(l)`. It gets
// token l % 16's sums for weight rows 4 x (l / 16) to 4 x (l / 16) + 3.
#pragma once
#include "common.cuh"

using Sums = float __attribute__((vector_size(16)));
using F16x4 = _Float16 __attribute__((vector_size(8)));
using Bf16x4 = short __attribute__((vector_size(8)));

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)

// MFMA leaves lane l with rows 4 x (l / 16) + v of A times row l % 16 of B. So the weights are A.
INLINE int step_weight_row(int lane) { return lane % 16; }
#define STEP_F16(weights, tokens, sums) __builtin_amdgcn_mfma_f32_16x16x16f16(weights, tokens, sums, 0, 0, 0)
#define STEP_BF16(weights, tokens, sums) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(weights, tokens, sums, 0, 0, 0)

#else

// MMAC leaves it with row l % 16 of A times rows l / 16 + 4 x v of B. So the weights are B, in the order of a
// transposed 4 x 4 matrix, and the sums come out as MFMA's do.
INLINE int step_weight_row(int lane) { return lane % 4 * 4 + lane % 16 / 4; }
#if defined(__gfx928__) || defined(__gfx936__)
#define STEP_F16(weights, tokens, sums) __builtin_amdgcn_mmac_f32_16x16x16f16(tokens, weights, sums)
#define STEP_BF16(weights, tokens, sums) __builtin_amdgcn_mmac_f32_16x16x16bf16(tokens, weights, sums)
#elif defined(__gfx938__)
#define STEP_F16(weights, tokens, sums) __builtin_hcu_mmac_f32_16x16x16_f16_lit_lts(tokens, weights, sums, 0, 0)
#define STEP_BF16(weights, tokens, sums) __builtin_hcu_mmac_f32_16x16x16_bf16_lit_lts(tokens, weights, sums, 0, 0)
#endif

#endif

// Each operand is four values of V.
template <class V> INLINE Sums matrix_step(u64 weights, u64 tokens, Sums sums) {
  if constexpr (same<V, f16>)
    return STEP_F16(__builtin_bit_cast(F16x4, weights), __builtin_bit_cast(F16x4, tokens), sums);
  else
    return STEP_BF16(__builtin_bit_cast(Bf16x4, weights), __builtin_bit_cast(Bf16x4, tokens), sums);
}
