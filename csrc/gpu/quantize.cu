// Quantises the rows that an FP8 GEMM reads. VECTOR is 16.
// Config: WEIGHTED_COPIES, which if not 0 is the rows to make from each of x's, each times its own weight.
#include "fp8_activations.cuh"
#include "rows.cuh"

using Params = StageInputParams;

constexpr int BLOCKS = ceil_div(WIDTH, FP8_BLOCK);

extern "C" __global__ __launch_bounds__(THREADS) void quantize(const Params p) {
  start_beside_previous_kernel();
  const auto [row, column] = place_of_thread<BLOCKS * FP8_BLOCK / VECTOR>();
  const bool inside = row < p.row_count && column < WIDTH;
  float values[VECTOR] = {};
  if (inside) {
    load_floats(p.x + row / max(WEIGHTED_COPIES, 1) * p.x_stride + column, values);
    UNROLL for (int i = 0; WEIGHTED_COPIES && i < VECTOR; ++i) values[i] *= float_at(p.weights, row);
  }
  u32 packed[4];
  const float scale = quantize_block(values, packed);
  if (inside) *(uint4*)(p.out + row * WIDTH + column) = {packed[0], packed[1], packed[2], packed[3]};
  if (inside && column % FP8_BLOCK == 0) p.scales[row * BLOCKS + column / FP8_BLOCK] = scale;
  end_after_previous_kernel();
}
