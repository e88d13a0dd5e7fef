// Sums each token's rows in slot order.
// Config: TOP_K, WEIGHTED, MAP_SIZE, HAS_ADDEND, BY_SLOT (the rows are in slot order).
#include "rows.cuh"

using Params = UnpermuteParams;

constexpr int BATCH = ceil_div(TOP_K, ceil_div(TOP_K, 10));  // rows in flight per thread

// Negative for a skipped slot.
INLINE int row_of(const Params& p, i64 slot) {
  const int index = expert_of<MAP_SIZE>(p.indices, p.expert_map, p.index_limit, slot);
  return BY_SLOT && index >= 0 ? int(slot) : index;
}

// Rows that are still in L2 would otherwise be written to memory, though nothing reads them again.
INLINE void discard_rows(const Params& p, const Place& place) {
  constexpr int LINE = 128 / sizeof(T), LANES = LINE / VECTOR;
  if constexpr (WIDTH % LINE == 0 && LANES <= 32) {
    __syncwarp();  // the lanes that share a line have read it
    for (int k = threadIdx.x % LANES; k < TOP_K; k += LANES) {
      const int row = row_of(p, place.row * TOP_K + k);
      if (row >= 0) discard_line(p.rows + row * p.row_stride + place.column / LINE * LINE);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void unpermute(const Params p) {
  follow_previous_kernel();
  const Place place = place_of_thread();
  if (place.row >= p.tokens) return;
  float sum[VECTOR] = {};
  if constexpr (HAS_ADDEND) load_floats(p.addend + place.row * WIDTH + place.column, sum);
  NO_UNROLL for (int first = 0; first < TOP_K; first += BATCH) {
    const auto slot = [&](int k) { return place.row * TOP_K + min(first + k, TOP_K - 1); };
    float weight[BATCH], values[BATCH][VECTOR];
    int row[BATCH];
    // The usual dtype has a loop to itself, free of the branches that would make each load wait for the last.
    if (!WEIGHTED || p.weights.dtype == FLOAT32) {
      UNROLL for (int k = 0; k < BATCH; ++k) weight[k] = WEIGHTED ? ((const float*)p.weights.data)[slot(k)] : 1.0f;
    } else {
      UNROLL for (int k = 0; k < BATCH; ++k) weight[k] = float_at(p.weights, slot(k));
    }
    UNROLL for (int k = 0; k < BATCH; ++k) row[k] = first + k < TOP_K ? row_of(p, slot(k)) : -1;
    // A skipped slot reads row 0 and ignores it, again to spare a branch.
    UNROLL for (int k = 0; k < BATCH; ++k)
      load_floats(p.rows + max(row[k], 0) * p.row_stride + place.column, values[k]);
    UNROLL for (int k = 0; k < BATCH; ++k) {
      UNROLL for (int i = 0; i < VECTOR; ++i) sum[i] = row[k] >= 0 ? fmaf(weight[k], values[k][i], sum[i]) : sum[i];
    }
  }
  store_floats(p.out + place.row * WIDTH + place.column, sum);
  if (p.discard) discard_rows(p, place);
}
