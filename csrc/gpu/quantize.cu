// Quantises the rows that an FP8 GEMM reads. VECTOR is 16.
// Config: WEIGHTED_COPIES, which if not 0 is the rows to make from each of x's, each times its own weight.
#include "fp8_activations.cuh"
#include "stage_input.cuh"

constexpr int BLOCKS = ceil_div(WIDTH, FP8_BLOCK);

extern "C" __global__ __launch_bounds__(THREADS) void quantize(const Params p) {
  stage_rows<BLOCKS * FP8_BLOCK / VECTOR>(p, [&](i64 row, int column, bool live) {
    const bool inside = live && column < WIDTH;
    float values[VECTOR] = {};
    if (inside) {
      load_floats(p.x + row / max(WEIGHTED_COPIES, 1) * p.x_stride + column, values);
      UNROLL for (int i = 0; WEIGHTED_COPIES && i < VECTOR; ++i) values[i] *= float_at(p.weights, row);
    }
    u32 packed[4];
    const float scale = quantize_block(values, packed);
    if (!inside) return;
    *(uint4*)(p.out + row * WIDTH + column) = {packed[0], packed[1], packed[2], packed[3]};
    if (column % FP8_BLOCK == 0) p.scales[row * BLOCKS + column / FP8_BLOCK] = scale;
  });
}
