// The arguments of the kernels that load by TMA. Like params.h, this is plain C that the host reads too.

struct Sm90GemmParams {
  struct TensorMap weight_map, shared_map, input_map;
  struct GemmParams gemm;
  int prefetch_steps;  // see prefetch_likely_weights
};

struct Sm90GemvParams {
  struct TensorMap weight_map, shared_map;
  struct GemvParams gemv;
};
