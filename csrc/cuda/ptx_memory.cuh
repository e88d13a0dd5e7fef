// Named wrappers for the PTX that moves data: shared memory, cp.async, mbarriers, TMA and clusters.
#pragma once
#include "common.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE u32 load_shared_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

// One, two or four bytes, with zeros above them.
template <int BYTES> INLINE u32 load_shared_bits(u32 address) {
  u32 bits;
  if constexpr (BYTES == 4) bits = load_shared_word(address);
  else if constexpr (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address));
  else asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(address));
  return bits;
}

INLINE float load_shared_float(u32 address) { return __uint_as_float(load_shared_word(address)); }

INLINE float2 load_shared_float2(u32 address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
  return v;
}

INLINE uint4 load_shared_vector(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}

INLINE void store_shared_half(u32 address, u16 bits) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(bits));
}

// Gives zero, and touches no memory, unless `wanted`.
INLINE u32 load_word_if(const void* source, bool wanted) {
  u32 word = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(word) : "l"(source), "r"(int(wanted)));
  return word;
}

// Stores with no branch, so that the compiler can interleave them with other work.
#define STORE_IF(OPERATION, ...)                                                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global" OPERATION ";}" \
               ::"l"(target), "r"(int(wanted)), __VA_ARGS__)
INLINE void store_if(void* target, bool wanted, float v) { STORE_IF(".f32 [%0], %2", "f"(v)); }
INLINE void store_if(void* target, bool wanted, uint2 v) { STORE_IF(".v2.b32 [%0], {%2, %3}", "r"(v.x), "r"(v.y)); }
INLINE void store_if(void* target, bool wanted, uint4 v) {
  STORE_IF(".v4.b32 [%0], {%2, %3, %4, %5}", "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
#undef STORE_IF

// Computed where it is used: the compiler would rather keep every such address in registers, and spill.
template <int STRIDE> INLINE const char* address_of(const void* base, u32 index) {
  const char* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(STRIDE), "l"(base));
  return address;
}

INLINE void sync_threads_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Writes zeros, and reads nothing, unless `wanted`.
INLINE void copy_16_async(u32 target, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(target), "l"(source), "r"(wanted ? 16 : 0) : "memory");
}

INLINE void copy_4_async(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Reads `available` of 16 bytes, and fills the rest with zeros. Later steps will want the rest of the line.
INLINE void copy_part_async(u32 target, const void* source, int available) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(target), "l"(source), "r"(available) : "memory");
}

INLINE void prefetch_to_l1(const void* source) { asm volatile("prefetch.global.L1 [%0];" ::"l"(source)); }

INLINE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// The address and the size are multiples of 16. Before sm_90 it does nothing.
INLINE void prefetch_run_to_l2(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

INLINE void store_releasing(u64* flag, u64 value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

INLINE u64 load_acquiring(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Where TMA's swizzle for rows of this length puts a row's 16-byte chunk.
template <int ROW_BYTES> INLINE u32 swizzle(u32 row, u32 chunk) {
  return row * ROW_BYTES + (chunk ^ row / (128 / ROW_BYTES) % (ROW_BYTES / 16)) * 16;
}

struct alignas(64) TensorMap { char opaque[128]; };
#include "tma_params.h"

#if __CUDA_ARCH__ >= 900

// True in one lane of the warp. Unlike `lane == 0`, it lets the compiler issue TMA loads with no loop round them.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// atomicAdd would be rewritten to share its result across the warp, and so wait for it at once. atom.inc is not.
INLINE u32 fetch_and_increment(int* counter) {
  u32 before;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xfffffffe;" : "=r"(before) : "l"(counter));
  return before;
}

INLINE void increment_releasing(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

INLINE int load_acquiring(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Makes ordinary writes to shared memory visible to TMA and wgmma.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

template <bool EVICT_FIRST> INLINE u64 l2_policy() {
  u64 policy;
  if constexpr (EVICT_FIRST) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

INLINE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// On sm_120 the cluster's spelling compiles to a call into the driver, which then holds gigabytes for good. The
// block's own spelling is too new for the NVRTC versions that the older cards may have.
#if __CUDA_ARCH__ >= 1200
#define TMA_TARGET "shared::cta"
#else
#define TMA_TARGET "shared::cluster"
#endif

// Coordinates run from the innermost axis. Whatever lies outside the tensor arrives as zeros.
INLINE void tma_load(u32 target, const TensorMap& map, u32 barrier, int c0, int c1, int c2, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d." TMA_TARGET ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(target), "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "l"(policy) : "memory");
}

// The box arrives at the same address in both blocks of a cluster, and each one's `barrier` counts its bytes.
INLINE void tma_multicast(u32 target, const TensorMap& map, u32 barrier, int c0, int c1, int c2, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;"
               ::"r"(target), "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "h"(u16(0b11)), "l"(policy)
               : "memory");
}

INLINE void tma_prefetch(const TensorMap& map, int c0, int c1, int c2) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(c0), "r"(c1), "r"(c2) : "memory");
}

INLINE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Makes new barriers visible to the cluster, at its next arrive and wait.
INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Writes to the same shared-memory address in block `rank` of the cluster, and counts the bytes at its `barrier`.
INLINE void send_to_block(int rank, u32 address, float value, u32 barrier) {
  asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %3, %0;"
               " st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], %2, [b];}"
               ::"r"(rank), "r"(address), "r"(__float_as_uint(value)), "r"(barrier) : "memory");
}

INLINE void barrier_arrive_in_block(int rank, u32 barrier) {
  asm volatile("{.reg .b32 b; mapa.shared::cluster.u32 b, %1, %0; mbarrier.arrive.shared::cluster.b64 _, [b];}"
               ::"r"(rank), "r"(barrier) : "memory");
}

INLINE void barrier_wait_for_cluster(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;"
               " @!p bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
}

#endif
