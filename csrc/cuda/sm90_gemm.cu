// The grouped GEMM for Hopper: persistent blocks, a producer warpgroup, and consumers that run wgmma at the
// narrowest width that holds each job's tokens. Config: OVERLAP_STEPS, MMA_SYNC_ROWS.
#include "gemm_epilogue.cuh"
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

// Narrower weights are widened in registers, one block while the tensor cores read the other's fragments. ptxas
// serialises a wgmma with such operands if it is in flight when the loop turns. So with OVERLAP_STEPS, what crosses
// into the next step is that step's first fragments.
template <int N> INLINE void multiply_dequantized(const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  Fragments a[2];
  const auto begin_step = [&](int step) {
    ring.wait_until_full();
    if constexpr (GATHER) fence_async_proxy();
    load_fragments(ring.stage(), ring.scales(), coord, step, 0, 0, a[0]);
  };
  if constexpr (OVERLAP_STEPS) begin_step(0);
  NO_UNROLL for (int step = 0; step < STEPS; ++step) {
    if constexpr (!OVERLAP_STEPS) begin_step(step);
    const u64 tokens = matrix_descriptor(atom_address(ring.stage(), 0));
    UNROLL for (int i = 0; i < 2 * ATOMS; ++i) {
      const int atom = i / 2, block = i % 2;
      if (i > 0) load_fragments(ring.stage(), ring.scales(), coord, step, block, atom, a[block]);
      wgmma_begin();
      UNROLL for (int k = 0; k < 4; ++k)
        wgmma<N>(acc[block], a[block][k], tokens + atom * ATOM_BYTES / 16 + k * TOKEN_ADVANCE, k + atom + step > 0);
      wgmma_commit();
      wgmma_wait<1>();
    }
    const StageRing finished = ring;
    ring.advance();
    if (OVERLAP_STEPS && step + 1 < STEPS) begin_step(step + 1);
    wgmma_wait<0>();
    finished.release();
  }
}

// With so few tokens, widening the weights is all the work, and mma.sync lets each warp go at its own pace. It gives
// wgmma's bits, 10 to 20% sooner.
template <int N>
INLINE void multiply_few_tokens(const Job& job, const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  if constexpr (N > 8) {
    if (job.rows <= N - 8) return multiply_few_tokens<N - 8>(job, coord, ring, acc);
  }
  UNROLL for (int i = 0; i < ceil_div(N, 16) * 16; ++i) acc[i % 2][i / 2] = 0.0f;
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
      Fragments a[2];
      UNROLL for (int block = 0; block < 2; ++block)
        load_fragments(ring.stage(), ring.scales(), coord, step, block, atom, a[block]);
      multiply_atom<N>(coord, a, atom_address(ring.stage(), atom), {acc[0], acc[1]});
    }
    fence_async_proxy();  // or TMA could overwrite the stage while the last loads from it still queue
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
    const u64 tokens = matrix_descriptor(atom_address(ring.stage(), 0));
    UNROLL for (int block = 0; block < 2; ++block) {
      const u32 weights = block_address(ring.stage(), 0, coord.warpgroup, block);
      float partial[N / 2];
      Fragments a;
      if constexpr (TRANSPOSED) load_fragments(ring.stage(), ring.scales(), coord, step, block, 0, a);
      sync_threads_at(TURN_BARRIER + coord.warpgroup, 256);
      wgmma_begin();
      UNROLL for (int k = 0; k < 4; ++k) {
        if constexpr (TRANSPOSED) wgmma<N>(partial, a[k], tokens + k * TOKEN_ADVANCE, k > 0);
        else wgmma<N>(partial, matrix_descriptor(weights) + k * WEIGHT_ADVANCE, tokens + k * TOKEN_ADVANCE, k > 0);
      }
      wgmma_commit();
      arrive_at(TURN_BARRIER + 1 - coord.warpgroup, 256);
      const float scale = ring.scales().block_scale(coord, block);
      float2 scales[N / 8];
      const auto load_scales = [&](int j) {
        const float2 of_tokens = load_shared_float2(ring.scales().of_token(8 * j + coord.column()));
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
    ring.release();
  }
}

template <int N> INLINE void multiply(const Job& job, const ThreadCoord& coord, StageRing& ring, Accumulators& acc) {
  if constexpr (N <= MMA_SYNC_ROWS) return multiply_few_tokens<N>(job, coord, ring, acc);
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
  else if constexpr (DEQUANTIZES) multiply_dequantized<N>(coord, ring, acc);
  else multiply_16_bit<N>(coord, ring, acc);
  pin_registers<N / 2>(acc[0]);
  pin_registers<N / 2>(acc[1]);
}

// A warpgroup whose rows only pad the last tile leaves the tensor cores to the other. FP8's two take turns throughout.
INLINE bool only_pads(const Job& job, const ThreadCoord& coord) {
  constexpr bool POSSIBLE = !FP8 && WARPGROUPS == 2 && ceil_div(OUTPUTS, 128) % 2 == 1;
  return POSSIBLE && __any_sync(ALL_LANES, coord.warpgroup == 1 && job.weight_tile == WEIGHT_TILES - 1);
}

INLINE void skip_job(StageRing& ring) {
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    ring.release();
  }
}

static_assert(EPILOGUE_AT + EPILOGUE_BYTES <= SHARED_BYTES && SCALE_STEPS == 1);

// Even clusters of one block pay: a call with fewer jobs than SMs measured up to 13% faster than with no clusters.
extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(BLOCK_THREADS, BLOCKS_PER_SM)
void gemm(const __grid_constant__ Params params) {
  const GemmParams& p = params.gemm;
  produce_and_consume(params, [&](const ThreadCoord& coord) {
    Epilogue epilogue(p, coord, shared_at(EPILOGUE_AT));
    if (FP8 && coord.warpgroup == 1) arrive_at(TURN_BARRIER, 256);
    consume_each_job(p, coord, [&](const Job& job, StageRing& ring) {
      if (only_pads(job, coord)) return skip_job(ring);
      const auto rows = epilogue.look_up_rows(job);
      Accumulators acc;
      multiply<TILE_ROWS>(job, coord, ring, acc);
      if constexpr (SECOND && REORDERED) wait_for_previous_kernel();  // the first GEMM's input lies where these rows go
      epilogue.store(job, rows, acc);
    });
    if (FP8 && coord.warpgroup == 0) sync_threads_at(TURN_BARRIER, 256);  // answers warpgroup 1's last arrival
  });
}
