// The grouped GEMM without tensor cores: true fp32, and any size, stride or alignment. Config: TILE_ROWS.
#include "gemm_job.cuh"

using Params = GemmParams;

// A thread has 4 weight rows in each 64. If gated, the first half of the rows are gates and the second half ups.
constexpr int THREADS = 256, DEPTH = 16, ROW_STEP = 16, TOKENS = TILE_ROWS / ROW_STEP;
constexpr int OWNED = WEIGHT_ROWS / 16, OWNED_CHANNELS = TILE_CHANNELS / 16;

INLINE int channel_of(const Job& job, int row) {
  return job.weight_tile * TILE_CHANNELS + (GATED ? row % TILE_CHANNELS : row);
}

INLINE int owned_row(int i) { return i / 4 * 64 + threadIdx.x % 16 * 4 + i % 4; }

// With its group's or block's scale. The output's waits for the sum.
INLINE float weight_of(const Linear& linear, int expert, int output, int input) {
  const float value = value_of(*weight_address(linear, expert, output, input), input);
  if constexpr (HAS_BLOCK_SCALES) return value * *block_scale_address(linear, expert, output, input);
  if constexpr (GROUP == 0) return value;
  return (value - zero_of(linear, expert, output, input)) * group_scale_of(linear, expert, output, input);
}

struct TokenRow {
  const Input* values;
  const float* scales;

  INLINE float at(int input) const { return to_float(values[input]) * (FP8 ? scales[input / FP8_BLOCK] : 1.0f); }
};

// A thread's share of one step's operands, on its way from global to shared memory.
struct Fetched {
  float weights[OWNED], tokens[TOKENS];

  // Neighbouring threads follow whichever axis of the weights is the more nearly contiguous.
  INLINE static int weight_row(int i) { return TRANSPOSED ? threadIdx.x % WEIGHT_ROWS : i * 16 + threadIdx.x / DEPTH; }
  INLINE static int weight_input(int i) {
    return TRANSPOSED ? i * (THREADS / WEIGHT_ROWS) + threadIdx.x / WEIGHT_ROWS : threadIdx.x % DEPTH;
  }
  INLINE static int token_row(int i) { return i * 16 + threadIdx.x / DEPTH; }

  INLINE void load(const GemmParams& p, const Job& job, const TokenRow (&rows)[TOKENS], int first) {
    UNROLL for (int i = 0; i < OWNED; ++i) {
      const int channel = channel_of(job, weight_row(i)), input = first + weight_input(i);
      const bool inside = channel < CHANNELS && input < INPUTS;
      const int output = output_of(channel, weight_row(i) / TILE_CHANNELS);
      weights[i] = inside ? weight_of(p.linear, job.expert, output, input) : 0.0f;
    }
    const int input = first + threadIdx.x % DEPTH;
    UNROLL for (int i = 0; i < TOKENS; ++i) tokens[i] = input < INPUTS ? rows[i].at(input) : 0.0f;
  }
};

INLINE float owned_result(const GemmParams& p, const Job& job, const float (&sums)[OWNED], int i, float weight) {
  return result_of(p, job, channel_of(job, owned_row(i)), sums[i], sums[GATED ? i + OWNED_CHANNELS : i], weight);
}

INLINE void store_results(const GemmParams& p, const Job& job, const float (&acc)[TOKENS][OWNED]) {
  UNROLL for (int t = 0; t < TOKENS; ++t) {
    const int token = threadIdx.x / 16 * TOKENS + t;
    if (token >= job.rows) return;
    const i64 row = output_row(p, job.first_row + token);
    const float weight = routing_weight_of(p, job, token);
    UNROLL for (int i = 0; i < OWNED_CHANNELS; ++i) {
      const int channel = channel_of(job, owned_row(i));
      if (channel >= CHANNELS) continue;
      ((T*)p.output)[row * CHANNELS + channel] = from_float<T>(owned_result(p, job, acc[t], i, weight));
    }
  }
}

// The 16 lanes that share a token hold one block of it.
INLINE void store_quantized(const GemmParams& p, const Job& job, const float (&acc)[TOKENS][OWNED]) {
  UNROLL for (int t = 0; t < TOKENS; ++t) {
    const int token = threadIdx.x / 16 * TOKENS + t;
    const float weight = routing_weight_of(p, job, min(token, job.rows - 1));
    float results[OWNED_CHANNELS];
    UNROLL for (int i = 0; i < OWNED_CHANNELS; ++i)
      results[i] = channel_of(job, owned_row(i)) < CHANNELS ? owned_result(p, job, acc[t], i, weight) : 0.0f;
    quantize_and_store(p, job, token, results, [&](int word) { return channel_of(job, owned_row(4 * word)); });
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void gemm(const __grid_constant__ Params p) {
  __shared__ __align__(16) float weights[DEPTH][WEIGHT_ROWS + 4], tokens[DEPTH][TILE_ROWS + 4];
  follow_previous_kernel();
  const Job job = find_job<TILE_ROWS, ROW_STEP, WEIGHT_TILES>(p.schedule, p.schedule->tiles, blockIdx.x);
  if (job.rows == 0) return;

  TokenRow rows[TOKENS];
  UNROLL for (int i = 0; i < TOKENS; ++i) {
    const u64 row = input_row(p, job.first_row + min(Fetched::token_row(i), job.rows - 1));
    rows[i] = {(const Input*)(p.input + row * p.input_row_bytes), p.input_scales + row * INPUT_BLOCKS};
  }

  float acc[TOKENS][OWNED] = {};
  Fetched next;
  next.load(p, job, rows, 0);
  NO_UNROLL for (int first = 0; first < INPUTS; first += DEPTH) {
    __syncthreads();
    UNROLL for (int i = 0; i < OWNED; ++i)
      weights[Fetched::weight_input(i)][Fetched::weight_row(i)] = next.weights[i];
    UNROLL for (int i = 0; i < TOKENS; ++i) tokens[threadIdx.x % DEPTH][Fetched::token_row(i)] = next.tokens[i];
    __syncthreads();
    next.load(p, job, rows, first + DEPTH);

    float partial[TOKENS][OWNED] = {};  // summing in two levels keeps long rows within fp32's tolerance
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      float w[OWNED / 4][4], x[TOKENS];
      UNROLL for (int run = 0; run < OWNED / 4; ++run) load_floats(&weights[k][owned_row(4 * run)], w[run]);
      load_floats(&tokens[k][threadIdx.x / 16 * TOKENS], x);
      UNROLL for (int i = 0; i < TOKENS * OWNED; ++i)
        partial[i / OWNED][i % OWNED] = fmaf(x[i / OWNED], w[i % OWNED / 4][i % 4], partial[i / OWNED][i % OWNED]);
    }
    UNROLL for (int i = 0; i < TOKENS * OWNED; ++i) acc[i / OWNED][i % OWNED] += partial[i / OWNED][i % OWNED];
  }
  if constexpr (QUANTIZES) store_quantized(p, job, acc);
  else store_results(p, job, acc);
}
