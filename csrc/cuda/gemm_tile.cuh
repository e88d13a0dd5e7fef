// The tile that the tensor-core GEMMs share, and its layout in shared memory.
//
// The operands are swapped (swap-AB): weights are the instruction's fixed M of 64, and tokens its variable N. A job
// then costs what its tokens need, to the nearest 16, and one kernel serves decode and prefill. Every sum runs
// over K in order, whatever the tile, so a token's bits never depend on its batch.
//
// A warpgroup has two blocks of 64 weight rows: the gate and up rows of 64 channels, or 128 rows in a run.
// A k-block is K_BLOCK_BYTES of each of those rows, and a pipeline stage is K_BLOCKS of them with the matching tokens.
// Tokens lie in swizzle atoms, each 128 bytes of every token's row.
//
// Config: WARPGROUPS, TILE_ROWS (the most tokens in a job), ROW_STEP (see find_job), K_BLOCK_BYTES, K_BLOCKS, STAGES.
#pragma once
#include "gemm.cuh"
#include "ptx_matrix.cuh"

using Input = Either<FP8, e4m3, T>::type;
constexpr bool DEQUANTIZES = WEIGHT_BITS < 8 * sizeof(Input);  // the weights pass through registers
constexpr bool REORDERED = WEIGHT_BITS == 4;                   // the input's columns are; see formats/nibbles.cuh
constexpr bool REQUANTIZE = FP8 && FIRST;                      // the result, for the second GEMM
constexpr int BLOCK_K = 8 * K_BLOCK_BYTES / WEIGHT_BITS, STAGE_K = K_BLOCKS * BLOCK_K;
constexpr int STEPS = ceil_div(INPUTS, STAGE_K);
constexpr int WEIGHT_TILES = ceil_div(OUTPUTS, 128 * WARPGROUPS);

// A stage holds each k-block's weight blocks in the order of their outputs, then the tokens' atoms.
constexpr int BLOCK_BYTES = 64 * K_BLOCK_BYTES, WEIGHT_BYTES = K_BLOCKS * WARPGROUPS * 2 * BLOCK_BYTES;
constexpr int ATOMS_PER_K_BLOCK = BLOCK_K * sizeof(Input) / 128, ATOMS = K_BLOCKS * ATOMS_PER_K_BLOCK;
constexpr int ATOM_BYTES = TILE_ROWS * 128, STAGE_BYTES = WEIGHT_BYTES + ATOMS * ATOM_BYTES;

// A block's place among the tile's. With REQUANTIZE, two warpgroups share each run of 128 channels.
INLINE int block_index(int warpgroup, int block) {
  return IN_HALVES || (REQUANTIZE && !GATED) ? block * WARPGROUPS + warpgroup : warpgroup * 2 + block;
}

INLINE u32 block_address(u32 stage, int k_block, int warpgroup, int block) {
  return stage + (k_block * WARPGROUPS * 2 + block_index(warpgroup, block)) * BLOCK_BYTES;
}

INLINE u32 atom_address(u32 stage, int atom) { return stage + WEIGHT_BYTES + atom * ATOM_BYTES; }

INLINE int first_output(const Job& job, int warpgroup, int block) {
  if constexpr (IN_HALVES) return block * CHANNELS + (job.weight_tile * WARPGROUPS + warpgroup) * 64;
  return job.weight_tile * 128 * WARPGROUPS + block_index(warpgroup, block) * 64;
}

// A thread's place in the accumulator layout that mma and wgmma share.
struct ThreadCoord {
  int warpgroup, warp, lane;

  // Transposing 8-bit weights as 16-bit pairs hands each thread two neighbouring outputs.
  static constexpr bool PAIRED = TRANSPOSED && WEIGHT_BITS == 8;

  // Accumulator 4j + 2h + c belongs to row(h) of the block, and to token 8j + column() + c.
  INLINE int row(int h) const { return warp * 16 + (PAIRED ? lane / 4 * 2 + h : lane / 4 + 8 * h); }
  INLINE int column() const { return lane % 4 * 2; }
  // Clamped, so that the rows which pad a ragged tile can look up scales and biases.
  INLINE int output(const Job& job, int block, int h) const {
    return min(first_output(job, warpgroup, block) + row(h), OUTPUTS - 1);
  }
};

using Accumulators = float[2][TILE_ROWS / 2];

// The output rows of COUNT of a job's tokens, STRIDE apart, which eight neighbouring lanes store together.
// They are looked up before the job's arithmetic, which hides the wait, and the eight lanes share the registers.
template <int COUNT, int STRIDE> class OutputRows {
  int first_row, looked_up[ceil_div(COUNT, 8)];

 public:
  INLINE OutputRows(const GemmParams& p, const Job& job, int first_token) : first_row(job.first_row + first_token) {
    UNROLL for (int i = 0; WRITES_BY_SLOT && i < COUNT; i += 8) {
      const int token = first_token + (i + threadIdx.x % 8) * STRIDE;
      looked_up[i / 8] = output_row(p, job.first_row + min(token, job.rows - 1));
    }
  }

  // For a whole warp.
  INLINE int operator[](int i) const {
    return WRITES_BY_SLOT ? __shfl_sync(ALL_LANES, looked_up[i / 8], i % 8, 8) : first_row + i * STRIDE;
  }
};

// THREADS threads copy a job's tokens into the atoms of a stage, eight to a row. Rows past the job's keep
// stale values, which reach only columns that are never stored.
template <int THREADS> struct TokenGather {
  static constexpr int ROWS_PER_PASS = THREADS / 8, PASSES = ceil_div(TILE_ROWS, ROWS_PER_PASS);
  static_assert(2 * ROWS_PER_PASS % 8 == 0, "the swizzle repeats every other pass");
  static constexpr int ROW_BYTES = INPUTS * sizeof(Input);
  u32 thread;
  u32 row_start[PASSES];  // in 16-byte vectors, which reach 64 GiB

  INLINE int row(int pass) const { return pass * ROWS_PER_PASS + thread / 8; }

  INLINE void start(const GemmParams& p, const Job& job) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      row_start[pass] = input_row(p, job.first_row + min(row(pass), job.rows - 1)) * (p.input_row_bytes / 16);
  }

  INLINE void copy(const GemmParams& p, const Job& job, int step, u32 stage) const {
    UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
      const int offset = (step * ATOMS + atom) * 128 + thread % 8 * 16;
      const bool inside = INPUTS % STAGE_K == 0 || offset < ROW_BYTES;
      const char* column = p.input + (inside ? offset : 0);
      const u32 targets[] = {atom_address(stage, atom) + swizzle<128>(row(0), thread % 8),
                             atom_address(stage, atom) + swizzle<128>(row(1), thread % 8)};
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        if (pass * ROWS_PER_PASS < job.rows - row(0))
          copy_16_async(targets[pass % 2] + pass / 2 * 2 * ROWS_PER_PASS * 128,
                        address_of<16>(column, row_start[pass]), inside);
      }
    }
  }
};
