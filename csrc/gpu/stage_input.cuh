// The frame of the kernels that bring a GEMM's input into the form that its weights need. They work beside the
// kernel that makes the schedule. Config: MASKED (see StageInputParams).
#pragma once
#include "rows.cuh"

using Params = StageInputParams;

// Gives `visit` each of the thread's rows, its column, and whether the row is live. A warp's lanes call together.
template <int THREADS_PER_ROW, class Visit> INLINE void stage_rows(const Params& p, Visit visit) {
  start_beside_previous_kernel();
  const auto [own, column] = place_of_thread<THREADS_PER_ROW>();
  if constexpr (MASKED) {
    const int expert = u32(own) / p.rows_at_once;
    const int count = own < p.row_count ? live_rows(p.counts, expert, p.capacity) : 0;
    for (int row = u32(own) % p.rows_at_once; __any_sync(ALL_LANES, row < count); row += p.rows_at_once)
      visit(i64(expert) * p.capacity + row, column, row < count);
  } else {
    visit(own, column, own < p.row_count);
  }
  end_after_previous_kernel();
}
