// The matrix-vector kernel for weights whose inputs are contiguous. A block reads ROWS whole rows.
#include "gemv.cuh"

constexpr int ROW_VECTORS = INPUTS / VECTOR, PASSES = ceil_div(SLOTS * ROW_VECTORS, THREADS);
constexpr int BATCH = ceil_div(PASSES, ceil_div(PASSES, LOADS / ROWS));  // passes in flight
constexpr int HALVES = GATED ? 2 : 1, BLOCK_CHANNELS = ROWS / HALVES;

INLINE void unpack_weights(uint4 vector, float (&values)[VECTOR]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  if constexpr (FP8) {
    UNROLL for (int i = 0; i < 4; ++i) unpack_e4m3(words[i], values + 4 * i);
  } else if constexpr (INT8) {
    // The byte, offset by 128, becomes the low mantissa bits of 2^23. A conversion instruction is slower.
    UNROLL for (int i = 0; i < 16; ++i)
      values[i] = __uint_as_float(__byte_perm(words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4)) - 8388736.0f;
  } else {
    unpack_vector<W>(vector, values);
  }
}

// Rounds the inputs to e4m3, as the FP8 GEMM's are, and returns their scale.
INLINE float round_to_fp8(float (&x)[VECTOR]) {
  if constexpr (!FP8) return 1.0f;
  u32 packed[VECTOR / 4];
  const float scale = quantize_block(x, packed);
  UNROLL for (int i = 0; i < VECTOR / 4; ++i) unpack_e4m3(packed[i], x + 4 * i);
  return scale;
}

// Where a thread works in one pass. The expert is negative if it has nothing to do.
struct Share { int k, expert, input; };

INLINE Share share_of(const Slot (&slots)[SLOTS], int pass) {
  const int index = pass * THREADS + threadIdx.x, k = min(index / ROW_VECTORS, SLOTS - 1);
  return {k, index < SLOTS * ROW_VECTORS ? slots[k].expert : -1, index % ROW_VECTORS * VECTOR};
}

INLINE int output_of_row(int row) {
  const int channel = blockIdx.x * BLOCK_CHANNELS + row / HALVES;
  return output_of(CHANNELS % BLOCK_CHANNELS ? min(channel, CHANNELS - 1) : channel, row % HALVES);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemv(const Params p) {
  __shared__ Slot slots[SLOTS];
  __shared__ float warp_sums[WARPS][ROWS];
  read_slots(p, slots);
  if (GATED && slots[0].expert < 0) return;

  float sums[ROWS] = {};
  NO_UNROLL for (int first = 0; first < PASSES; first += BATCH) {
    uint4 weights[BATCH][ROWS];
    float scales[BATCH][ROWS];
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = share_of(slots, first + pass);
      UNROLL for (int row = 0; row < ROWS; ++row)
        weights[pass][row] = load_streaming(p.projection.at(expert, output_of_row(row), input), expert >= 0);
      UNROLL for (int row = 0; row < ROWS; ++row)
        scales[pass][row] = sizeof(W) > 1 || expert >= 0 ? p.projection.scale(expert, output_of_row(row), input) : 0.0f;
    }
    if (!GATED && first == 0) wait_for_previous_kernel();

    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = share_of(slots, first + pass);
      float x[VECTOR] = {};
      if (expert >= 0) load_floats(input_of(p, k) + input, x);
      const float factor = round_to_fp8(x) * (GATED ? 1.0f : slots[k].weight);
      UNROLL for (int row = 0; row < ROWS; ++row) {
        float w[VECTOR], dot = 0.0f;
        unpack_weights(weights[pass][row], w);
        UNROLL for (int i = 0; i < VECTOR; ++i) dot = fmaf(w[i], x[i], dot);
        sums[row] = fmaf(dot, factor * scales[pass][row], sums[row]);
      }
    }
  }

  UNROLL for (int row = 0; row < ROWS; ++row) {
    const float sum = warp_sum(sums[row]);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32][row] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= BLOCK_CHANNELS) return;
  store_channel(p, slots, blockIdx.x * BLOCK_CHANNELS + threadIdx.x, [&](int half) {
    float sum = 0.0f;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += warp_sums[warp][threadIdx.x * HALVES + half];
    return sum;
  });
}
