// An sm_80 card: CUDA's warp functions, and the PTX instructions of csrc/cuda/arch.cuh.
#pragma once
#include "language.h"

#define __CUDA_ARCH__ 800
#define __grid_constant__

// With mixed arguments they convert as an arithmetic operator does.
template <class A, class B> inline auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> inline auto max(A a, B b) { return a > b ? a : b; }

// Every mask in our sources names all lanes.
template <class V> inline V __shfl_sync(unsigned, V v, int lane) { return simt::from_lane('s', v, lane & 31); }
template <class V> inline V __shfl_xor_sync(unsigned, V v, int bits) {
  return simt::from_lane('x', v, (threadIdx.x ^ bits) & 31);
}
template <class V> inline V __shfl_up_sync(unsigned, V v, unsigned step) {
  const unsigned lane = threadIdx.x % 32;
  return simt::from_lane('u', v, lane < step ? lane : lane - step);
}
inline void __syncwarp() { simt::meet('w', 0); }
inline unsigned __ballot_sync(unsigned, bool v) { return simt::meet('b', v).nonzero; }
inline bool __any_sync(unsigned mask, bool v) { return __ballot_sync(mask, v); }

inline unsigned __reduce_max_sync(unsigned, unsigned v) {
  const simt::Meeting& all = simt::meet('r', v);
  for (int lane = 0; lane < 32; ++lane) v = all.present >> lane & 1 && all.values[lane] > v ? all.values[lane] : v;
  return v;
}

inline unsigned __match_any_sync(unsigned, unsigned v) {
  const simt::Meeting& all = simt::meet('m', v);
  unsigned alike = 0;
  for (int lane = 0; lane < 32; ++lane) alike |= unsigned(all.values[lane] == v) << lane;
  return alike & all.present;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const simt::Bits bytes = simt::Bits(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

// emulator.py turns each asm statement into a call of the function that is named after its instruction.
namespace ptx {

using u16 = unsigned short;

inline float of_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline float of_bf16(u16 bits) { return __uint_as_float(unsigned(bits) << 16); }
inline unsigned to_f16(float v) { return __builtin_bit_cast(u16, _Float16(v)); }
inline unsigned to_bf16(float v) {
  const unsigned bits = __float_as_uint(v);
  return v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void cvt_f32_f16(float& d, u16 a) { d = of_f16(a); }
inline void cvt_rn_f16_f32(u16& d, float a) { d = to_f16(a); }
inline void cvt_rn_bf16_f32(u16& d, float a) { d = to_bf16(a); }
inline void cvt_rn_f16x2_f32(unsigned& d, float high, float low) { d = to_f16(high) << 16 | to_f16(low); }
inline void cvt_rn_bf16x2_f32(unsigned& d, float high, float low) { d = to_bf16(high) << 16 | to_bf16(low); }
inline void mov_b32(unsigned& d, u16 low, u16 high) { d = unsigned(high) << 16 | low; }

// These round to fp32 first, which the instructions do not. The portable kernels use only exact results.
inline void fma_rn_f16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) { return fmaf(of_f16(a >> shift), of_f16(b >> shift), of_f16(c >> shift)); };
  cvt_rn_f16x2_f32(d, half(16), half(0));
}
inline void fma_rn_bf16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) { return fmaf(of_bf16(a >> shift), of_bf16(b >> shift), of_bf16(c >> shift)); };
  cvt_rn_bf16x2_f32(d, half(16), half(0));
}

inline void lop3_b32(unsigned& d, unsigned a, unsigned b, unsigned c, int table) {
  const auto row = [&](int i) { return table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0; };
  d = row(0) | row(1) | row(2) | row(3) | row(4) | row(5) | row(6) | row(7);
}

inline void ex2_approx_ftz_f32(float& d, float a) { d = simt::flushed(__builtin_exp2f(a)); }
inline void rcp_approx_ftz_f32(float& d, float a) { d = simt::flushed(1.0f / simt::flushed(a)); }
inline void sqrt_approx_ftz_f32(float& d, float a) { d = __builtin_sqrtf(simt::flushed(a)); }

inline void ld_global_v4_b32(unsigned& x, unsigned& y, unsigned& z, unsigned& w, const void* source) {
  if (simt::Bits(source) % 16) simt::fail("a load of 16 bytes is misaligned");
  const unsigned* words = (const unsigned*)source;
  x = words[0], y = words[1], z = words[2], w = words[3];
}

inline void discard_global_L2(const void* line, int bytes) {
  if (simt::Bits(line) % bytes) simt::fail("a discarded line is misaligned");
  __builtin_memset((void*)line, 0xff, bytes);
}

}  // namespace ptx
