// The activation on its own. Config: INTERLEAVED.
#include "activation.cuh"
#include "rows.cuh"

using Params = SwigluParams;

extern "C" __global__ __launch_bounds__(THREADS) void swiglu(const Params p) {
  follow_previous_kernel();
  const auto [row, column] = place_of_thread();
  if (row >= p.row_count) return;
  const T* x = p.x + row * p.x_stride + (INTERLEAVED ? 2 * column : column);
  float loaded[2][VECTOR], result[VECTOR];
  load_floats(x, loaded[0]);
  load_floats(x + (INTERLEAVED ? VECTOR : GATED ? WIDTH : 0), loaded[1]);
  const float scale = p.row_scale.data ? float_at(p.row_scale, row) : 1.0f;
  const auto at = [&](int i) { return loaded[i / VECTOR][i % VECTOR]; };
  UNROLL for (int i = 0; i < VECTOR; ++i)
    result[i] = (INTERLEAVED ? activate(at(2 * i), at(2 * i + 1)) : activate(at(i), at(i + VECTOR))) * scale;
  store_floats(p.out + row * WIDTH + column, result);
}
