// What the portable kernels in csrc/gpu need from AMD's and Hygon's cards. csrc/cuda/arch.cuh says what each name does.
#pragma once
// clang evaluates a namespace's constants as host code, and they call these helpers.
#pragma clang force_cuda_host_device begin
#include "types.cuh"
#pragma clang force_cuda_host_device end

#undef __grid_constant__
#define __grid_constant__
// HIP reads a second bound as waves per SIMD, not blocks, and the GEMV would spill to meet it.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

// A warp is a whole wave.
constexpr int WARP_SIZE = 64;
using LaneMask = u64;
constexpr LaneMask ALL_LANES = ~0ull;

// Every call names all lanes. Only some releases of HIP have these, so they are macros, which hide any that exist.
#define __shfl_sync(lanes, v, lane) __shfl(v, lane)
#define __shfl_xor_sync(lanes, v, bits) __shfl_xor(v, bits)
#define __shfl_up_sync(lanes, v, step) __shfl_up(v, step)
#define __ballot_sync(lanes, v) LaneMask(__ballot(v))
#define __any_sync(lanes, v) (__ballot(v) != 0)
#define __reduce_max_sync(lanes, v) wave_max(v)
#define __syncwarp() sync_wave()

// A wave's lanes run together, so this only keeps accesses to memory on their side of it.
INLINE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// DPP reads another lane of the same row of 16 within the instruction, where a shuffle goes through the LDS.
template <int PATTERN> INLINE u32 max_with_neighbour(u32 v) {
  return max(v, u32(__builtin_amdgcn_update_dpp(0, v, PATTERN, 0xf, 0xf, true)));
}

INLINE u32 wave_max(u32 v) {
  constexpr int SWAP_LANES = 0xb1, SWAP_PAIRS = 0x4e, MIRROR_HALF_ROW = 0x141, MIRROR_ROW = 0x140;
  v = max_with_neighbour<SWAP_PAIRS>(max_with_neighbour<SWAP_LANES>(v));
  v = max_with_neighbour<MIRROR_ROW>(max_with_neighbour<MIRROR_HALF_ROW>(v));
  u32 best = 0;
  UNROLL for (int lane = 0; lane < WARP_SIZE; lane += 16) best = max(best, u32(__builtin_amdgcn_readlane(v, lane)));
  return best;
}

template <int BITS> INLINE LaneMask lanes_alike(int v) {
  LaneMask alike = ALL_LANES;
  UNROLL for (int bit = 0; bit < BITS; ++bit) {
    const LaneMask set = __ballot(v >> bit & 1);
    alike &= v >> bit & 1 ? set : ~set;
  }
  return alike;
}

INLINE float to_float(f16 v) { return __builtin_bit_cast(_Float16, v.bits); }

template <class V> INLINE V from_float(float f) {
  const u32 bits = __float_as_uint(f);
  if constexpr (same<V, bf16>) return {u16(f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  else if constexpr (same<V, f16>) return {__builtin_bit_cast(u16, _Float16(f))};
  else return f;
}

template <class V> INLINE u32 pack_pair(float low, float high) {
  return from_float<V>(low).bits | u32(from_float<V>(high).bits) << 16;
}

// HIP's own takes its selectors apart at run time. The instruction has a byte for each, not four bits.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  const u32 spread = (selectors & 7) | (selectors & 0x70) << 4 | (selectors & 0x700) << 8 | (selectors & 0x7000) << 12;
  return __builtin_amdgcn_perm(high, low, spread);
}
#define __byte_perm permute_bytes

// For values that V holds exactly, so that nothing has to be rounded.
template <class V> INLINE u32 pack_exact_pair(float low, float high) {
  if constexpr (same<V, bf16>) return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  else return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_pkrtz(low, high));
}

// These cards have no bf16 arithmetic. What runs on them asks only for exact products.
template <class V> INLINE u32 multiply_pairs(u32 a, u32 b) {
  static_assert(same<V, bf16>);
  const float low = __uint_as_float(a << 16) * __uint_as_float(b << 16);
  return pack_exact_pair<V>(low, __uint_as_float(a & 0xffff0000) * __uint_as_float(b & 0xffff0000));
}

// The formats' headers name these in templates that only NVIDIA's GEMMs use.
template <class V> __device__ u32 fma_pairs(u32 a, u32 b, u32 c);
template <class V> __device__ u32 subtract_pairs(u32 a, u32 b);
INLINE u32 twice(u16 half) { return half * 0x10001u; }

// gfx942's FP8 instructions are for another e4m3, with a different bias, so both conversions are in software.
INLINE u32 round_to_e4m3(float v) {
  const float size = fminf(fabsf(v), 448.0f);
  // Adding 2^20 times its binade rounds it to three bits of mantissa. Subnormals have the step of 2^-6's binade.
  const u32 binade = __float_as_uint(fmaxf(size, 0x1p-6f)) >> 23;
  const u32 steps = __float_as_uint(size + __uint_as_float((binade + 20) << 23)) & 31;
  return v != v ? 0x7f : (steps + 8 * (binade - 121)) | (__float_as_uint(v) >> 24 & 0x80);
}

INLINE u16 pack_e4m3_pair(float low, float high) { return round_to_e4m3(low) | round_to_e4m3(high) << 8; }

INLINE u32 widen_e4m3_pair(u16 pair) {
  using Halves = _Float16 __attribute__((vector_size(4)));
  // Moved into an f16's fields, a code reads 2^8 too small. NaN's code alone carries, and so fills the exponent.
  const u32 codes = (pair & 0xff) | u32(pair >> 8) << 16, fields = (codes & 0x007f007f) << 7;
  const u32 small = fields | ((fields + 0x00800080) & 0x40004000) | (codes & 0x00800080) << 8;
  return __builtin_bit_cast(u32, __builtin_bit_cast(Halves, small) * __builtin_bit_cast(Halves, 0x5c005c00));
}

INLINE u32 mask_and_flip(u32 v, u32 mask, u32 bits) { return (v & mask) ^ bits; }
INLINE u32 merge_bits(u32 a, u32 b, u32 mask) { return (a & mask) | (b & ~mask); }

INLINE float quick_exp2(float x) { return __builtin_exp2f(x); }  // an older clang has no amdgcn builtin for it
INLINE float quick_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
INLINE float quick_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }

INLINE uint4 load_if(const void* source, bool wanted) {
  using Words = u32 __attribute__((vector_size(16)));
  Words v = {};
  if (wanted) v = *(const Words*)source;
  return {v[0], v[1], v[2], v[3]};
}
INLINE uint4 stream_if(const void* source, bool wanted) { return load_if(source, wanted); }

// L2 cannot be told to forget, and a stream's kernels do not overlap.
INLINE void discard_line(const void* line) {}
INLINE void wait_for_previous_kernel() {}
INLINE void let_next_kernel_start() {}
