// What the portable kernels in csrc/gpu need from NVIDIA: conversions, quick arithmetic, loads and launch ordering.
// Another vendor's arch.cuh defines the same names.
#pragma once
#include "types.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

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

INLINE u16 pack_e4m3_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// To a pair of f16, exactly.
INLINE u32 widen_e4m3_pair(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

template <class V> INLINE u32 subtract_pairs(u32 a, u32 b) {
  u32 d;
  // sm_80 has no bf16 subtraction, but it has b * -1 + a.
  if constexpr (same<V, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(b), "r"(0xbf80bf80), "r"(a));
  else asm("sub.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}

// (v & mask) ^ bits in one instruction. Written in C++, two constants make it two.
INLINE u32 mask_and_flip(u32 v, u32 mask, u32 bits) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(d) : "r"(v), "r"(mask), "r"(bits));
  return d;
}

// These two are within a few ulps, and flush subnormals.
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
