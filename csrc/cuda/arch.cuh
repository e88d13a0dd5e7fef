// What the portable kernels in csrc/gpu need from NVIDIA: warps, conversions, quick arithmetic, loads and launch order.
// Another vendor's arch.cuh defines the same names.
#pragma once
#include "types.cuh"

constexpr int WARP_SIZE = 32;
using LaneMask = u32;  // a bit for each lane
constexpr LaneMask ALL_LANES = 0xffffffff;

// The lanes that have the same `v`. Values that differ must differ in their lowest BITS.
template <int BITS> INLINE LaneMask lanes_alike(int v) { return __match_any_sync(ALL_LANES, v); }

INLINE float to_float(f16 v) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(v.bits));
  return f;
}

template <class V> INLINE V from_float(float f) {
  V v;
  if constexpr (same<V, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(v.bits) : "f"(f));
  else if constexpr (same<V, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(v.bits) : "f"(f));
  else v = f;
  return v;
}

template <class V> INLINE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (same<V, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Before sm_89 there is no instruction for either conversion, and these give the instructions' bits.
INLINE u16 pack_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](float v) {
    const float magnitude = fminf(fabsf(v), 448.0f);
    const u32 bits = __float_as_uint(magnitude);
    // A subnormal's step is 2^-9, which is one unit in the last place of 2^14.
    const u32 code = magnitude < 0x1p-6f ? __float_as_uint(magnitude + 0x1p14f) & 0xf
                                         : (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3);
    return v != v ? 0x7f : code | (__float_as_uint(v) >> 24 & 0x80);
  };
  return round(low) | round(high) << 8;
#endif
}

// Arithmetic on two 16-bit floats at once. It rounds once, and keeps subnormals.
template <class V> INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (same<V, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// sm_80 has no other bf16 arithmetic.
template <class V> INLINE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs<V>(a, b, 0x80008000); }
template <class V> INLINE u32 subtract_pairs(u32 a, u32 b) {
  return fma_pairs<V>(b, same<V, bf16> ? 0xbf80bf80 : 0xbc00bc00, a);
}

// In this spelling it costs nothing: the instruction that uses the pair can read one half twice.
INLINE u32 twice(u16 half) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

// To a pair of f16, exactly.
INLINE u32 widen_e4m3_pair(u16 pair) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
#else
  const u32 spread = __byte_perm(pair, 0, 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;  // only all ones carries into the exponent's top bit
  return multiply_pairs<f16>(magnitudes | nans | (spread & 0x80008000), 0x5c005c00);  // 256 mends the bias
#endif
}

// (v & mask) ^ bits in one instruction. Written in C++, two constants make it two.
INLINE u32 mask_and_flip(u32 v, u32 mask, u32 bits) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(d) : "r"(v), "r"(mask), "r"(bits));
  return d;
}

// The bits of `a` under the mask, and those of `b` elsewhere.
INLINE u32 merge_bits(u32 a, u32 b, u32 mask) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
  return d;
}

// These three are within a few ulps, and flush subnormals.
INLINE float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

INLINE float quick_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

INLINE float quick_sqrt(float x) {
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

// These give zeros, and touch no memory, unless `wanted`. With no branch, many can be in flight at once.
#define LOAD_IF(HINTS)                                                                                     \
  uint4 v = {};                                                                                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" HINTS ".v4.b32 {%0, %1, %2, %3}, [%4];}" \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(source), "r"(int(wanted)));              \
  return v
INLINE uint4 load_if(const void* source, bool wanted) { LOAD_IF(""); }
// For data that is read once. It is not marked `nc`, which would let ptxas sink it below a wait.
INLINE uint4 stream_if(const void* source, bool wanted) { LOAD_IF(".L1::no_allocate.L2::128B"); }
#undef LOAD_IF

// Drops a line of 128 bytes from L2 without writing it to memory. What is there afterwards is undefined.
INLINE void discard_line(const void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// From sm_90 on, a kernel may start while the one before it in the stream still runs. Every kernel calls
// this before it writes memory or reads that kernel's results.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
