// Copies the 16-bit rows that a 4-bit GEMM reads, in the order of reordered_input (gemm.cuh). VECTOR is 8.
#include "stage_input.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void reorder(const Params p) {
  stage_rows<WIDTH / VECTOR>(p, [&](i64 row, int column, bool live) {
    if (!live) return;
    // Of each 32 values, thread q of four takes q, q + 4, ..., q + 28.
    const int q = column / 8 % 4;
    const uint4* run = (const uint4*)(p.x + row * p.x_stride + column / 32 * 32);
    u32 words[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint4 v = run[i];
      words[i] = __byte_perm(q < 2 ? v.x : v.y, q < 2 ? v.z : v.w, q % 2 ? 0x7632 : 0x5410);
    }
    *(uint4*)((T*)p.out + row * WIDTH + column) = {words[0], words[1], words[2], words[3]};
  });
}
