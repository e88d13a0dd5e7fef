// One stack of expert matrices, as every GEMM and GEMV kernel sees it.
//
// Config: T (activations), W (weights), EXPERTS, INPUTS, OUTPUTS (gate and up together), the weights' strides
// in elements (EXPERT_STRIDE, OUTPUT_STRIDE, INPUT_STRIDE), the scales' (SCALE_*_STRIDE), HAS_BIAS, INTERLEAVED,
// WEIGHT_AT, PREWEIGHTED (the input already carries the routing weight), and ACTIVATION, which is `none` for a
// plain product.
#pragma once
#include "activation.cuh"
#include "fp8.cuh"

constexpr bool GATED = ACTIVATION != Activation::none;
constexpr bool INT8 = same<W, i8>, FP8 = same<W, e4m3>;
constexpr bool TRANSPOSED = INPUT_STRIDE != 1;           // outputs, not inputs, are contiguous
constexpr int CHANNELS = GATED ? OUTPUTS / 2 : OUTPUTS;  // the width of a result row
constexpr bool IN_HALVES = GATED && !INTERLEAVED;        // all the gates, then all the ups
constexpr bool NEEDS_ROUTING_WEIGHT = GATED && WEIGHT_AT != WeightAt::output;

// The output that holds a channel's gate (half 0) or its up projection (half 1).
INLINE int output_of(int channel, int half) {
  return !GATED ? channel : INTERLEAVED ? 2 * channel + half : half * CHANNELS + channel;
}

struct Projection {
  const W* weights;
  const float* scales;
  Floats biases;

  INLINE const W* at(int expert, int output, int input) const {
    return weights + i64(expert) * EXPERT_STRIDE + i64(output) * OUTPUT_STRIDE + i64(input) * INPUT_STRIDE;
  }
  INLINE const float* block_scale(int expert, u32 output, u32 input) const {
    const u32 block = output / FP8_BLOCK * SCALE_OUTPUT_STRIDE + input / FP8_BLOCK * SCALE_INPUT_STRIDE;
    return scales + i64(expert) * SCALE_EXPERT_STRIDE + block;
  }
  INLINE float scale(int expert, int output, int input) const {
    if constexpr (FP8) return *block_scale(expert, output, input);
    else return INT8 ? scales[i64(expert) * SCALE_EXPERT_STRIDE + output] : 1.0f;
  }
  INLINE float bias(int expert, int output) const { return HAS_BIAS ? biases[i64(expert) * OUTPUTS + output] : 0.0f; }
};

// Weighting an expert's input is weighting its product, before the bias.
INLINE float finish_product(float product, float bias, float routing_weight) {
  if constexpr (GATED && WEIGHT_AT == WeightAt::input && !PREWEIGHTED) product *= routing_weight;
  return HAS_BIAS ? product + bias : product;
}

INLINE float finish_gated(float gate, float up, float routing_weight) {
  return WEIGHT_AT == WeightAt::activation ? activate(gate, up) * routing_weight : activate(gate, up);
}
