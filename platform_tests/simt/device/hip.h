// AMD's and Hygon's cards: HIP's wave functions, and the builtins of csrc/hip.
#pragma once
#include "language.h"

// Mixed arguments do not compile here, because HIP's overloads might quietly narrow them.
template <class V> inline V min(V a, V b) { return a < b ? a : b; }
template <class V> inline V max(V a, V b) { return a > b ? a : b; }

template <class V> inline V __shfl(V v, int lane) { return simt::from_lane('s', v, lane & 63); }
template <class V> inline V __shfl_xor(V v, int bits) { return simt::from_lane('x', v, (threadIdx.x ^ bits) & 63); }
template <class V> inline V __shfl_up(V v, unsigned step) {
  const unsigned lane = threadIdx.x % 64;
  return simt::from_lane('u', v, lane < step ? lane : lane - step);
}
inline simt::Bits __ballot(bool v) { return simt::meet('b', v).nonzero; }

inline void __builtin_amdgcn_fence(int order, const char* scope) {}
inline void __builtin_amdgcn_wave_barrier() { simt::meet('w', 0); }
inline int __builtin_amdgcn_readlane(int v, int lane) { return simt::from_lane('l', v, lane); }

inline int __builtin_amdgcn_update_dpp(int old, int v, int pattern, int rows, int banks, bool zero_if_absent) {
  const int lane = threadIdx.x % 64;
  const bool within_quads = pattern < 0x100, mirrors_row = pattern == 0x140, mirrors_half_row = pattern == 0x141;
  if (rows != 0xf || banks != 0xf || !(within_quads || mirrors_row || mirrors_half_row)) simt::fail("unknown DPP");
  const int source = within_quads ? (lane & ~3) + (pattern >> lane % 4 * 2 & 3) : lane ^ (mirrors_row ? 15 : 7);
  return simt::from_lane('d', v, source);
}

// Selectors above 7, which make constants and sign extensions, are left out.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  const simt::Bits bytes = simt::Bits(high) << 32 | low;
  const auto byte = [&](int i) { return unsigned(bytes >> 8 * (selectors >> 8 * i & 7) & 255) << 8 * i; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

inline unsigned __builtin_amdgcn_cvt_pkrtz(float low, float high) {
  const auto towards_zero = [](float v) {
    const _Float16 nearest = v;
    return __builtin_bit_cast(unsigned short, nearest) - unsigned(fabsf(nearest) > fabsf(v));
  };
  return towards_zero(low) | towards_zero(high) << 16;
}

inline float __builtin_amdgcn_rcpf(float x) { return simt::flushed(1.0f / simt::flushed(x)); }
inline float __builtin_amdgcn_sqrtf(float x) { return __builtin_sqrtf(simt::flushed(x)); }

namespace simt {

template <class Operand, class Sums> inline Sums step(Accumulator layout, bool bf16, Operand a, Operand b, Sums sums) {
  multiply_matrices(layout, bf16, __builtin_bit_cast(Bits, a), __builtin_bit_cast(Bits, b), (float*)&sums);
  return sums;
}

}  // namespace simt

// Each target has only its own.
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) simt::step(simt::Accumulator::mfma, false, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) simt::step(simt::Accumulator::mfma, true, a, b, c)
#elif defined(__gfx928__) || defined(__gfx936__)
#define __builtin_amdgcn_mmac_f32_16x16x16f16(a, b, c) simt::step(simt::Accumulator::mmac, false, a, b, c)
#define __builtin_amdgcn_mmac_f32_16x16x16bf16(a, b, c) simt::step(simt::Accumulator::mmac, true, a, b, c)
#elif defined(__gfx938__)
#define __builtin_hcu_mmac_f32_16x16x16_f16_lit_lts(a, b, c, ...) simt::step(simt::Accumulator::mmac, false, a, b, c)
#define __builtin_hcu_mmac_f32_16x16x16_bf16_lit_lts(a, b, c, ...) simt::step(simt::Accumulator::mmac, true, a, b, c)
#endif
