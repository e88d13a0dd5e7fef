// The matrix-vector kernel for weights whose inputs are contiguous. A block reads ROWS whole rows.
// Config: ROWS, BLOCKS_PER_SM, LOADS (16-byte loads that a thread keeps in flight).
#include "gemv.cuh"

using Params = GemvParams;

constexpr int ROW_VECTORS = INPUTS / VECTOR, PASSES = ceil_div(SLOTS * ROW_VECTORS, THREADS);
// Passes in flight, as far as registers hold their weights and their inputs.
constexpr int X_VECTORS = 8 * sizeof(T) / WEIGHT_BITS;
constexpr int BATCH = ceil_div(PASSES, ceil_div(PASSES, smaller(LOADS / ROWS, 8 / X_VECTORS)));
constexpr int HALVES = GATED ? 2 : 1, BLOCK_CHANNELS = ROWS / HALVES;
constexpr int SCALES = GROUP ? ceil_div(VECTOR, GROUP_INPUTS) : 1, SCALE_SPAN = VECTOR / SCALES;  // in a vector

// ptxas saves registers by moving each load down to its use, but it moves none past a barrier.
INLINE void issue_loads_now() { __syncwarp(); }

// Rounds the inputs to e4m3, as the FP8 GEMM's are, and returns their scale.
INLINE float round_to_fp8(float (&x)[VECTOR]) {
  float scale = 1.0f;
  if constexpr (FP8) {
    u32 packed[VECTOR / 4];
    scale = quantize_block(x, packed);
    UNROLL for (int i = 0; i < VECTOR / 4; ++i) unpack_e4m3(packed[i], x + 4 * i);
  }
  return scale;
}

// Where a thread works in one pass. The expert is negative if it has nothing to do.
struct Work { int k, expert, input; };

INLINE Work work_of(const Slot (&slots)[SLOTS], int pass) {
  const int index = pass * THREADS + threadIdx.x, k = min(index / ROW_VECTORS, SLOTS - 1);
  return {k, index < SLOTS * ROW_VECTORS ? slots[k].expert : -1, index % ROW_VECTORS * VECTOR};
}

INLINE bool has_work(const Slot (&slots)[SLOTS], int first_pass) {
  bool found = false;
  UNROLL for (int pass = 0; pass < BATCH; ++pass) found |= work_of(slots, first_pass + pass).expert >= 0;
  return found;
}

INLINE int output_of_row(int row) {
  const int channel = blockIdx.x * BLOCK_CHANNELS + row / HALVES;
  return output_of(CHANNELS % BLOCK_CHANNELS ? min(channel, CHANNELS - 1) : channel, row % HALVES);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemv(const Params p) {
  __shared__ Slot slots[SLOTS];
  __shared__ float warp_sums[WARPS][ROWS];
  if constexpr (FIRST) wait_for_previous_kernel();
  let_next_kernel_start();
  read_slots(p, slots);
  if (FIRST && slots[0].expert < 0) return;

  float sums[ROWS] = {};
  NO_UNROLL for (int first = 0; first < PASSES; first += BATCH) {
    uint4 weights[BATCH][ROWS];
    float scales[BATCH][ROWS][SCALES], zeros[BATCH][ROWS];
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = work_of(slots, first + pass);
      UNROLL for (int row = 0; row < ROWS; ++row)
        weights[pass][row] = stream_if(weight_address(p.linear, expert, output_of_row(row), input), expert >= 0);
      UNROLL for (int row = 0; row < ROWS; ++row) {
        UNROLL for (int s = 0; s < SCALES; ++s)
          scales[pass][row][s] = scale_of(p.linear, max(expert, 0), output_of_row(row), input + s * SCALE_SPAN);
        zeros[pass][row] = zero_of(p.linear, max(expert, 0), output_of_row(row), input);
      }
    }
    if (!FIRST && first == 0) wait_for_previous_kernel();

    uint4 inputs[BATCH][X_VECTORS];
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = work_of(slots, first + pass);
      UNROLL for (int i = 0; i < X_VECTORS; ++i)
        inputs[pass][i] = load_if((const uint4*)(input_of(p, k) + input) + i, expert >= 0);
    }
    issue_loads_now();
    // ptxas also lifts arithmetic above a barrier, where FP8's holds up the loads. A branch stops that, which gains up
    // to 10% with output scales, and loses up to 5% with block scales.
    if (FP8 && HAS_OUTPUT_SCALES && !__any_sync(ALL_LANES, has_work(slots, first))) continue;
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = work_of(slots, first + pass);
      float x[VECTOR];
      UNROLL for (int i = 0; i < X_VECTORS; ++i) unpack_vector<T>(inputs[pass][i], x + i * VECTOR / X_VECTORS);
      UNROLL for (int i = 0; PREWEIGHTED && i < VECTOR; ++i) x[i] *= slots[k].weight;
      const float factor = round_to_fp8(x) * (FIRST ? 1.0f : slots[k].weight);
      UNROLL for (int row = 0; row < ROWS; ++row) {
        float w[VECTOR];
        unpack_weights(weights[pass][row], zeros[pass][row], w);
        UNROLL for (int s = 0; s < SCALES; ++s) {
          float dot = 0.0f;
          UNROLL for (int i = s * SCALE_SPAN; i < (s + 1) * SCALE_SPAN; ++i) dot = fmaf(w[i], x[i], dot);
          sums[row] = fmaf(dot, expert >= 0 ? factor * scales[pass][row][s] : 0.0f, sums[row]);
        }
      }
    }
  }

  UNROLL for (int row = 0; row < ROWS; ++row) {
    const float sum = warp_sum(sums[row]);
    if (threadIdx.x % WARP_SIZE == 0) warp_sums[threadIdx.x / WARP_SIZE][row] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= BLOCK_CHANNELS) return;
  store_channel(p, slots, blockIdx.x * BLOCK_CHANNELS + threadIdx.x, [&](int half) {
    float sum = 0.0f;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += warp_sums[warp][threadIdx.x * HALVES + half];
    return sum;
  });
}
