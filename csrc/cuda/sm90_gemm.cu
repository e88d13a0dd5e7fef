// The grouped GEMM for Hopper: persistent blocks, a producer warpgroup, and consumers that run wgmma at the
// narrowest width that holds each job's tokens. Config: OVERLAP_STEPS.
#include "gemm_epilogue.cuh"
#include "gemm_fragments.cuh"
#include "sm90_pipeline.cuh"
#include "wgmma.cuh"

// Distances between consecutive instructions' operands, in a descriptor's units of 16 bytes.
constexpr int TOKEN_ADVANCE = 2;
[[maybe_unused]] constexpr int WEIGHT_ADVANCE = TRANSPOSED ? 16 * 128 / 16 : 2;

// 16-bit weights go from shared memory straight to the tensor cores.
template <int N> INLINE void multiply_16_bit(const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  // Wide tiles keep a step in flight to feed the tensor cores. Thin ones wait on memory, and hand a stage back at once.
  static_assert(STAGES > OVERLAP_STEPS, "a step in flight needs a stage of its own");
  StageRing previous;
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    if constexpr (GATHER) fence_async_proxy();
    const u64 weights = matrix_descriptor(block_address(ring.stage(), 0, coord.warpgroup, 0));
    const u64 tokens = matrix_descriptor(atom_address(ring.stage(), 0));
    wgmma_begin();
    UNROLL for (int i = 0; i < K_BLOCKS * 8; ++i) {
      const int k_block = i / 8, k = i / 2 % 4, block = i % 2;
      wgmma<N>(acc[block], weights + block_address(0, k_block, 0, block) / 16 + k * WEIGHT_ADVANCE,
               tokens + k_block * ATOM_BYTES / 16 + k * TOKEN_ADVANCE, i >= 2 || step > 0);
    }
    wgmma_commit();
    wgmma_wait<OVERLAP_STEPS>();
    if constexpr (!OVERLAP_STEPS) ring.release();
    else if (step > 0) previous.release();
    previous = ring;
  }
  if constexpr (OVERLAP_STEPS) {
    wgmma_wait<0>();
    previous.release();
  }
}

// INT8 weights are widened in registers. Their scales are per output, so they wait for the epilogue.
template <int N> INLINE void multiply_int8(const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    if constexpr (GATHER) fence_async_proxy();
    NO_UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
      const u64 tokens = matrix_descriptor(atom_address(ring.stage(), atom));
      u32 a[2][4][4];
      UNROLL for (int block = 0; block < 2; ++block) {
        const u32 weights = block_address(ring.stage(), atom / 2, coord.warpgroup, block);
        UNROLL for (int k = 0; k < 4; k += 2) load_int8_fragments(weights, coord, atom % 2 * 4 + k, a[block] + k);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4; ++k)
          wgmma<N>(acc[block], a[block][k], tokens + k * TOKEN_ADVANCE, k + atom + step > 0);
        wgmma_commit();
      }
      wgmma_wait<0>();
    }
    ring.release();
  }
}

// FP8 tensor cores keep few bits of a sum, so each k-block's product is scaled and added in fp32. The two
// warpgroups take turns at the tensor cores, so that one multiplies while the other adds.
template <int N> INLINE void multiply_fp8(const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  UNROLL for (int i = 0; i < N; ++i) acc[i % 2][i / 2] = 0.0f;

  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    fence_async_proxy();
    NO_UNROLL for (int k_block = 0; k_block < K_BLOCKS; ++k_block) {
      const u64 tokens = matrix_descriptor(atom_address(ring.stage(), k_block));
      UNROLL for (int block = 0; block < 2; ++block) {
        const u32 weights = block_address(ring.stage(), k_block, coord.warpgroup, block);
        float partial[N / 2];
        u32 a[4][4];
        UNROLL for (int k = 0; TRANSPOSED && k < 4; ++k) load_transposed_fp8_fragment(weights, coord, k, a[k]);
        sync_threads_at(TURN_BARRIER + coord.warpgroup, 256);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4; ++k) {
          if constexpr (TRANSPOSED) wgmma<N>(partial, a[k], tokens + k * TOKEN_ADVANCE, k > 0);
          else wgmma<N>(partial, matrix_descriptor(weights) + k * WEIGHT_ADVANCE, tokens + k * TOKEN_ADVANCE, k > 0);
        }
        wgmma_commit();
        arrive_at(TURN_BARRIER + 1 - coord.warpgroup, 256);
        const float scale = load_shared_float(ring.weight_scale(k_block, coord, block));
        float2 scales[N / 8];
        const auto load_scales = [&](int j) {
          const float2 of_tokens = load_shared_float2(ring.token_scales(k_block) + 4 * (8 * j + coord.column()));
          scales[j] = {of_tokens.x * scale, of_tokens.y * scale};
        };
        // As many scales as fit in registers are prepared while the tensor cores work.
        constexpr int EARLY = 2;
        UNROLL for (int j = 0; j < EARLY; ++j) load_scales(j);
        wgmma_wait<0>();
        pin_registers<N / 2>(partial);
        UNROLL for (int j = 0; j < N / 8; ++j) {
          UNROLL for (int i = 4 * j; i < 4 * j + 4; ++i)
            acc[block][i] = fmaf(partial[i], i % 2 ? scales[j].y : scales[j].x, acc[block][i]);
          if (j + EARLY < N / 8) load_scales(j + EARLY);
        }
      }
    }
    ring.release();
  }
}

template <int N> INLINE void multiply(const Job& job, const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  if constexpr (N > ROW_STEP) {
    if (job.rows <= N - ROW_STEP) return multiply<N - ROW_STEP>(job, coord, ring, acc);
  }
  // The first wgmma overwrites the accumulators, but before 12.9 ptxas serialises them all unless they start defined.
  if constexpr (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209 && !FP8) {
    UNROLL for (int i = 0; i < N; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_registers<N / 2>(acc[0]);
    pin_registers<N / 2>(acc[1]);
  }
  if constexpr (FP8) multiply_fp8<N>(coord, ring, acc);
  else if constexpr (INT8) multiply_int8<N>(coord, ring, acc);
  else multiply_16_bit<N>(coord, ring, acc);
  pin_registers<N / 2>(acc[0]);
  pin_registers<N / 2>(acc[1]);
}

static_assert(EPILOGUE_AT + EPILOGUE_BYTES <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 1) void gemm(const __grid_constant__ Params params) {
  const GemmParams& p = params.gemm;
  produce_and_consume(params, [&](const ThreadCoord& coord) {
    Epilogue epilogue(p, coord, shared_at(EPILOGUE_AT));
    if (FP8 && coord.warpgroup == 1) arrive_at(TURN_BARRIER, 256);
    consume_each_job(p, coord, [&](const Job& job, StageRing& ring) {
      const auto rows = epilogue.look_up_rows(job);
      Accumulators acc;
      multiply<TILE_ROWS>(job, coord, ring, acc);
      epilogue.store(job, rows, acc);
    });
    if (FP8 && coord.warpgroup == 0) sync_threads_at(TURN_BARRIER, 256);  // takes the turn that warpgroup 1 offered last
  });
}
