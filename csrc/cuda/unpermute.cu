// Sums each token's rows in slot order. Config: TOP_K, WEIGHTED.
#include "rows.cuh"

struct Params {
  const T* rows;
  i64 row_stride;
  Indices row_of;
  Floats weights;
  T* out;
  int row_count, tokens;
};
CHECK_PARAMS(Params);

constexpr int BATCH = ceil_div(TOP_K, ceil_div(TOP_K, 10));  // rows in flight per thread

extern "C" __global__ __launch_bounds__(THREADS) void unpermute(const Params p) {
  follow_previous_kernel();
  const auto [token, column] = place_of_thread();
  if (token >= p.tokens) return;
  float sum[VECTOR] = {};
  NO_UNROLL for (int first = 0; first < TOP_K; first += BATCH) {
    const i64 slot = token * TOP_K + first;
    int row[BATCH];
    Elements elements[BATCH] = {};
    UNROLL for (int k = 0; k < BATCH; ++k) row[k] = first + k < TOP_K ? p.row_of.below(p.row_count, slot + k) : -1;
    UNROLL for (int k = 0; k < BATCH; ++k)
      if (row[k] >= 0) elements[k] = *(const Elements*)(p.rows + row[k] * p.row_stride + column);
    UNROLL for (int k = 0; k < BATCH; ++k) {
      const float weight = WEIGHTED && row[k] >= 0 ? p.weights[slot + k] : 1.0f;
      UNROLL for (int i = 0; i < VECTOR; ++i) sum[i] = fmaf(weight, to_float(elements[k].values[i]), sum[i]);
    }
  }
  store_floats(p.out + token * WIDTH + column, sum);
}
