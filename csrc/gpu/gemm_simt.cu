// The grouped GEMM without tensor cores: true fp32, and any size, stride or alignment. Config: TILE_ROWS.
#include "gemm.cuh"

using Params = GemmParams;

// A block has 128 weight rows, and each thread 8 of them: 4 in each half, which are the gate and up if gated.
constexpr int THREADS = 256, DEPTH = 16, ROW_STEP = 16, TOKENS = TILE_ROWS / ROW_STEP;
constexpr int WEIGHT_TILES = ceil_div(OUTPUTS, 128);

INLINE int channel_of(const Job& job, int row) {
  return GATED ? job.weight_tile * 64 + row % 64 : job.weight_tile * 128 + row;
}

// With its group's scale. The output's waits for the sum.
INLINE float weight_of(const Linear& linear, int expert, int output, int input) {
  const float value = value_of(*weight_address(linear, expert, output, input), input);
  if constexpr (GROUP == 0) return value;
  return (value - zero_of(linear, expert, output, input)) * group_scale_of(linear, expert, output, input);
}

// A thread's share of one step's operands, on its way from global to shared memory.
struct Fetched {
  float weights[8], tokens[TOKENS];

  // Neighbouring threads follow whichever axis of the weights is the more nearly contiguous.
  INLINE static int weight_row(int i) { return INPUT_STRIDE == 1 ? i * 16 + threadIdx.x / DEPTH : threadIdx.x % 128; }
  INLINE static int weight_input(int i) { return INPUT_STRIDE == 1 ? threadIdx.x % DEPTH : i * 2 + threadIdx.x / 128; }
  INLINE static int token_row(int i) { return i * 16 + threadIdx.x / DEPTH; }

  INLINE void load(const GemmParams& p, const Job& job, const T* const (&rows)[TOKENS], int first) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const int channel = channel_of(job, weight_row(i)), input = first + weight_input(i);
      const bool inside = channel < CHANNELS && input < INPUTS;
      const int output = output_of(channel, weight_row(i) / 64);
      weights[i] = inside ? weight_of(p.linear, job.expert, output, input) : 0.0f;
    }
    const int input = first + threadIdx.x % DEPTH;
    UNROLL for (int i = 0; i < TOKENS; ++i) tokens[i] = input < INPUTS ? to_float(rows[i][input]) : 0.0f;
  }
};

INLINE void store_results(const GemmParams& p, const Job& job, const float (&acc)[TOKENS][8]) {
  UNROLL for (int t = 0; t < TOKENS; ++t) {
    const int token = threadIdx.x / 16 * TOKENS + t;
    if (token >= job.rows) return;
    const i64 row = output_row(p, job.first_row + token);
    const float weight = NEEDS_ROUTING_WEIGHT ? p.row_weights[job.first_row + token] : 1.0f;
    UNROLL for (int i = 0; i < (GATED ? 4 : 8); ++i) {
      const int channel = channel_of(job, i / 4 * 64 + threadIdx.x % 16 * 4 + i % 4);
      if (channel >= CHANNELS) continue;
      const auto finish = [&](float sum, int output) {
        const float product = sum * output_scale_of(p.linear, job.expert, output);
        return finish_product(product, bias_of(p.linear, job.expert, output), weight);
      };
      float result = finish(acc[t][i], output_of(channel, 0));
      if constexpr (GATED) result = finish_activation(result, finish(acc[t][i + 4], output_of(channel, 1)), weight);
      else if constexpr (FIRST) result = finish_activation(result, result, weight);
      ((T*)p.output)[row * CHANNELS + channel] = from_float<T>(result);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void gemm(const __grid_constant__ Params p) {
  __shared__ __align__(16) float weights[DEPTH][128 + 4], tokens[DEPTH][TILE_ROWS + 4];
  follow_previous_kernel();
  const Job job = find_job<TILE_ROWS, ROW_STEP, WEIGHT_TILES>(p.schedule, p.schedule->tiles, blockIdx.x);
  if (job.rows == 0) return;

  const T* rows[TOKENS];
  UNROLL for (int i = 0; i < TOKENS; ++i) {
    const u64 row = input_row(p, job.first_row + min(Fetched::token_row(i), job.rows - 1));
    rows[i] = (const T*)(p.input + row * p.input_row_bytes);
  }

  float acc[TOKENS][8] = {};
  Fetched next;
  next.load(p, job, rows, 0);
  NO_UNROLL for (int first = 0; first < INPUTS; first += DEPTH) {
    __syncthreads();
    UNROLL for (int i = 0; i < 8; ++i) weights[Fetched::weight_input(i)][Fetched::weight_row(i)] = next.weights[i];
    UNROLL for (int i = 0; i < TOKENS; ++i) tokens[threadIdx.x % DEPTH][Fetched::token_row(i)] = next.tokens[i];
    __syncthreads();
    next.load(p, job, rows, first + DEPTH);

    float partial[TOKENS][8] = {};  // summing in two levels keeps long rows within fp32's tolerance
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      float w[2][4], x[TOKENS];
      UNROLL for (int half = 0; half < 2; ++half) load_floats(&weights[k][half * 64 + threadIdx.x % 16 * 4], w[half]);
      load_floats(&tokens[k][threadIdx.x / 16 * TOKENS], x);
      UNROLL for (int i = 0; i < TOKENS * 8; ++i)
        partial[i / 8][i % 8] = fmaf(x[i / 8], w[i / 4 % 2][i % 4], partial[i / 8][i % 8]);
    }
    UNROLL for (int i = 0; i < TOKENS * 8; ++i) acc[i / 8][i % 8] += partial[i / 8][i % 8];
  }
  store_results(p, job, acc);
}
