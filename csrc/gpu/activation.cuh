// The gated activations. Config: ACTIVATION, ALPHA, LIMIT.
#pragma once
#include "common.cuh"

// Within a few ulps in both tails, unlike the one-instruction tanh.
INLINE float quick_sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(x * -1.4426950408889634f)); }

// fminf would turn a NaN into the limit, and so hide it.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }

INLINE float activate(float gate, float up) {
  if constexpr (ACTIVATION == Activation::gelu) {
    return 0.5f * gate * erfcf(gate * -0.7071067811865476f) * up;
  } else if constexpr (ACTIVATION == Activation::gelu_tanh) {
    return gate * quick_sigmoid(gate * fmaf(gate * gate, 0.0713548162726f, 1.5957691216057308f)) * up;
  } else if constexpr (ACTIVATION == Activation::clamped_silu) {
    gate = at_most(gate, LIMIT);
    return gate * quick_sigmoid(ALPHA * gate) * (1.0f - at_most(-at_most(up, LIMIT), LIMIT));
  } else {
    return gate * quick_sigmoid(gate) * up;
  }
}
