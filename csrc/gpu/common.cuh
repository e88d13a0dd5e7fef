// What every kernel starts from: its configuration, its argument, and loads and stores of floats.
#pragma once
#include "arch.cuh"
// Generated for each program: the shapes, dtypes and options that it is compiled for.
#include "config.cuh"
#include "params.h"

INLINE float to_float(float v) { return v; }
INLINE float to_float(i8 v) { return v; }
INLINE float to_float(bf16 v) { return __uint_as_float(u32(v.bits) << 16); }
INLINE float to_float(e4m3 v) { return to_float(f16{u16(widen_e4m3_pair(v.bits))}); }
INLINE float to_float(e8m0 v) { return __uint_as_float(v.bits == 255 ? 0x7fffffff : max(v.bits << 23, 1 << 22)); }

// 2^exponent in both halves.
template <class V> INLINE constexpr u32 power_of_two_pair(int exponent) {
  return (same<V, bf16> ? (127 + exponent) << 7 : (15 + exponent) << 10) * 0x10001u;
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

INLINE i64 index_at(const Indices& indices, i64 i) {
  return indices.item_size == 8 ? ((const i64*)indices.data)[i] : ((const int*)indices.data)[i];
}

// An id as an index into the experts that are here, which is to be checked. A MAP_SIZE of 0 means that there is no map.
template <int MAP_SIZE> INLINE i64 local_id(const Indices& map, i64 id) {
  if constexpr (MAP_SIZE == 0) return id;
  else return u64(id) < MAP_SIZE ? index_at(map, id) : -1;
}

// A slot's expert, or -1 if the slot is skipped.
template <int MAP_SIZE> INLINE int expert_of(const Indices& ids, const Indices& map, int experts, i64 slot) {
  const i64 id = local_id<MAP_SIZE>(map, index_at(ids, slot));
  return u64(id) < u64(experts) ? int(id) : -1;
}

INLINE int live_rows(const Indices& counts, int expert, int capacity) {
  return min(max(index_at(counts, expert), 0ll), i64(capacity));
}

INLINE float float_at(const Floats& floats, i64 i) {
  if (floats.dtype == FLOAT32) return ((const float*)floats.data)[i];
  if (floats.dtype == FLOAT64) return ((const double*)floats.data)[i];
  const u16 bits = ((const u16*)floats.data)[i];
  return floats.dtype == BFLOAT16 ? to_float(bf16{bits}) : to_float(f16{bits});
}

INLINE LaneMask lane_bit(int lane) { return LaneMask(1) << lane; }
template <class Mask> INLINE int count_bits(Mask bits) { return sizeof(Mask) == 8 ? __popcll(bits) : __popc(bits); }
template <class Mask> INLINE int leading_zeros(Mask bits) { return sizeof(Mask) == 8 ? __clzll(bits) : __clz(bits); }
// Counted from 1.
template <class Mask> INLINE int first_bit(Mask bits) {
  return sizeof(Mask) == 8 ? __ffsll(u64(bits)) : __ffs(u32(bits));
}

// Sums over the lanes whose numbers differ only in bits FIRST (inclusive) to END (exclusive), in a fixed order.
template <int FIRST = 1, int END = WARP_SIZE> INLINE float warp_sum(float v) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) v += __shfl_xor_sync(ALL_LANES, v, bit);
  return v;
}

// The usual opening. In this order, the next kernel may also read, before its own wait, whatever is older
// than this kernel: a down projection loads its weights that way.
INLINE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

// The opening and the close of a kernel that needs nothing from the one before it, and so works beside it. That one
// must open in the usual way. The wait at the close lets the next kernel wait for both.
INLINE void start_beside_previous_kernel() { let_next_kernel_start(); }
INLINE void end_after_previous_kernel() {
  if (blockIdx.x == 0) wait_for_previous_kernel();
}
