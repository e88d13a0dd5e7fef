// The scales that travel with each stage of a GEMM: FP8's, for tokens and blocks, or those of the weights' groups.
// THREADS threads copy them by cp.async, beside the tokens.
//
// Config: SCALE_STEPS. The tokens' scales for so many steps come with the first of them, since a copy costs as much
// as the lines that it touches, and each token's scales have a line of their own.
#pragma once
#include "gemm_tile.cuh"

// A step's share of a table with one V for each group of each weight row. Rows may start at any multiple of V's size,
// but only an aligned 16 bytes can be copied past L1, whose few lines these scattered reads would otherwise block. So a
// row's share arrives with up to 15 bytes before it.
template <class V, bool PRESENT> struct GroupTable {
  static constexpr int ROW_BYTES = GROUPS * sizeof(V), STEP_BYTES = larger(STAGE_K / GROUP_INPUTS, 1) * sizeof(V);
  static constexpr int ALIGNMENT = (ROW_BYTES | STEP_BYTES | 16) & -(ROW_BYTES | STEP_BYTES | 16);
  static constexpr int PITCH = ceil_div(STEP_BYTES + 16 - ALIGNMENT, 16) * 16;
  static constexpr int BYTES = PRESENT ? 128 * WARPGROUPS * PITCH : 0;

  INLINE static int offset_in_row(int step) { return u32(step * STAGE_K) / GROUP_INPUTS * sizeof(V); }
  // Experts and blocks start at multiples of 16 rows, so they shift nothing.
  INLINE static int lead(int row, int step) { return u32(row * ROW_BYTES + offset_in_row(step)) % 16; }

  // Zeros arrive for whatever lies past a row's end: a stray NaN there would outlast the zeros that it multiplies.
  template <int THREADS> INLINE static void copy(const void* table, const Job& job, int step, u32 target, u32 thread) {
    const char* matrix = (const char*)table + i64(matrix_in_stack(job.expert)) * OUTPUTS * ROW_BYTES;
    NO_UNROLL for (u32 row = thread; PRESENT && row < 128 * WARPGROUPS; row += THREADS) {
      const int output = min(first_output(job, row / 128, row / 64 % 2) + int(row % 64), OUTPUTS - 1);
      const int before = lead(output, step), first = offset_in_row(step) - before;
      const char* source = matrix + i64(output) * ROW_BYTES + first;
      UNROLL for (int at = 0; at < PITCH; at += 16) {
        const int available = ROW_BYTES % STEP_BYTES ? max(min(ROW_BYTES - first - at, 16), 0) : 16;
        if (at < before + STEP_BYTES)
          copy_part_async(target + row * PITCH + at, source + (available ? at : 0), available);
      }
    }
  }

  // The bits for input `k` of the step, in the thread's row(h) of a block.
  INLINE static u32 read(u32 table, const ThreadCoord& coord, int step, int block, int h, u32 k) {
    const u32 own = table + (coord.warpgroup * 128 + coord.row(0)) * PITCH + lead(coord.lane / 4 + 8 * h, step);
    return load_shared_bits<sizeof(V)>(own + (block * 64 + 8 * h) * PITCH + k / GROUP_INPUTS * sizeof(V));
  }
};

using ScaleTable = GroupTable<GroupScale, GROUP != 0>;
using ZeroTable = GroupTable<u8, HAS_ZEROS>;

constexpr int FP8_SCALE_BYTES = FP8 ? (TILE_ROWS * SCALE_STEPS + 16) * 4 : 0;  // the tokens', then the weights'
constexpr int STAGE_SCALE_BYTES = FP8_SCALE_BYTES + ScaleTable::BYTES + ZeroTable::BYTES;
static_assert(!FP8 || (K_BLOCKS == 1 && BLOCK_K == FP8_BLOCK));

// One stage's.
struct StageScales {
  u32 address;

  INLINE u32 of_token(int token) const { return address + 4 * SCALE_STEPS * token; }
  // One for each warp's 16 rows of each block, which never straddle two scales.
  INLINE u32 of_weights(const ThreadCoord& coord, int block) const {
    return of_token(TILE_ROWS) + 4 * ((coord.warpgroup * 2 + block) * 4 + coord.warp);
  }
  INLINE float block_scale(const ThreadCoord& coord, int block) const {
    return HAS_BLOCK_SCALES ? load_shared_float(of_weights(coord, block)) : 1.0f;
  }
  INLINE u32 zeros() const { return address + ScaleTable::BYTES; }
};

template <int THREADS> struct ScaleLoader {
  static constexpr int TOKENS_PER_PASS = THREADS / SCALE_STEPS, PASSES = ceil_div(TILE_ROWS, TOKENS_PER_PASS);
  u32 thread;
  u32 token_row[PASSES];

  INLINE int token(int pass) const { return pass * TOKENS_PER_PASS + thread / SCALE_STEPS; }

  INLINE void start(const GemmParams& p, const Job& job) {
    UNROLL for (int pass = 0; FP8 && pass < PASSES; ++pass)
      token_row[pass] = input_row(p, job.first_row + min(token(pass), job.rows - 1));
  }

  INLINE void copy(const GemmParams& p, const Job& job, int step, StageScales scales) const {
    const int later = thread % SCALE_STEPS;
    if (FP8 && step % SCALE_STEPS == 0 && step + later < STEPS) {
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        if (token(pass) < job.rows)
          copy_4_async(scales.of_token(token(pass)) + 4 * later,
                       address_of<4 * STEPS>(p.input_scales + step + later, token_row[pass]));
      }
    }
    if (HAS_BLOCK_SCALES && thread < 8 * WARPGROUPS) {
      const ThreadCoord coord = {int(thread / 8), int(thread % 4), 0};
      const int block = thread / 4 % 2;
      copy_4_async(scales.of_weights(coord, block),
                   block_scale_address(p.linear, job.expert, coord.output(job, block, 0), step * BLOCK_K));
    }
    const Stack stack = stack_of(p.linear, job.expert);
    ScaleTable::copy<THREADS>(stack.scales, job, step, scales.address, thread);
    ZeroTable::copy<THREADS>(stack.zeros, job, step, scales.zeros(), thread);
  }
};
