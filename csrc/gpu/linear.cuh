// One stack of expert matrices with its epilogue, as every GEMM and GEMV kernel sees it.
//
// A kernel knows a format by its values' type and by where its scales apply:
//   group scales   one for each GROUP inputs of a row, which multiplies the values, as does its zero point (HAS_ZEROS)
//   block scales   one for each 128 x 128 weights, which multiplies a partial sum (HAS_BLOCK_SCALES)
//   output scales  one for each output or expert, which multiplies the finished sum (HAS_OUTPUT_SCALES)
//
// A shared expert that is PIECES times as wide as the others counts as that many more of them, numbered first. Each
// piece has a run of its channels, and the sum over slots adds the pieces up. Only a single piece can have groups.
//
// Config: T (activations), W (a stored item), GroupScale, OutputScale, EXPERTS, INPUTS, OUTPUTS (gate and up together),
// GROUP (0 for none), USUAL_ZERO (the zero point where none is stored), the strides of the items (*_STRIDE) and of two
// kinds of scale (BLOCK_SCALE_*_STRIDE, OUTPUT_SCALE_*_STRIDE), HAS_BIAS, INTERLEAVED, WEIGHT_AT, PREWEIGHTED (the
// input already carries the routing weight), ACTIVATION, which is `none` for a plain product, PIECES, and the shared
// expert's own strides (SHARED_*_STRIDE).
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

static_assert(PIECES <= 1 || GROUP == 0);
constexpr int ALL_EXPERTS = PIECES + EXPERTS;

INLINE bool is_shared(int expert) { return PIECES > 0 && u32(expert) < PIECES; }
INLINE Stack stack_of(const Linear& linear, int expert) { return is_shared(expert) ? linear.shared : linear.routed; }

// An expert's matrix, output and input, as its own stack counts them.
INLINE int matrix_in_stack(int expert) { return is_shared(expert) ? 0 : expert - PIECES; }

INLINE int output_in_stack(int expert, int output) {
  if (PIECES <= 1 || !FIRST || !is_shared(expert)) return output;
  if constexpr (IN_HALVES) return output + (expert + (output >= CHANNELS ? PIECES - 1 : 0)) * CHANNELS;
  else return output + expert * OUTPUTS;
}

INLINE u32 input_in_stack(int expert, int input) {
  return PIECES > 1 && !FIRST && is_shared(expert) ? input + expert * INPUTS : input;
}

INLINE const W* weight_address(const Linear& linear, int expert, int output, int input) {
  const i64 output_stride = is_shared(expert) ? SHARED_OUTPUT_STRIDE : OUTPUT_STRIDE;
  const i64 input_stride = is_shared(expert) ? SHARED_INPUT_STRIDE : INPUT_STRIDE;
  const i64 in_row = i64(input_in_stack(expert, input) / VALUES_PER_ITEM) * input_stride;
  const W* matrix = (const W*)stack_of(linear, expert).data + i64(matrix_in_stack(expert)) * EXPERT_STRIDE;
  return matrix + output_in_stack(expert, output) * output_stride + in_row;
}

INLINE i64 group_index(int expert, int output, u32 input) {
  return (i64(matrix_in_stack(expert)) * OUTPUTS + output) * GROUPS + input / GROUP_INPUTS;
}

INLINE float group_scale_of(const Linear& linear, int expert, int output, int input) {
  const GroupScale* scales = (const GroupScale*)stack_of(linear, expert).scales;
  return GROUP ? to_float(scales[group_index(expert, output, input)]) : 1.0f;
}

INLINE float zero_of(const Linear& linear, int expert, int output, int input) {
  return HAS_ZEROS ? stack_of(linear, expert).zeros[group_index(expert, output, input)] : USUAL_ZERO;
}

INLINE const float* block_scale_address(const Linear& linear, int expert, int output, int input) {
  const u32 output_stride = is_shared(expert) ? SHARED_BLOCK_SCALE_OUTPUT_STRIDE : BLOCK_SCALE_OUTPUT_STRIDE;
  const u32 input_stride = is_shared(expert) ? SHARED_BLOCK_SCALE_INPUT_STRIDE : BLOCK_SCALE_INPUT_STRIDE;
  const u32 block = u32(output_in_stack(expert, output)) / FP8_BLOCK * output_stride +
                    input_in_stack(expert, input) / FP8_BLOCK * input_stride;
  const float* scales = (const float*)stack_of(linear, expert).scales;
  return scales + i64(matrix_in_stack(expert)) * BLOCK_SCALE_EXPERT_STRIDE + block;
}

INLINE const OutputScale* output_scale_address(const Linear& linear, int expert, int output) {
  const OutputScale* scales = (const OutputScale*)stack_of(linear, expert).output_scales;
  return scales + i64(matrix_in_stack(expert)) * OUTPUT_SCALE_EXPERT_STRIDE +
         output_in_stack(expert, output) * OUTPUT_SCALE_OUTPUT_STRIDE;
}

INLINE float output_scale_of(const Linear& linear, int expert, int output) {
  return HAS_OUTPUT_SCALES ? to_float(*output_scale_address(linear, expert, output)) : 1.0f;
}

// Everything that multiplies one stored value.
INLINE float scale_of(const Linear& linear, int expert, int output, int input) {
  if constexpr (HAS_BLOCK_SCALES) return *block_scale_address(linear, expert, output, input);
  else return group_scale_of(linear, expert, output, input) * output_scale_of(linear, expert, output);
}

INLINE float bias_of(const Linear& linear, int expert, int output) {
  if (!HAS_BIAS || (!FIRST && expert > 0 && is_shared(expert))) return 0.0f;  // the pieces' sum takes it once
  const i64 index = i64(matrix_in_stack(expert)) * OUTPUTS + output_in_stack(expert, output);
  return float_at(stack_of(linear, expert).biases, index);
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
