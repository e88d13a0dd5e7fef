// The grouped GEMM for cards from sm_80 on: a block per job, a cp.async pipeline and mma.sync.
// Config: SHARED_BYTES.
#include "gemm_epilogue.cuh"
#include "gemm_fragments.cuh"

using Params = GemmParams;

constexpr int THREADS = WARPGROUPS * 128;
static_assert(K_BLOCKS == 1 && !FP8 && STAGES * STAGE_BYTES <= SHARED_BYTES && EPILOGUE_BYTES <= SHARED_BYTES);

// Each warpgroup copies its own two blocks, into the layout that TMA would give them.
INLINE void copy_weights(const GemmParams& p, const Job& job, int warpgroup, int step, u32 stage) {
  constexpr int CHUNKS_PER_ROW = ThreadCoord::PAIRED ? 4 : 8, PER_CHUNK = 16 / sizeof(W);
  UNROLL for (int i = 0; i < 8; ++i) {
    const int block = i / 4, index = i % 4 * 128 + threadIdx.x % 128;
    const int row = index / CHUNKS_PER_ROW, chunk = index % CHUNKS_PER_ROW;
    const int output = first_output(job, warpgroup, block) + (TRANSPOSED ? chunk * PER_CHUNK : row);
    const int input = step * BLOCK_K + (TRANSPOSED ? row : chunk * PER_CHUNK);
    const bool inside = output < OUTPUTS && input < INPUTS;
    const u32 place = ThreadCoord::PAIRED ? swizzle_64(row, chunk) : swizzle_128(row, chunk);
    copy_16_async(block_address(stage, 0, warpgroup, block) + place,
                  inside ? weight_address(p.linear, job.expert, output, input) : p.linear.data, inside);
  }
}

INLINE void multiply_stage(const Job& job, const ThreadCoord& coord, u32 stage, Accumulators& acc) {
  UNROLL for (int k = 0; k < BLOCK_K / 16; k += 2) {
    u32 a[2][2][4];
    UNROLL for (int block = 0; block < 2; ++block) {
      const u32 weights = block_address(stage, 0, coord.warpgroup, block);
      if constexpr (INT8) load_int8_fragments(weights, coord, k, a[block]);
      UNROLL for (int i = 0; !INT8 && i < 2; ++i)
        load_16_bit_fragment<TRANSPOSED>(weights, coord.warp, coord.lane, k + i, a[block][i]);
    }
    UNROLL for (int first = 0; first < TILE_ROWS; first += 32) {
      if (first >= job.rows) break;
      u32 b[4][4];  // eight tokens each, for both values of k
      UNROLL for (int j = 0; j < 4; ++j) {
        const u32 place = swizzle_128(first + 8 * j + coord.lane % 8, k % 4 * 2 + coord.lane / 8);
        load_matrices<false>(atom_address(stage, k / 4) + place, b[j]);
      }
      UNROLL for (int i = 0; i < 16; ++i) {
        const int half = i / 8, j = i / 2 % 4, block = i % 2;
        mma_16x8x16<T>(acc[block] + first / 2 + 4 * j, a[block][half], b[j][2 * half], b[j][2 * half + 1]);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void gemm(const __grid_constant__ Params p) {
  static_assert(TILE_ROWS % 32 == 0);
  extern __shared__ __align__(1024) char shared_memory[];
  follow_previous_kernel();
  const Job job = find_job<TILE_ROWS, ROW_STEP, WEIGHT_TILES>(p.schedule, p.schedule->tiles, blockIdx.x);
  if (job.rows == 0) return;

  const ThreadCoord coord = {int(threadIdx.x / 128), int(threadIdx.x / 32 % 4), int(threadIdx.x % 32)};
  const auto stage_of = [&](int step) { return shared_address(shared_memory) + step % STAGES * STAGE_BYTES; };
  TokenGather<THREADS> gather{threadIdx.x};
  gather.start(p, job);
  const auto fetch = [&](int step) {
    if (step < STEPS) {
      copy_weights(p, job, coord.warpgroup, step, stage_of(step));
      gather.copy(p, job, step, stage_of(step));
    }
    commit_copies();
  };

  Epilogue epilogue(p, coord, stage_of(0));
  const auto rows = epilogue.look_up_rows(job);
  Accumulators acc = {};
  NO_UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  NO_UNROLL for (int step = 0; step < STEPS; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    multiply_stage(job, coord, stage_of(step), acc);
  }
  __syncthreads();  // the epilogue reuses the first stage
  epilogue.store(job, rows, acc);
}
