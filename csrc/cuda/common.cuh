// Element types, conversions and launch ordering, for every kernel. NVRTC needs no toolkit header for any of it.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Either { using type = B; };
template <class A, class B> struct Either<true, A, B> { using type = A; };

constexpr u32 ALL_LANES = 0xffffffff;
INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE constexpr int smaller(int a, int b) { return a < b ? a : b; }

enum class WeightAt { output, activation, input };
enum class Activation { none, silu, gelu, gelu_tanh, clamped_silu };

// Generated per program: the shapes, dtypes and options that it is compiled for.
#include "config.cuh"

// The host packs each kernel's one argument by hand, and says here how many bytes it packs.
#define CHECK_PARAMS(Type) \
  static_assert(sizeof(Type) == ceil_div(PARAM_BYTES, alignof(Type)) * alignof(Type), "host and kernel disagree")

INLINE float to_float(float v) { return v; }
INLINE float to_float(i8 v) { return v; }
INLINE float to_float(bf16 v) { return __uint_as_float(u32(v.bits) << 16); }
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

template <class V> INLINE float2 unpack_pair(u32 pair) {
  if constexpr (same<V, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  else return {to_float(f16{u16(pair)}), to_float(f16{u16(pair >> 16)})};
}

template <class V> INLINE void unpack_vector(uint4 vector, float* values) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (same<V, float>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<V>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

// N elements, in 16-byte accesses when they fill whole ones. The address must then be aligned to 16.
template <class V, int N> INLINE void load_floats(const V* source, float (&values)[N]) {
  constexpr int PER_VECTOR = 16 / sizeof(V);
  if constexpr (N % PER_VECTOR == 0) {
    UNROLL for (int i = 0; i < N; i += PER_VECTOR) unpack_vector<V>(*(const uint4*)(source + i), values + i);
  } else {
    UNROLL for (int i = 0; i < N; ++i) values[i] = to_float(source[i]);
  }
}

template <class V, int N> INLINE void store_floats(V* target, const float (&v)[N]) {
  if constexpr (sizeof(V) == 2 && N == 8) {
    *(uint4*)target = {pack_pair<V>(v[0], v[1]), pack_pair<V>(v[2], v[3]), pack_pair<V>(v[4], v[5]),
                       pack_pair<V>(v[6], v[7])};
  } else if constexpr (sizeof(V) == 4 && N == 4) {
    *(float4*)target = {v[0], v[1], v[2], v[3]};
  } else {
    UNROLL for (int i = 0; i < N; ++i) target[i] = from_float<V>(v[i]);
  }
}

// Small arrays carry their dtype at run time, so that it does not multiply the kernels to compile.
struct Indices {
  const void* data;
  i64 item_size;
  INLINE i64 operator[](i64 i) const { return item_size == 8 ? ((const i64*)data)[i] : ((const int*)data)[i]; }
  // The value if it lies in [0, limit), else -1.
  INLINE int below(int limit, i64 i) const {
    const i64 value = (*this)[i];
    return u64(value) < u64(limit) ? int(value) : -1;
  }
};

struct Floats {
  enum Kind : i64 { FLOAT32, BFLOAT16, FLOAT16, FLOAT64 };
  const void* data;
  Kind kind;
  INLINE float operator[](i64 i) const {
    if (kind == FLOAT32) return ((const float*)data)[i];
    if (kind == FLOAT64) return ((const double*)data)[i];
    const u16 bits = ((const u16*)data)[i];
    return kind == BFLOAT16 ? to_float(bf16{bits}) : to_float(f16{bits});
  }
};

// Sums over the lanes whose numbers differ only in bits FIRST (inclusive) to END (exclusive), in a fixed order.
template <int FIRST = 1, int END = 32> INLINE float warp_sum(float v) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) v += __shfl_xor_sync(ALL_LANES, v, bit);
  return v;
}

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

// The usual opening. In this order, the next kernel may also read, before its own wait, whatever is older
// than this kernel: a down projection loads its weights that way.
INLINE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}
