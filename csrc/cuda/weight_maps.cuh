// Where TMA finds an expert's weights.
#pragma once
#include "linear.cuh"
#include "ptx_memory.cuh"

// A tensor map, and coordinates in it from the innermost axis.
struct Box {
  const TensorMap& map;
  int c0, c1, c2;
};

// An expert of -1 lies outside the tensor, and so arrives as zeros.
template <class Params> INLINE Box weight_box(const Params& p, int expert, int output, int input) {
  const int row = output_in_stack(expert, output), item = input_in_stack(expert, input) / VALUES_PER_ITEM;
  const TensorMap& map = is_shared(expert) ? p.shared_map : p.weight_map;
  return {map, TRANSPOSED ? row : item, TRANSPOSED ? item : row, matrix_in_stack(expert)};
}

template <class Params> INLINE void prefetch_weight_maps(const Params& p) {
  tma_prefetch_map(p.weight_map);
  if constexpr (PIECES > 0) tma_prefetch_map(p.shared_map);
}

INLINE void prefetch_box(const Box& box) { tma_prefetch(box.map, box.c0, box.c1, box.c2); }

INLINE void load_box(u32 target, const Box& box, u32 barrier, u64 policy) {
  tma_load(target, box.map, barrier, box.c0, box.c1, box.c2, policy);
}

INLINE void multicast_box(u32 target, const Box& box, u32 barrier, u64 policy) {
  tma_multicast(target, box.map, barrier, box.c0, box.c1, box.c2, policy);
}
