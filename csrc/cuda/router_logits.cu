// `router_logits`: the GEMM, and for a batch that it splits, the sum of the parts.
#include "router_gemm.cuh"

using Params = RouterGemmParams;

extern "C" __global__ __launch_bounds__(THREADS) void multiply(const Params p) { multiply_tile(p, [] {}); }

extern "C" __global__ __launch_bounds__(THREADS) void add_parts(const Params p) {
  follow_previous_kernel();
  const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / EXPERTS, expert = index % EXPERTS;
  if (token < p.tokens) p.logits[index] = with_bias(p, sum_of_parts(p, token, expert), expert);
}
