// What the two matrix-vector kernels share. They serve the smallest batches in two launches, with no sort.
//
// In the first launch a block works for one slot. In the second it works for one token, and treats the token's
// slots as one long dot product, which folds the combine into the down projection. That launch starts as the
// first one drains, and has loaded its first weights before its input is ready.
//
// Config: TOP_K, THREADS, MAP_SIZE (see local_id), HAS_ADDEND.
#pragma once
#include "linear.cuh"

constexpr int SLOTS = FIRST ? 1 : TOP_K;  // that a block sums over
constexpr int WARPS = THREADS / WARP_SIZE, VECTOR = 128 / WEIGHT_BITS;

// What a block needs to know of each of its slots.
struct Slot { int expert; float weight; };

// The weight is the one that multiplies a finished product.
INLINE void read_slots(const GemvParams& p, Slot (&slots)[SLOTS]) {
  NO_UNROLL for (int k = threadIdx.x; k < SLOTS; k += THREADS) {
    const int slot = blockIdx.y * SLOTS + k;
    const bool weighted = FIRST ? NEEDS_ROUTING_WEIGHT : WEIGHT_AT == WeightAt::output;
    const float weight = weighted ? float_at(p.routing_weights, slot) : 1.0f;
    const int expert = expert_of<MAP_SIZE>(p.ids, p.expert_map, ALL_EXPERTS, slot);
    slots[k] = {expert, expert < 0 ? 0.0f : weight};
  }
  __syncthreads();
}

INLINE const T* input_of(const GemvParams& p, int k) {
  return p.input + (FIRST ? blockIdx.y / TOP_K : blockIdx.y * TOP_K + k) * p.input_stride;
}

// `sum_of(half)` is the channel's dot product: with its gate (0) or up (1) row if gated.
template <class Sum>
INLINE void store_channel(const GemvParams& p, const Slot (&slots)[SLOTS], int channel, Sum sum_of) {
  if (channel >= CHANNELS) return;
  float result;
  if constexpr (FIRST) {
    const auto [expert, weight] = slots[0];
    const float gate = finish_product(sum_of(0), bias_of(p.linear, expert, output_of(channel, 0)), weight);
    const float up = GATED ? finish_product(sum_of(1), bias_of(p.linear, expert, output_of(channel, 1)), weight) : gate;
    result = finish_activation(gate, up, weight);
  } else {
    result = sum_of(0);
    UNROLL for (int k = 0; HAS_BIAS && k < SLOTS; ++k)
      if (slots[k].expert >= 0) result = fmaf(slots[k].weight, bias_of(p.linear, slots[k].expert, channel), result);
    if constexpr (HAS_ADDEND) result += to_float(p.addend[i64(blockIdx.y) * CHANNELS + channel]);
  }
  p.output[i64(blockIdx.y) * CHANNELS + channel] = from_float<T>(result);
}
