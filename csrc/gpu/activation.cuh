// The activations. Config: ACTIVATION, ALPHA, LIMIT.
#pragma once
#include "common.cuh"

constexpr bool GATED = ACTIVATION != Activation::none && ACTIVATION != Activation::relu2;

// Within a few ulps in both tails, unlike the one-instruction tanh.
INLINE float quick_sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(x * -1.4426950408889634f)); }

// fminf would turn a NaN into the limit, and so hide it.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

INLINE float activate(float gate, float up) {
  if constexpr (ACTIVATION == Activation::gelu) {
    return 0.5f * gate * erfcf(gate * -0.7071067811865476f) * up;
  } else if constexpr (ACTIVATION == Activation::gelu_tanh) {
    return gate * quick_sigmoid(gate * fmaf(gate * gate, 0.0713548162726f, 1.5957691216057308f)) * up;
  } else if constexpr (ACTIVATION == Activation::clamped_silu) {
    gate = at_most(gate, LIMIT);
    return gate * quick_sigmoid(ALPHA * gate) * (1.0f + within(up, LIMIT));
  } else if constexpr (ACTIVATION == Activation::limited_silu) {
    gate = at_most(gate, LIMIT);
    return gate * quick_sigmoid(gate) * within(up, LIMIT);
  } else if constexpr (ACTIVATION == Activation::capped_silu) {
    return at_most(gate * quick_sigmoid(gate), LIMIT) * within(up, LIMIT);
  } else if constexpr (ACTIVATION == Activation::relu2) {
    return up < 0.0f ? 0.0f : up * up;
  } else {
    return gate * quick_sigmoid(gate) * up;
  }
}
