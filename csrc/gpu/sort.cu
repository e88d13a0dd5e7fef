// A stable counting sort of routing slots by expert, and the GEMM schedule that follows from it.
// Config: EXPERTS (at most 1,024), THREADS, MAP_SIZE (see local_id).
#include "schedule.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int OWNED = ceil_div(EXPERTS, THREADS);  // consecutive experts that each thread accounts for
constexpr int ID_BITS = 11;                        // tell every expert, and -1, apart

using Params = SortParams;

// Combines the values of all earlier threads, and in `total` those of all threads. Zero must be neutral.
template <class Combine> INLINE i64 scan_block(i64 value, i64& total, Combine combine) {
  __shared__ i64 warp_totals[WARPS];
  const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
  UNROLL for (int step = 1; step < WARP_SIZE; step *= 2) {
    const i64 earlier = __shfl_up_sync(ALL_LANES, value, step);
    if (lane >= step) value = combine(earlier, value);
  }
  if (lane == WARP_SIZE - 1) warp_totals[warp] = value;
  __syncthreads();
  i64 before = __shfl_up_sync(ALL_LANES, value, 1);
  if (lane == 0) before = 0;
  total = 0;
  UNROLL for (int other = 0; other < WARPS; ++other) {
    if (other == warp) before = combine(total, before);
    total = combine(total, warp_totals[other]);
  }
  return before;
}

// Rows and tiles are scanned together, as the two halves of one number.
struct Position { int row, tile; };

INLINE Position positions_before(Position size, Position& total) {
  i64 sum;
  const i64 before = scan_block(size.row | i64(size.tile) << 32, sum, [](i64 a, i64 b) { return a + b; });
  total = {int(sum), int(sum >> 32)};
  return {int(before), int(before >> 32)};
}

INLINE int first_slot_of(const Params& p, int block) {
  return min(i64(block) * WARPS * p.slots_per_warp, i64(p.slots));
}

// Each warp has a run of consecutive slots. `visit` gets a slot and its expert, or -1, in every lane.
template <class Visit> INLINE void for_each_slot(const Params& p, Visit visit) {
  const int first = (blockIdx.x * WARPS + threadIdx.x / WARP_SIZE) * p.slots_per_warp;
  for (int base = first; base < min(first + p.slots_per_warp, p.slots); base += WARP_SIZE) {
    const int slot = base + threadIdx.x % WARP_SIZE;
    visit(slot, slot < p.slots ? expert_of<MAP_SIZE>(p.ids, p.expert_map, EXPERTS, slot) : -1);
  }
}

// Counts the slots from `first` to `end`, with enough loads in flight that a long run is soon done.
INLINE void count_run(const Params& p, int first, int end, int* counts) {
  constexpr int BATCH = 16;
  for (int base = first + threadIdx.x; base < end; base += BATCH * THREADS) {
    i64 ids[BATCH];
    if (p.ids.item_size == 4) {
      UNROLL for (int i = 0; i < BATCH; ++i) ids[i] = ((const int*)p.ids.data)[min(base + i * THREADS, end - 1)];
    } else {
      UNROLL for (int i = 0; i < BATCH; ++i) ids[i] = ((const i64*)p.ids.data)[min(base + i * THREADS, end - 1)];
    }
    UNROLL for (int i = 0; i < BATCH; ++i) ids[i] = local_id<MAP_SIZE>(p.expert_map, ids[i]);
    UNROLL for (int i = 0; i < BATCH; ++i)
      if (base + i * THREADS < end && u64(ids[i]) < EXPERTS) atomicAdd(&counts[ids[i]], 1);
  }
}

