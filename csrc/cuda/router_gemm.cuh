// The router's GEMM, whose sums have one order for every batch and tile.
//
// The inputs fall into CHUNKS runs that depend only on their number. The tensor cores sum each run from zero, and the
// runs' sums are added in order. A large batch's block does all of that. For a smaller one a block has a single run, so
// that the weights are spread over the card, and whoever reads the logits adds up the PARTS.
//
// Operands of two dtypes, or of fp32, are split into bf16 terms that add up to them exactly.
//
// Config: T (of x), W, EXPERTS, INPUTS (a multiple of 8), CHUNK_STEPS, SPLIT, STAGES, THREADS, and the tile:
// EXPERT_WARPS x TOKEN_WARPS warps, each with EXPERT_TILES x TOKEN_TILES tiles of 16 x 16.
#pragma once
#include "ptx_matrix.cuh"

constexpr int STEP_INPUTS = 64, STEPS = ceil_div(INPUTS, STEP_INPUTS), CHUNKS = ceil_div(STEPS, CHUNK_STEPS);
constexpr int PARTS = SPLIT ? CHUNKS : 1;
constexpr int BLOCK_EXPERTS = 16 * EXPERT_WARPS * EXPERT_TILES, BLOCK_TOKENS = 16 * TOKEN_WARPS * TOKEN_TILES;
constexpr int EXPERT_BLOCKS = ceil_div(EXPERTS, BLOCK_EXPERTS);

using Term = Either<same<T, f16> && same<W, f16>, f16, bf16>::type;

// ROWS rows of one operand in a stage. A lane reads eight neighbouring inputs of a row at once, which puts them in
// other places of the product than mma's layout names. Both operands agree on that, and a dot product does not care.
template <class V, int ROWS> struct Operand {
  static constexpr int TERMS = same<V, Term> ? 1 : same<V, f16> ? 2 : 3;
  static constexpr int ROW_BYTES = STEP_INPUTS * sizeof(V), VECTORS = ROW_BYTES / 16, BYTES = ROWS * ROW_BYTES;
  using Terms = u32[TERMS][4];

  // Two rows are read at a time, so odd ones are moved onto the other banks.
  INLINE static u32 offset(int row, int vector) {
    return row * ROW_BYTES + (vector ^ row % 2 * (sizeof(V) == 2 ? 4 : 1)) * 16;
  }

  // Rows from `rows` on keep stale values, which reach only sums that are never stored.
  INLINE static void copy(u32 target, const V* source, i64 stride, int rows, int step) {
    const int vector = threadIdx.x % VECTORS, input = step * STEP_INPUTS + vector * (16 / sizeof(V));
    const bool inside = INPUTS % STEP_INPUTS == 0 || input < INPUTS;
    UNROLL for (int first = 0; first < ROWS; first += THREADS / VECTORS) {
      const int row = first + threadIdx.x / VECTORS;
      if (row < rows) copy_16_async(target + offset(row, vector), source + row * stride + (inside ? input : 0), inside);
    }
  }

  // The lane's share of one half of a step. Each term is what is left, cut off to bf16.
  INLINE static void read(u32 address, int first_row, int half, Terms& terms) {
    const int lane = threadIdx.x % 32, row = first_row + lane / 4, first = (4 * half + lane % 4) * sizeof(V) / 2;
    if constexpr (TERMS == 1) {
      const uint4 v = load_shared_vector(address + offset(row, first));
      terms[0][0] = v.x, terms[0][1] = v.y, terms[0][2] = v.z, terms[0][3] = v.w;
    } else {
      float left[8];
      UNROLL for (int i = 0; i < sizeof(V) / 2; ++i)
        unpack_vector<V>(load_shared_vector(address + offset(row, first + i)), left + 4 * i);
      UNROLL for (int term = 0; term < TERMS; ++term) {
        UNROLL for (int i = 0; i < 4; ++i)
          terms[term][i] = __byte_perm(__float_as_uint(left[2 * i]), __float_as_uint(left[2 * i + 1]), 0x7632);
        UNROLL for (int i = 0; i < 8; ++i) left[i] -= __uint_as_float(__float_as_uint(left[i]) & 0xffff0000);
      }
    }
  }
};

using Weights = Operand<W, BLOCK_EXPERTS>;
using Tokens = Operand<T, BLOCK_TOKENS>;
constexpr int STAGE_BYTES = Weights::BYTES + Tokens::BYTES;

// Sum [m][n][2h + c] is of expert 16m + 8h + lane / 4 and token 8n + 2 (lane % 4) + c, from the warp's first.
using Sums = float[EXPERT_TILES][2 * TOKEN_TILES][4];

INLINE void multiply_terms(float* sums, const Weights::Terms (&w)[2], const Tokens::Terms& x) {
  // Smallest first. Products of lesser order are below an fp32 product's last bit.
  UNROLL for (int order = 2; order >= 0; --order) {
    UNROLL for (int i = larger(order - Tokens::TERMS + 1, 0); i <= smaller(order, Weights::TERMS - 1); ++i) {
      UNROLL for (int k = 0; k < 4; k += 2) {
        const u32 a[] = {w[0][i][k], w[1][i][k], w[0][i][k + 1], w[1][i][k + 1]};
        mma_16x8x16<Term>(sums, a, x[order - i][k], x[order - i][k + 1]);
      }
    }
  }
}

