// The grouped GEMM on matrix cores, with a block for each job. A wave multiplies all the job's tokens by two fragments
// of 16 weight rows, which are the same channels' gates and ups if gated. The next stage is fetched meanwhile.
#include "gemm_stage.cuh"
#include "matrix_step.cuh"

using Params = GemmParams;

constexpr int ROW_STEP = 16, TOKEN_STEPS = TILE_ROWS / ROW_STEP;
constexpr int RESULTS = GATED ? 1 : 2;  // runs of four channels that a lane has of a token

using Accumulators = Sums[TOKEN_STEPS][2];

union Memory {
  Stage stage;
  alignas(16) float results[QUANTIZES ? TILE_ROWS : 1][FP8_BLOCK + 4];
};

INLINE int lane() { return threadIdx.x % WARP_SIZE; }
INLINE int half_of(int fragment) { return GATED ? fragment : 0; }

// Within the tile.
INLINE int first_channel(int fragment) { return (threadIdx.x / WARP_SIZE * RESULTS + (GATED ? 0 : fragment)) * 16; }
INLINE int own_channels(int fragment) { return first_channel(fragment) + lane() / 16 * 4; }

// A template, because only some formats' stages have scales.
template <class S> INLINE void multiply_stage(S& stage, const Job& job, Accumulators& acc) {
  constexpr int STEPS = SPAN / 16;
  UNROLL for (int span = 0; span < SPANS; ++span) {
    const int first_quad = span * SPAN / 4 + lane() / 16;
    u64 weights[2][STEPS];
    Sums scales[2];
    UNROLL for (int f = 0; f < 2; ++f) {
      const int row = weight_row_of(first_channel(f) + step_weight_row(lane()), half_of(f));
      UNROLL for (int k = 0; k < STEPS; ++k) weights[f][k] = stage.weights.at(row, first_quad + 4 * k);
      if constexpr (SCALED)
        scales[f] = *(const Sums*)&stage.of_weights[span][half_of(f) * TILE_CHANNELS + own_channels(f)];
    }
    UNROLL for (int t = 0; t < TOKEN_STEPS; ++t) {
      if (t * ROW_STEP >= job.rows) continue;
      const int token = t * ROW_STEP + lane() % 16;
      Sums sums[2] = {SCALED ? Sums{} : acc[t][0], SCALED ? Sums{} : acc[t][1]};
      UNROLL for (int k = 0; k < STEPS; ++k) {
        const u64 tokens = stage.tokens.at(token, first_quad + 4 * k);
        UNROLL for (int f = 0; f < 2; ++f) sums[f] = matrix_step<Operand>(weights[f][k], tokens, sums[f]);
      }
      UNROLL for (int f = 0; f < 2; ++f) {
        if constexpr (SCALED) {
          if constexpr (FP8) sums[f] *= stage.of_tokens[token];
          UNROLL for (int v = 0; v < 4; ++v) acc[t][f][v] = fmaf(sums[f][v], scales[f][v], acc[t][f][v]);
        } else {
          acc[t][f] = sums[f];
        }
      }
    }
  }
}

// Gives `visit` each of the lane's tokens, a channel of the tile, and the results from there on: zeros past the end.
template <class Visit>
INLINE void for_each_result(const GemmParams& p, const Job& job, const Accumulators& acc, Visit visit) {
  UNROLL for (int t = 0; t < TOKEN_STEPS; ++t) {
    const int token = t * ROW_STEP + lane() % 16;
    if (token >= job.rows) continue;
    const float weight = routing_weight_of(p, job, token);
    UNROLL for (int f = 0; f < RESULTS; ++f) {
      const int channel = job.weight_tile * TILE_CHANNELS + own_channels(f);
      Sums results = {};
      UNROLL for (int v = 0; v < 4; ++v)
        if (channel < CHANNELS) results[v] = result_of(p, job, channel + v, acc[t][f][v], acc[t][1][v], weight);
      visit(token, own_channels(f), results);
    }
  }
}

INLINE void store_results(const GemmParams& p, const Job& job, const Accumulators& acc) {
  for_each_result(p, job, acc, [&](int token, int in_tile, Sums v) {
    const int channel = job.weight_tile * TILE_CHANNELS + in_tile;
    T* row = (T*)p.output + i64(output_row(p, job.first_row + token)) * CHANNELS;
    if (channel < CHANNELS) *(u64*)(row + channel) = join(pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]));
  });
}

// A token's block is spread over all the waves, so it is gathered in the LDS.
INLINE void store_quantized(const GemmParams& p, const Job& job, const Accumulators& acc, Memory& memory) {
  constexpr int OWNED = 8, LANES = FP8_BLOCK / OWNED;
  __syncthreads();
  for_each_result(p, job, acc, [&](int token, int channel, Sums v) { *(Sums*)&memory.results[token][channel] = v; });
  __syncthreads();
  NO_UNROLL for (int first = 0; first < job.rows; first += THREADS / LANES) {
    const int token = first + threadIdx.x / LANES, channel = threadIdx.x % LANES * OWNED;
    float results[OWNED];
    load_floats(&memory.results[min(token, job.rows - 1)][channel], results);
    const auto channel_of_word = [&](int word) { return job.weight_tile * FP8_BLOCK + channel + 4 * word; };
    quantize_and_store(p, job, token, results, channel_of_word);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void gemm(const Params p) {
  __shared__ Memory memory;
  const Job job = find_job<TILE_ROWS, ROW_STEP, WEIGHT_TILES>(p.schedule, p.schedule->tiles, blockIdx.x);
  if (job.rows == 0) return;

  Accumulators acc = {};
  Fetched next(p, job);
  next.load(p, job, 0);
  NO_UNROLL for (int first = 0; first < INPUTS; first += DEPTH) {
    __syncthreads();
    next.store(memory.stage);
    __syncthreads();
    if (first + DEPTH < INPUTS) next.load(p, job, first + DEPTH);
    multiply_stage(memory.stage, job, acc);
  }
  if constexpr (QUANTIZES) store_quantized(p, job, acc, memory);
  else store_results(p, job, acc);
}
