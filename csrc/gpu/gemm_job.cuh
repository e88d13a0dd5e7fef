// A job's share of the weights, and how its sums become results, for the GEMMs that finish each sum in its own thread.
#pragma once
#include "gemm.cuh"

using Input = Either<FP8, e4m3, T>::type;

constexpr int INPUT_BLOCKS = ceil_div(INPUTS, FP8_BLOCK);
// A layer's first FP8 GEMM quantises its results for the second, so its jobs make whole blocks.
constexpr bool QUANTIZES = FP8 && FIRST;
constexpr int WEIGHT_ROWS = QUANTIZES && GATED ? 2 * FP8_BLOCK : 128, WEIGHT_TILES = ceil_div(OUTPUTS, WEIGHT_ROWS);
constexpr int TILE_CHANNELS = GATED ? WEIGHT_ROWS / 2 : WEIGHT_ROWS;

INLINE float routing_weight_of(const GemmParams& p, const Job& job, int token) {
  return NEEDS_ROUTING_WEIGHT ? p.row_weights[job.first_row + token] : 1.0f;
}

// With no gate, only `sum` counts.
INLINE float result_of(const GemmParams& p, const Job& job, int channel, float sum, float up_sum, float weight) {
  const auto finish = [&](float sum, int output) {
    const float product = sum * output_scale_of(p.linear, job.expert, output);
    return finish_product(product, bias_of(p.linear, job.expert, output), weight);
  };
  const float result = finish(sum, output_of(channel, 0));
  if constexpr (GATED) return finish_activation(result, finish(up_sum, output_of(channel, 1)), weight);
  else return FIRST ? finish_activation(result, result, weight) : result;
}

// Neighbouring lanes hold a token's results, N each, with zeros past the last channel. `channel_of_word(i)` is where
// the lane's i-th four belong. The whole warp must call.
template <int N, class ChannelOfWord>
INLINE void quantize_and_store(const GemmParams& p, const Job& job, int token, const float (&results)[N],
                               ChannelOfWord channel_of_word) {
  u32 packed[N / 4];
  const float scale = quantize_block(results, packed);
  if (token >= job.rows) return;
  const i64 row = job.first_row + token;
  UNROLL for (int i = 0; i < N / 4; ++i)
    if (channel_of_word(i) < CHANNELS) *(u32*)(p.output + row * CHANNELS + channel_of_word(i)) = packed[i];
  if (threadIdx.x % (FP8_BLOCK / N) == 0) p.output_scales[row * WEIGHT_TILES + job.weight_tile] = scale;
}
