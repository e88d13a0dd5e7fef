// The rows that a grouped GEMM reads and writes. In a layer, the first GEMM reads each slot's token and writes sorted
// rows, and the second reads those and writes a row for each slot. A GEMM on its own keeps the order of its rows.
//
// Config: SLOTS_PER_INPUT (consecutive slots that share an input row, or 0 if a layer's rows come grouped), SECOND.
#pragma once
#include "linear.cuh"
#include "schedule.cuh"

constexpr bool READS_BY_SLOT = FIRST && SLOTS_PER_INPUT > 0, WRITES_BY_SLOT = SECOND && SLOTS_PER_INPUT > 0;

INLINE u32 input_row(const GemmParams& p, int row) {
  return READS_BY_SLOT ? u32(p.slot_of_row[row]) / larger(SLOTS_PER_INPUT, 1) : row;
}
INLINE int output_row(const GemmParams& p, int row) { return WRITES_BY_SLOT ? p.slot_of_row[row] : row; }

// Where a token's value goes for matrix cores that read 4-bit weights. Each 32 are transposed as an 8 x 4 matrix.
INLINE int reordered_input(int input) { return input / 32 * 32 + input % 4 * 8 + input % 32 / 4; }