INLINE void multiply_stage(u32 stage, int first_expert, int first_token, Sums& sums) {
  UNROLL for (int half = 0; half < 2; ++half) {
    Tokens::Terms x[2 * TOKEN_TILES];
    UNROLL for (int n = 0; n < 2 * TOKEN_TILES; ++n)
      Tokens::read(stage + Weights::BYTES, first_token + 8 * n, half, x[n]);
    UNROLL for (int m = 0; m < EXPERT_TILES; ++m) {
      Weights::Terms w[2];
      UNROLL for (int h = 0; h < 2; ++h) Weights::read(stage, first_expert + 16 * m + 8 * h, half, w[h]);
      UNROLL for (int n = 0; n < 2 * TOKEN_TILES; ++n) {
        if constexpr (Weights::TERMS * Tokens::TERMS == 1) {
          multiply_terms(sums[m][n], w, x[n]);
        } else {  // the tensor cores cut off each sum, which would add up over so many
          float product[4] = {};
          multiply_terms(product, w, x[n]);
          UNROLL for (int i = 0; i < 4; ++i) sums[m][n][i] += product[i];
        }
      }
    }
  }
}

template <class Visit> INLINE void for_each_sum(Visit visit) {
  UNROLL for (int i = 0; i < EXPERT_TILES * TOKEN_TILES * 8; ++i)
    visit(i / (8 * TOKEN_TILES), i / 4 % (2 * TOKEN_TILES), i % 4);
}

INLINE float with_bias(const RouterGemmParams& p, float sum, int expert) {
  return p.bias.data ? sum + float_at(p.bias, expert) : sum;
}

// Opens the kernel, and writes the block's tile of its part. `meanwhile` runs once the first loads are under way.
template <class Meanwhile> INLINE void multiply_tile(const RouterGemmParams& p, Meanwhile meanwhile) {
  extern __shared__ __align__(128) char stages[];
  const int part = blockIdx.x / EXPERT_BLOCKS % PARTS, block_expert = blockIdx.x % EXPERT_BLOCKS * BLOCK_EXPERTS;
  const int block_token = blockIdx.x / (EXPERT_BLOCKS * PARTS) * BLOCK_TOKENS;
  const int experts = min(EXPERTS - block_expert, BLOCK_EXPERTS), tokens = min(p.tokens - block_token, BLOCK_TOKENS);
  const int first_step = part * CHUNK_STEPS, steps = SPLIT ? min(STEPS - first_step, CHUNK_STEPS) : STEPS;
  const W* weights = (const W*)p.weight + block_expert * p.weight_stride;
  const T* x = p.x + block_token * p.x_stride;

  // The kernel before may yet change the weights, but they can start for L2.
  constexpr int LINE = 128 / sizeof(W), CHUNK_LINES = CHUNK_STEPS * STEP_INPUTS / LINE;
  for (int i = threadIdx.x; SPLIT && block_token == 0 && i < experts * CHUNK_LINES; i += THREADS) {
    const int input = first_step * STEP_INPUTS + i % CHUNK_LINES * LINE;
    if (input < INPUTS) prefetch_to_l2(weights + i / CHUNK_LINES * p.weight_stride + input);
  }
  follow_previous_kernel();

  const auto stage_of = [&](int step) { return shared_address(stages) + u32(step) % STAGES * STAGE_BYTES; };
  const auto fetch = [&](int step) {
    if (step < steps) {
      Weights::copy(stage_of(step), weights, p.weight_stride, experts, first_step + step);
      Tokens::copy(stage_of(step) + Weights::BYTES, x, p.x_stride, tokens, first_step + step);
    }
    commit_copies();
  };
  NO_UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  meanwhile();

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_expert = warp % EXPERT_WARPS * 16 * EXPERT_TILES, warp_token = warp / EXPERT_WARPS * 16 * TOKEN_TILES;
  const bool multiplies = warp_expert < experts && warp_token < tokens;
  Sums total = {};
  NO_UNROLL for (int first = 0; first < steps; first += CHUNK_STEPS) {
    Sums sums = {};
    NO_UNROLL for (int step = first; step < min(first + CHUNK_STEPS, steps); ++step) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      fetch(step + STAGES - 1);
      if (multiplies) multiply_stage(stage_of(step), warp_expert, warp_token, sums);
    }
    for_each_sum([&](int m, int n, int i) { total[m][n][i] += sums[m][n][i]; });
    if constexpr (SPLIT) break;
  }

  float* tile = p.parts + (i64(part) * p.tokens + block_token) * EXPERTS + block_expert;
  for_each_sum([&](int m, int n, int i) {
    const int expert = warp_expert + 16 * m + i / 2 * 8 + lane / 4, token = warp_token + 8 * n + lane % 4 * 2 + i % 2;
    if (expert >= experts || token >= tokens) return;
    const float sum = total[m][n][i];
    tile[token * EXPERTS + expert] = PARTS > 1 ? sum : with_bias(p, sum, block_expert + expert);
  });
}

// Before the bias. The loads pass L1 by, since another block of the same launch may have written the parts.
INLINE float sum_of_parts(const RouterGemmParams& p, i64 token, int expert) {
  const float* first = p.parts + token * EXPERTS + expert;
  float sum = 0.0f;
  UNROLL for (int part = 0; part < PARTS; ++part) sum += __ldcg(first + i64(part) * p.tokens * EXPERTS);
  return sum;
}
