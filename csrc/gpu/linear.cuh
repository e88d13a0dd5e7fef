// One stack of expert matrices with its epilogue, as every GEMM and GEMV kernel sees it.
//
// A kernel knows a format by its values' type and by where its scales apply:
//   group scales   one for each GROUP inputs of a row, which multiplies the values, as does its zero point (HAS_ZEROS)
//   block scales   one for each 128 x 128 weights, which multiplies a partial sum (HAS_BLOCK_SCALES)
//   output scales  one for each output or expert, which multiplies the finished sum (HAS_OUTPUT_SCALES)
//
// Config: T (activations), W (a stored item), GroupScale, OutputScale, EXPERTS, INPUTS, OUTPUTS (gate and up together),
// GROUP (0 for none), USUAL_ZERO (the zero point where none is stored), the strides of the items (*_STRIDE) and of two
// kinds of scale (BLOCK_SCALE_*_STRIDE, OUTPUT_SCALE_*_STRIDE), HAS_BIAS, INTERLEAVED, WEIGHT_AT, PREWEIGHTED (the
// input already carries the routing weight), and ACTIVATION, which is `none` for a plain product.
#pragma once
#include "activation.cuh"
#include "format.cuh"  // generated: it includes one header of formats/
#include "fp8_activations.cuh"

constexpr bool FIRST = ACTIVATION != Activation::none;  // of a layer's two products
constexpr bool FP8 = same<W, e4m3>;
constexpr int VALUES_PER_ITEM = 8 * sizeof(W) / WEIGHT_BITS;
constexpr int GROUP_INPUTS = GROUP ? GROUP : INPUTS, GROUPS = ceil_div(INPUTS, GROUP_INPUTS);
constexpr bool TRANSPOSED = INPUT_STRIDE != 1;           // outputs, not inputs, are contiguous
constexpr int CHANNELS = GATED ? OUTPUTS / 2 : OUTPUTS;  // the width of a result row
constexpr bool IN_HALVES = GATED && !INTERLEAVED;        // all the gates, then all the ups
constexpr bool NEEDS_ROUTING_WEIGHT = FIRST && WEIGHT_AT != WeightAt::output;

// The output that holds a channel's gate (half 0) or its up projection (half 1).
INLINE int output_of(int channel, int half) {
  return !GATED ? channel : INTERLEAVED ? 2 * channel + half : half * CHANNELS + channel;
}

INLINE const W* weight_address(const Linear& linear, int expert, int output, int input) {
  const i64 in_row = i64(u32(input) / VALUES_PER_ITEM) * INPUT_STRIDE;
  return (const W*)linear.data + i64(expert) * EXPERT_STRIDE + i64(output) * OUTPUT_STRIDE + in_row;
}

INLINE i64 group_index(int expert, int output, u32 input) {
  return (i64(expert) * OUTPUTS + output) * GROUPS + input / GROUP_INPUTS;
}

INLINE float group_scale_of(const Linear& linear, int expert, int output, int input) {
  return GROUP ? to_float(((const GroupScale*)linear.scales)[group_index(expert, output, input)]) : 1.0f;
}

INLINE float zero_of(const Linear& linear, int expert, int output, int input) {
  return HAS_ZEROS ? linear.zeros[group_index(expert, output, input)] : USUAL_ZERO;
}

INLINE const float* block_scale_address(const Linear& linear, int expert, u32 output, u32 input) {
  const u32 block = output / FP8_BLOCK * BLOCK_SCALE_OUTPUT_STRIDE + input / FP8_BLOCK * BLOCK_SCALE_INPUT_STRIDE;
  return (const float*)linear.scales + i64(expert) * BLOCK_SCALE_EXPERT_STRIDE + block;
}

INLINE float output_scale_of(const Linear& linear, int expert, int output) {
  if constexpr (!HAS_OUTPUT_SCALES) return 1.0f;
  const i64 index = i64(expert) * OUTPUT_SCALE_EXPERT_STRIDE + output * OUTPUT_SCALE_OUTPUT_STRIDE;
  return to_float(((const OutputScale*)linear.output_scales)[index]);
}

// Everything that multiplies one stored value.
INLINE float scale_of(const Linear& linear, int expert, int output, int input) {
  if constexpr (HAS_BLOCK_SCALES) return *block_scale_address(linear, expert, output, input);
  else return group_scale_of(linear, expert, output, input) * output_scale_of(linear, expert, output);
}

INLINE float bias_of(const Linear& linear, int expert, int output) {
  return HAS_BIAS ? float_at(linear.biases, i64(expert) * OUTPUTS + output) : 0.0f;
}

// Weighting an expert's input is weighting its product, before the bias.
INLINE float finish_product(float product, float bias, float routing_weight) {
  if constexpr (FIRST && WEIGHT_AT == WeightAt::input && !PREWEIGHTED) product *= routing_weight;
  return HAS_BIAS ? product + bias : product;
}

// With no gate, only `up` counts.
INLINE float finish_activation(float gate, float up, float routing_weight) {
  return WEIGHT_AT == WeightAt::activation ? activate(gate, up) * routing_weight : activate(gate, up);
}
