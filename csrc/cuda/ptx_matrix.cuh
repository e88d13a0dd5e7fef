// Named wrappers for the tensor cores' PTX. The wgmma instructions themselves are generated, one per width.
#pragma once
#include "ptx_memory.cuh"

// Four 8x8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSE> INLINE void load_matrices(u32 address, u32 (&m)[4]) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address));
}

// The A operand for rows 16 x `warp` and columns 16 x `k` on, of a matrix stored in swizzled lines of 128 bytes.
template <bool TRANSPOSED> INLINE void load_16_bit_fragment(u32 matrix, int warp, int lane, int k, u32 (&a)[4]) {
  const int row = lane % 8, far_rows = lane / 8 % 2, far_columns = lane / 16;
  if constexpr (TRANSPOSED)
    load_matrices<true>(matrix + swizzle<128>(16 * k + 8 * far_columns + row, 2 * warp + far_rows), a);
  else
    load_matrices<false>(matrix + swizzle<128>(16 * warp + 8 * far_rows + row, 2 * k + far_columns), a);
}

template <bool TRANSPOSE> INLINE void store_matrices(u32 address, u32 m0, u32 m1, u32 m2, u32 m3) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(m0), "r"(m1), "r"(m2), "r"(m3));
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(m0), "r"(m1), "r"(m2), "r"(m3));
}

template <class V> INLINE void mma_16x8x16(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                                    \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<V, bf16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// 32 bytes of inputs. Without FP8 tensor cores both operands are widened to f16, which holds them exactly.
template <class V> INLINE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (!same<V, e4m3>) {
    mma_16x8x16<V>(d, a, b0, b1);
  } else if constexpr (__CUDA_ARCH__ >= 890) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    UNROLL for (int shift = 0; shift < 32; shift += 16) {
      const auto widen = [&](u32 word) { return widen_e4m3_pair(u16(word >> shift)); };
      const u32 halves[] = {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])};
      mma_16x8x16<f16>(d, halves, widen(b0), widen(b1));
    }
  }
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the wait that completes it.
template <int N> INLINE void pin_registers(float* values) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// A matrix in shared memory with 128-byte rows, swizzled in groups of eight. Adding n moves it 16n bytes.
INLINE u64 matrix_descriptor(u32 address) {
  constexpr u64 LEADING = 1ull << 16, GROUP_STRIDE = u64(1024 >> 4) << 32, SWIZZLE_128 = 1ull << 62;
  return (address & 0x3ffff) >> 4 | LEADING | GROUP_STRIDE | SWIZZLE_128;
}

template <int COUNT> INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
