// What CUDA and HIP both add to C++. It includes no system header, since those would take longer than the kernel.
#pragma once
#include "scheduler.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// These are a program's only uninitialised data, so the scheduler can fill them with NaN before each block.
#define __shared__ static

extern "C" char __bss_start[], _end[];
extern "C" [[gnu::visibility("default")]] char* shared_memory_bound(bool end) { return end ? _end : __bss_start; }

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

#define fmaf __builtin_fmaf
#define fabsf __builtin_fabsf
#define expf __builtin_expf
#define erfcf __builtin_erfcf
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }

inline float __uint_as_float(unsigned v) { return __builtin_bit_cast(float, v); }
inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline int __clz(unsigned v) { return v ? __builtin_clz(v) : 32; }
inline int __clzll(simt::Bits v) { return v ? __builtin_clzll(v) : 64; }
inline int __ffs(unsigned v) { return __builtin_ffs(v); }
inline int __ffsll(simt::Bits v) { return __builtin_ffsll(v); }
inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline int __popcll(simt::Bits v) { return __builtin_popcountll(v); }

inline void __syncthreads() { simt::block_barrier(); }
inline void __threadfence() {}
template <class V, class U> inline V atomicAdd(V* target, U v) {
  const V old = *target;
  *target += v;
  return old;
}

namespace simt {

template <class V> inline V from_lane(char operation, V v, int lane) {
  Bits bits = 0;
  __builtin_memcpy(&bits, &v, sizeof v);
  bits = shuffle(operation, bits, lane);
  __builtin_memcpy(&v, &bits, sizeof v);
  return v;
}

inline float flushed(float v) { return __builtin_fabsf(v) < 0x1p-126f ? v * 0.0f : v; }

}  // namespace simt
