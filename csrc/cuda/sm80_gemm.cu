// The grouped GEMM for cards from sm_80 on: a block per job, a cp.async pipeline and mma.sync.
// Config: SHARED_BYTES.
#include "gemm_epilogue.cuh"

using Params = GemmParams;

constexpr int THREADS = WARPGROUPS * 128;
constexpr int SCALES_AT = STAGES * STAGE_BYTES;
static_assert(K_BLOCKS == 1 && SCALES_AT + STAGES * STAGE_SCALE_BYTES <= SHARED_BYTES && EPILOGUE_BYTES <= SCALES_AT);

// Each warpgroup copies its own two blocks, into the layout that TMA would give them.
INLINE void copy_weights(const GemmParams& p, const Job& job, int warpgroup, int step, u32 stage) {
  constexpr int ROW_BYTES = ThreadCoord::PAIRED ? 64 : K_BLOCK_BYTES, CHUNKS_PER_ROW = ROW_BYTES / 16;
  constexpr int PER_CHUNK = 128 / WEIGHT_BITS, PASSES = BLOCK_BYTES / 16 / 128;
  UNROLL for (int i = 0; i < 2 * PASSES; ++i) {
    const int block = i / PASSES, index = i % PASSES * 128 + threadIdx.x % 128;
    const int row = index / CHUNKS_PER_ROW, chunk = index % CHUNKS_PER_ROW;
    const int output = first_output(job, warpgroup, block) + (TRANSPOSED ? chunk * PER_CHUNK : row);
    const int input = step * BLOCK_K + (TRANSPOSED ? row : chunk * PER_CHUNK);
    const bool inside = output < OUTPUTS && input < INPUTS;
    copy_16_async(block_address(stage, 0, warpgroup, block) + swizzle<ROW_BYTES>(row, chunk),
                  inside ? weight_address(p.linear, job.expert, output, input) : p.linear.routed.data, inside);
  }
}

INLINE void multiply_stage(const Job& job, const ThreadCoord& coord, int step, u32 stage, StageScales scales,
                           Accumulators& acc) {
  UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
    Fragments a[2];
    UNROLL for (int block = 0; block < 2; ++block) load_fragments(stage, scales, coord, step, block, atom, a[block]);
    UNROLL for (int first = 0; first < TILE_ROWS; first += 32) {
      if (first >= job.rows) break;
      const u32 tokens = atom_address(stage, atom) + first * 128;
      if constexpr (FP8) {  // an atom is one block of scales
        float partial[2][16] = {};
        multiply_atom<32>(coord, a, tokens, {partial[0], partial[1]});
        const float of_weights[] = {scales.block_scale(coord, 0), scales.block_scale(coord, 1)};
        UNROLL for (int j = 0; j < 4; ++j) {
          const float2 of_tokens = load_shared_float2(scales.of_token(first + 8 * j + coord.column()));
          UNROLL for (int i = 0; i < 8; ++i) {
            float& sum = acc[i / 4][first / 2 + 4 * j + i % 4];
            sum = fmaf(partial[i / 4][4 * j + i % 4], (i % 2 ? of_tokens.y : of_tokens.x) * of_weights[i / 4], sum);
          }
        }
      } else {
        multiply_atom<32>(coord, a, tokens, {acc[0] + first / 2, acc[1] + first / 2});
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
  const auto scales_of = [&](int step) {
    return StageScales{shared_address(shared_memory) + SCALES_AT + step % STAGES * STAGE_SCALE_BYTES};
  };
  TokenGather<THREADS> gather{threadIdx.x};
  ScaleLoader<THREADS> scales{threadIdx.x};
  gather.start(p, job);
  scales.start(p, job);
  const auto fetch = [&](int step) {
    if (step < STEPS) {
      copy_weights(p, job, coord.warpgroup, step, stage_of(step));
      gather.copy(p, job, step, stage_of(step));
      scales.copy(p, job, step, scales_of(step));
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
    multiply_stage(job, coord, step, stage_of(step), scales_of(step), acc);
  }
  __syncthreads();  // the epilogue reuses the first stage
  epilogue.store(job, rows, acc);
}
