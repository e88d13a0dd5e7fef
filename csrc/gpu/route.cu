// Routing in one launch, with a warp per token. Config: WARPS.
#include "route.cuh"

using Params = RouteParams;

extern "C" __global__ __launch_bounds__(WARPS * WARP_SIZE) void route(const Params p) {
  __shared__ WarpMemory memory[WARPS];
  const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  const i64 token = blockIdx.x * WARPS + warp;
  // Not the usual opening, but this kernel is a whole op, and each op's first kernel waits before it reads anything.
  let_next_kernel_start();
  // Before the wait, which then hides the first read of the arguments. A block's first warp always stays for it.
  if (token >= p.tokens) return;
  wait_for_previous_kernel();
  const auto [id, weight] = route_token(p, memory[warp], token, (const Logit*)p.logits + token * p.stride);
  if (lane < TOP_K) {
    p.weights[token * TOP_K + lane] = weight;
    p.ids[token * TOP_K + lane] = id;
  }
}
