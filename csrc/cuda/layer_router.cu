// A layer's router: the GEMM, and then a warp for each token, which adds up its logits, routes it and fills its slots.
// Config: WARPS (of `route`), ROUTES (the GEMM's last block also routes, a warp for each token), PIECES (see
// linear.cuh), SHARED_APART (the shared expert has slots of its own), HAS_GATE, Gate (its type).
#include "route.cuh"
#include "router_gemm.cuh"

using Params = LayerRouterParams;

struct TokenMemory {
  WarpMemory routing;
  alignas(16) float logits[EXPERTS];
};

// The same in every lane.
INLINE float shared_weight(const Params& p, i64 token) {
  if constexpr (!HAS_GATE) return 1.0f;
  float sum = 0.0f;
  _Pragma("unroll 8") for (int input = threadIdx.x % 32 * 8; input < INPUTS; input += 32 * 8) {
    float x[8], gate[8];
    load_floats(p.gemm.x + token * p.gemm.x_stride + input, x);
    load_floats((const Gate*)p.shared_gate + input, gate);
    UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(x[i], gate[i], sum);
  }
  return sigmoid(warp_sum(sum));
}

INLINE void fill_slots(const Params& p, TokenMemory& memory, i64 token, float of_shared) {
  constexpr int OWNED = ceil_div(EXPERTS, 32), BATCH = smaller(OWNED, 12);  // experts in flight in a lane
  const int lane = threadIdx.x % 32;
  NO_UNROLL for (int first = lane; first < 32 * OWNED; first += 32 * BATCH) {
    float sums[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) sums[i] = sum_of_parts(p.gemm, token, min(first + 32 * i, EXPERTS - 1));
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int expert = first + 32 * i;
      if (expert < EXPERTS) memory.logits[expert] = PARTS > 1 ? with_bias(p.gemm, sums[i], expert) : sums[i];
    }
  }
  __syncwarp();
  const auto [id, weight] = route_token(p.route, memory.routing, token, memory.logits);

  const i64 slot = token * (PIECES + TOP_K) + lane;
  if (lane < PIECES) p.slot_ids[slot] = lane, p.slot_weights[slot] = of_shared;
  if (SHARED_APART && lane == 0) p.shared_ids[token] = 0, p.shared_weights[token] = of_shared;
  if (lane >= TOP_K) return;
  p.slot_ids[slot + PIECES] = u32(id) < EXPERTS ? id + PIECES : -1;
  p.slot_weights[slot + PIECES] = weight;
  if (p.route.ids) p.route.ids[token * TOP_K + lane] = id;
}

// Scratch memory is not cleared, so a block says that it is done with 64 bits that nothing else would leave at this
// address. The last block clears each flag that it has seen. No other block waits, so its wait always ends.
INLINE u64 done_at(const u64* flag) { return 0xfff5a3c97ff9e1b7 ^ u64(flag); }

INLINE void wait_for_other_blocks(const Params& p) {
  for (u64* flag = p.flags + threadIdx.x; flag < p.flags + gridDim.x - 1; flag += THREADS) {
    while (load_acquiring(flag) != done_at(flag)) {}
    *flag = 0;
  }
  __syncthreads();
}

extern "C" __global__ __launch_bounds__(THREADS) void multiply(const Params p) {
  const int warp = threadIdx.x / 32;
  const bool is_last = blockIdx.x == gridDim.x - 1, routes = ROUTES && is_last && warp < p.gemm.tokens;
  float of_shared;
  multiply_tile(p.gemm, [&] {
    if (threadIdx.x == THREADS - 1 && p.prefetch_bytes)
      prefetch_run_to_l2(p.prefetch + i64(blockIdx.x) * p.prefetch_bytes, p.prefetch_bytes);
    if (routes) of_shared = shared_weight(p, warp);
  });
  if constexpr (ROUTES) {
    __shared__ TokenMemory memory[WARPS];
    __syncthreads();
    if (is_last) wait_for_other_blocks(p);
    else if (threadIdx.x == 0) store_releasing(p.flags + blockIdx.x, done_at(p.flags + blockIdx.x));
    if (routes) fill_slots(p, memory[warp], warp, of_shared);
  }
}

extern "C" __global__ __launch_bounds__(WARPS * 32) void route(const Params p) {
  __shared__ TokenMemory memory[WARPS];
  const i64 token = blockIdx.x * WARPS + threadIdx.x / 32;
  // The GEMM lets this start only once x is ready.
  const float of_shared = token < p.gemm.tokens ? shared_weight(p, token) : 0.0f;
  follow_previous_kernel();
  if (token < p.gemm.tokens) fill_slots(p, memory[threadIdx.x / 32], token, of_shared);
}
