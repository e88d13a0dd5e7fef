// Copies token rows into sorted order, and zeroes the rows that belong to no expert. Config: TOP_K.
#include "rows.cuh"

using Params = PermuteParams;

extern "C" __global__ __launch_bounds__(THREADS) void gather_rows(const Params p) {
  follow_previous_kernel();
  const auto [row, column] = place_of_thread();
  if (row >= p.row_count) return;
  const int slot = row < p.bounds[0] ? p.slot_of_row[row] : -1;
  Elements elements = {};
  if (slot >= 0) elements = *(const Elements*)(p.x + slot / TOP_K * p.x_stride + column);
  *(Elements*)(p.rows + row * WIDTH + column) = elements;
}

// Usually there are few such rows, so a small grid strides over just those.
extern "C" __global__ __launch_bounds__(THREADS) void zero_unused_rows(const Params p) {
  follow_previous_kernel();
  constexpr int PER_ROW = WIDTH / VECTOR;
  const i64 before = i64(p.bounds[0]) * PER_ROW, used = i64(p.bounds[1]) * PER_ROW - before;
  for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < p.row_count * PER_ROW - used; i += gridDim.x * THREADS)
    ((Elements*)p.rows)[i < before ? i : i + used] = {};
}
