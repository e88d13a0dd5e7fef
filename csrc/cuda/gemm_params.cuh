// The argument of every grouped GEMM kernel.
#pragma once
#include "projection.cuh"
#include "ptx_memory.cuh"
#include "schedule.cuh"

struct Params {
  TensorMap weight_map, input_map;
  Projection projection;
  const char* input;
  const float* input_scales;  // FP8 only: [input rows, ceil(INPUTS / 128)]
  const int* token_of_row;    // gated only: the input row behind each sorted row. Other inputs are sorted.
  const float* row_weights;   // each sorted row's routing weight, if it applies here
  Schedule* schedule;
  char* output;               // [sorted rows, CHANNELS]
  float* output_scales;       // a gated FP8 projection quantises its result for the next one
  u32 input_stride;           // in bytes
  int prefetch_steps;         // see prefetch_likely_weights

  INLINE u32 input_row(int row) const { return GATED ? token_of_row[row] : row; }
};
CHECK_PARAMS(Params);
