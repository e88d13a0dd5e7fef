// The grouped GEMM for Hopper: persistent blocks, a producer warpgroup, and consumers that run wgmma at the
// narrowest width that holds each job's tokens. Config: OVERLAP_STEPS.
#include "gemm_epilogue.cuh"
#include "gemm_fragments.cuh"
#include "gemm_pipeline.cuh"
#include "wgmma.cuh"

// Distances between consecutive instructions' operands, in a descriptor's units of 16 bytes.
constexpr int TOKEN_ADVANCE = 2;
[[maybe_unused]] constexpr int WEIGHT_ADVANCE = TRANSPOSED ? 16 * 128 / 16 : 2;

// 16-bit weights go from shared memory straight to the tensor cores.
template <int N> INLINE void multiply_16_bit(const Seat& seat, StageRing& ring, Accumulators& acc) {
  // Wide tiles keep a step in flight to feed the tensor cores. Thin ones wait on memory, and hand a stage back at once.
  static_assert(STAGES > OVERLAP_STEPS, "a step in flight needs a stage of its own");
  StageRing previous;
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    if constexpr (GATHER) fence_async_proxy();
    const u64 weights = matrix_descriptor(block_address(ring.stage(), 0, seat.warpgroup, 0));
    const u64 tokens = matrix_descriptor(panel_address(ring.stage(), 0));
    wgmma_begin();
    UNROLL for (int i = 0; i < SLABS * 8; ++i) {
      const int slab = i / 8, k = i / 2 % 4, block = i % 2;
      wgmma<N>(acc[block], weights + block_address(0, slab, 0, block) / 16 + k * WEIGHT_ADVANCE,
               tokens + slab * PANEL_BYTES / 16 + k * TOKEN_ADVANCE, i >= 2 || step > 0);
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
template <int N> INLINE void multiply_int8(const Seat& seat, StageRing& ring, Accumulators& acc) {
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    if constexpr (GATHER) fence_async_proxy();
    NO_UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const u64 tokens = matrix_descriptor(panel_address(ring.stage(), panel));
      u32 a[2][4][4];
      UNROLL for (int block = 0; block < 2; ++block) {
        const u32 weights = block_address(ring.stage(), panel / 2, seat.warpgroup, block);
        UNROLL for (int k = 0; k < 4; k += 2) load_int8_fragments(weights, seat, panel % 2 * 4 + k, a[block] + k);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4; ++k)
          wgmma<N>(acc[block], a[block][k], tokens + k * TOKEN_ADVANCE, k + panel + step > 0);
        wgmma_commit();
      }
      wgmma_wait<0>();
    }
    ring.release();
  }
}

// FP8 tensor cores keep few bits of a sum, so each slab's product is scaled and added in fp32. The two
// warpgroups take turns at the tensor cores, so that one multiplies while the other adds.
template <int N> INLINE void multiply_fp8(const Seat& seat, StageRing& ring, Accumulators& acc) {
  UNROLL for (int i = 0; i < N; ++i) acc[i % 2][i / 2] = 0.0f;

  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    fence_async_proxy();
    NO_UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const u64 tokens = matrix_descriptor(panel_address(ring.stage(), slab));
      UNROLL for (int block = 0; block < 2; ++block) {
        const u32 weights = block_address(ring.stage(), slab, seat.warpgroup, block);
        float partial[N / 2];
        u32 a[4][4];
        UNROLL for (int k = 0; TRANSPOSED && k < 4; ++k) load_transposed_fp8_fragment(weights, seat, k, a[k]);
        sync_threads_at(TURN_BARRIER + seat.warpgroup, 256);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4; ++k) {
          if constexpr (TRANSPOSED) wgmma<N>(partial, a[k], tokens + k * TOKEN_ADVANCE, k > 0);
          else wgmma<N>(partial, matrix_descriptor(weights) + k * WEIGHT_ADVANCE, tokens + k * TOKEN_ADVANCE, k > 0);
        }
        wgmma_commit();
        arrive_at(TURN_BARRIER + 1 - seat.warpgroup, 256);
        const float scale = load_shared_float(ring.weight_scale(slab, seat, block));
        float2 scales[N / 8];
        const auto load_scales = [&](int j) {
          const float2 of_tokens = load_shared_float2(ring.token_scales(slab) + 4 * (8 * j + seat.column()));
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

template <int N> INLINE void multiply(const Job& job, const Seat& seat, StageRing& ring, Accumulators& acc) {
  if constexpr (N > GRAIN) {
    if (job.rows <= N - GRAIN) return multiply<N - GRAIN>(job, seat, ring, acc);
  }
  // The first wgmma overwrites the accumulators, but before 12.9 ptxas serialises them all unless they start defined.
  if constexpr (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209 && !FP8) {
    UNROLL for (int i = 0; i < N; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_registers<N / 2>(acc[0]);
    pin_registers<N / 2>(acc[1]);
  }
  if constexpr (FP8) multiply_fp8<N>(seat, ring, acc);
  else if constexpr (INT8) multiply_int8<N>(seat, ring, acc);
  else multiply_16_bit<N>(seat, ring, acc);
  pin_registers<N / 2>(acc[0]);
  pin_registers<N / 2>(acc[1]);
}

static_assert(EPILOGUE_AT + EPILOGUE_BYTES <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 1) void gemm(const __grid_constant__ Params p) {
  produce_and_consume(p, [&](const Seat& seat) {
    Epilogue epilogue(p, seat, shared_at(EPILOGUE_AT));
    if (FP8 && seat.warpgroup == 1) arrive_at(TURN_BARRIER, 256);
    consume_each_job(p, seat, [&](const Job& job, StageRing& ring) {
      const auto rows = epilogue.look_up_rows(job);
      Accumulators acc;
      multiply<TILE_ROWS>(job, seat, ring, acc);
      epilogue.store(job, rows, acc);
    });
    if (FP8 && seat.warpgroup == 0) sync_threads_at(TURN_BARRIER, 256);  // the turn that nobody used
  });
}
