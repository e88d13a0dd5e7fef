// The argument of every grouped GEMM kernel. In a layer, the first GEMM reads each slot's token and writes sorted
// rows, and the second reads those and writes a row for each slot. A GEMM on its own keeps the order of its rows.
//
// Config: SLOTS_PER_INPUT (consecutive slots that share an input row), SECOND.
#pragma once
#include "projection.cuh"
#include "ptx_memory.cuh"
#include "schedule.cuh"

struct Params {
  TensorMap weight_map, input_map;
  Projection projection;
  const char* input;
  const float* input_scales;  // FP8 only: [input rows, ceil(INPUTS / 128)]
  const int* slot_of_row;     // in a layer, the routing slot behind each sorted row
  const float* row_weights;   // each sorted row's routing weight, if it applies here
  Schedule* schedule;
  char* output;               // [rows, CHANNELS]
  float* output_scales;       // a gated FP8 projection quantises its result for the next one
  u32 input_stride;           // in bytes
  int prefetch_steps;         // see prefetch_likely_weights

  INLINE u32 input_row(int row) const { return GATED ? u32(slot_of_row[row]) / SLOTS_PER_INPUT : row; }
  INLINE int output_row(int row) const { return SECOND ? slot_of_row[row] : row; }
};
CHECK_PARAMS(Params);