// Runs before place_slots when the slots are too many for every block to count them all.
extern "C" __global__ __launch_bounds__(THREADS) void count_slots(const Params p) {
  __shared__ int counts[EXPERTS];
  for (int e = threadIdx.x; e < EXPERTS; e += THREADS) counts[e] = 0;
  __syncthreads();
  follow_previous_kernel();
  count_run(p, first_slot_of(p, blockIdx.x), first_slot_of(p, blockIdx.x + 1), counts);
  __syncthreads();
  for (int e = threadIdx.x; e < EXPERTS; e += THREADS) p.block_counts[blockIdx.x * EXPERTS + e] = counts[e];
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void place_slots(const Params p) {
  __shared__ int cursor[WARPS][EXPERTS];  // first a warp's count for an expert, then its next row
  __shared__ int earlier[EXPERTS], later[EXPERTS];  // counts of the other blocks' slots
  const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  for (int e = lane; e < EXPERTS; e += WARP_SIZE) cursor[warp][e] = 0;
  for (int e = threadIdx.x; e < EXPERTS; e += THREADS) earlier[e] = later[e] = 0;
  __syncthreads();
  follow_previous_kernel();
  if (!p.block_counts) {
    count_run(p, 0, first_slot_of(p, blockIdx.x), earlier);
    count_run(p, first_slot_of(p, blockIdx.x + 1), p.slots, later);
  }
  for_each_slot(p, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&cursor[warp][expert], 1);
  });
  __syncthreads();

  int count[OWNED] = {}, in_earlier_blocks[OWNED] = {};
  Position size[OWNED], owned = {}, total;
  UNROLL for (int i = 0; i < OWNED; ++i) {
    const int expert = threadIdx.x * OWNED + i;
    if (expert < EXPERTS && !p.block_counts) {
      in_earlier_blocks[i] = earlier[expert];
      count[i] = earlier[expert] + later[expert];
      UNROLL for (int w = 0; w < WARPS; ++w) count[i] += cursor[w][expert];
    } else if (expert < EXPERTS) {
      _Pragma("unroll 16") for (int block = 0; block < gridDim.x; ++block) {
        const int there = p.block_counts[block * EXPERTS + expert];
        count[i] += there;
        if (block < blockIdx.x) in_earlier_blocks[i] += there;
      }
    }
    size[i] = {ceil_div(count[i], p.alignment) * p.alignment, ceil_div(count[i], p.tile_rows)};
    owned = {owned.row + size[i].row, owned.tile + size[i].tile};
  }

  Position start = positions_before(owned, total);
  UNROLL for (int i = 0; i < OWNED; ++i) {
    const int expert = threadIdx.x * OWNED + i;
    if (expert >= EXPERTS) break;
    int row = start.row + in_earlier_blocks[i];
    UNROLL for (int w = 0; w < WARPS; ++w) {
      const int in_warp = cursor[w][expert];
      cursor[w][expert] = row;
      row += in_warp;
    }
    if (p.schedule) schedule_expert(p.schedule, expert, start.row, count[i], start.tile, p.tile_rows);
    if (p.offsets && blockIdx.x == 0) p.offsets[expert] = start.row;
    for (int pad = count[i] + blockIdx.x; pad < size[i].row; pad += gridDim.x) p.slot_of_row[start.row + pad] = -1;
    start = {start.row + size[i].row, start.tile + size[i].tile};
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    if (p.schedule) start_schedule(p.schedule, total.tile);
    if (p.offsets) p.offsets[EXPERTS] = total.row;
  }
  __syncthreads();

  for_each_slot(p, [&](int slot, int expert) {
    const LaneMask alike = lanes_alike<ID_BITS>(expert);
    const int row = expert < 0 ? -1 : cursor[warp][expert] + count_bits(alike & (lane_bit(lane) - 1));
    __syncwarp();
    if (p.row_of && slot < p.slots) p.row_of[slot] = row;
    if (expert >= 0) {
      if (alike >> lane == 1) cursor[warp][expert] = row + 1;
      p.slot_of_row[row] = slot;
      if (p.row_weights) p.row_weights[row] = float_at(p.weights, slot);
    }
    __syncwarp();
  });
}

// For the experts that a thread owns.
INLINE void schedule_runs(const Params& p, const int (&first_row)[OWNED], const int (&rows)[OWNED]) {
  Position owned = {}, total;
  UNROLL for (int i = 0; i < OWNED; ++i) owned.tile += ceil_div(rows[i], p.tile_rows);
  int tile = positions_before(owned, total).tile;
  UNROLL for (int i = 0; i < OWNED; ++i) {
    schedule_expert(p.schedule, threadIdx.x * OWNED + i, first_row[i], rows[i], tile, p.tile_rows);
    tile += ceil_div(rows[i], p.tile_rows);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) start_schedule(p.schedule, total.tile);
}

// Schedules the live rows at the start of each expert's capacity.
extern "C" __global__ __launch_bounds__(THREADS) void schedule_counts(const Params p) {
  follow_previous_kernel();
  int first_row[OWNED], rows[OWNED];
  UNROLL for (int i = 0; i < OWNED; ++i) {
    const int expert = threadIdx.x * OWNED + i;
    first_row[i] = min(expert, EXPERTS) * p.slots;
    rows[i] = expert < EXPERTS ? live_rows(p.ids, expert, p.slots) : 0;
  }
  schedule_runs(p, first_row, rows);
}

// Schedules rows that are already grouped. The caller's offsets are clamped and made monotonic, and
// `offsets` receives the first and the last of them.
extern "C" __global__ __launch_bounds__(THREADS) void schedule_offsets(const Params p) {
  follow_previous_kernel();
  int bound[OWNED + 1];
  UNROLL for (int i = 0; i <= OWNED; ++i) {
    const i64 given = index_at(p.ids, min(int(threadIdx.x) * OWNED + i, EXPERTS));
    bound[i] = max(int(min(max(given, 0ll), i64(p.slots))), i ? bound[i - 1] : 0);
  }
  i64 last;
  const int earlier = scan_block(bound[OWNED], last, [](i64 a, i64 b) { return max(a, b); });

  int first_row[OWNED], rows[OWNED];
  UNROLL for (int i = 0; i < OWNED; ++i) {
    first_row[i] = max(bound[i], earlier);
    rows[i] = max(bound[i + 1], earlier) - first_row[i];
  }
  schedule_runs(p, first_row, rows);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    p.offsets[0] = bound[0];
    p.offsets[1] = last;
  }
}
