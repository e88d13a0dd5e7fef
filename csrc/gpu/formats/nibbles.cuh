// What the 4-bit formats share.
//
// For the matrix cores each defines Dequantizer<V>, which turns a word of eight values into four pairs of 16-bit
// floats: values 0 and 4, 1 and 5, 2 and 6, 3 and 7. A mask gives those pairs almost free, where neighbours would cost
// several instructions each. A dot product does not care about order, so the weights stay as they are stored, and the
// tokens' columns are reordered to match (reordered_input in gemm.cuh).
#pragma once
#include "common.cuh"

constexpr int WEIGHT_BITS = 4;

// In bf16 a code is read as a subnormal, so the factor that restores it is near 2^130. That times a scale would
// overflow, so operands are made 2^HEADROOM too small, and the finished sum makes up for it.
template <class V> constexpr int HEADROOM = same<V, bf16> ? 66 : 0;

INLINE u32 code_of(nibbles item, int input) { return item.bits >> input % 2 * 4 & 15; }
