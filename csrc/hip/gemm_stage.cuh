// DEPTH inputs of a job's operands, on their way from global memory through registers to the LDS.
//
// Every format's stored values are exact in 16 bits, so they reach the matrix cores unscaled. Scales multiply the sums.
// Config: TILE_ROWS.
#pragma once
#include "gemm_job.cuh"

using Operand = Either<FP8, f16, T>::type;

constexpr int DEPTH = 64, THREADS = 2 * WEIGHT_ROWS;
constexpr int QUADS = DEPTH / 4;  // a lane's operand is four inputs
constexpr bool SCALED = GROUP > 0 || FP8;
constexpr int SPAN = GROUP ? smaller(GROUP, DEPTH) : DEPTH, SPANS = DEPTH / SPAN;  // inputs that share their scales

// Rows are permuted within themselves, so that 16 lanes meet no bank conflict at any of the strides that they use.
template <int ROWS> struct Tile {
  u64 quads[ROWS][QUADS];

  INLINE u64& at(int row, int quad) { return quads[row][quad ^ (row ^ row / 16) % 16]; }
};

template <bool PRESENT> struct StageScales {};
template <> struct StageScales<true> {
  alignas(16) float of_weights[SPANS][WEIGHT_ROWS];  // by half, and then by channel
  float of_tokens[TILE_ROWS];
};

struct Stage : StageScales<SCALED> {
  Tile<WEIGHT_ROWS> weights;  // in the order in which they are stored
  Tile<TILE_ROWS> tokens;
};

// The row of `Stage::weights` that has a channel's gate (half 0) or its up projection (half 1).
INLINE int weight_row_of(int channel, int half) {
  return GATED && INTERLEAVED ? 2 * channel + half : half * TILE_CHANNELS + channel;
}

// The other way, for a run of rows. One that is past the end repeats the last run, and its sums are dropped.
template <int RUN = 1> INLINE int output_of_row(const Job& job, int row) {
  if constexpr (!IN_HALVES) return min(job.weight_tile * WEIGHT_ROWS + row, OUTPUTS - RUN);
  return output_of(min(job.weight_tile * TILE_CHANNELS + row % TILE_CHANNELS, CHANNELS - RUN), row / TILE_CHANNELS);
}

INLINE u64 join(u32 low, u32 high) { return low | u64(high) << 32; }

INLINE u64 exact_quad(float a, float b, float c, float d) {
  return join(pack_exact_pair<Operand>(a, b), pack_exact_pair<Operand>(c, d));
}

// The quads in 16 bytes of values that need no decoding by their format.
template <class V> INLINE void widen(uint4 vector, u64 (&quads)[4 / sizeof(V)]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 4 / sizeof(V); ++i) {
    if constexpr (sizeof(V) == 2) quads[i] = join(words[2 * i], words[2 * i + 1]);
    else quads[i] = join(widen_e4m3_pair(words[i]), widen_e4m3_pair(words[i] >> 16));
  }
}

constexpr int VECTOR = 128 / WEIGHT_BITS;  // weights in 16 bytes

INLINE void widen_weights(uint4 vector, float zero, u64 (&quads)[VECTOR / 4]) {
  if constexpr (WEIGHT_BITS == 16 || FP8) {
    widen<Input>(vector, (u64(&)[4 / sizeof(Input)])quads);
  } else {
    float v[VECTOR];
    unpack_weights(vector, zero, v);
    UNROLL for (int i = 0; i < VECTOR; i += 4) quads[i / 4] = exact_quad(v[i], v[i + 1], v[i + 2], v[i + 3]);
  }
}

// For weights whose inputs are contiguous.
struct WeightsByRow {
  static constexpr int PER_ROW = DEPTH / VECTOR, LOADS = WEIGHT_ROWS * PER_ROW / THREADS;
  uint4 vectors[LOADS];
  float zeros[LOADS];

  INLINE static int row(int i) { return (i * THREADS + threadIdx.x) / PER_ROW; }

  INLINE void load(const Linear& linear, const Job& job, int first) {
    const int input = first + threadIdx.x % PER_ROW * VECTOR;
    const bool inside = INPUTS % DEPTH == 0 || input < INPUTS;
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int output = output_of_row(job, row(i));
      vectors[i] = stream_if(weight_address(linear, job.expert, output, input), inside);
      zeros[i] = zero_of(linear, job.expert, output, inside ? input : 0);
    }
  }

  INLINE void store(Stage& stage) const {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      u64 quads[VECTOR / 4];
      widen_weights(vectors[i], zeros[i], quads);
      UNROLL for (int q = 0; q < VECTOR / 4; ++q)
        stage.weights.at(row(i), threadIdx.x % PER_ROW * (VECTOR / 4) + q) = quads[q];
    }
  }
};

// For weights whose outputs are contiguous. A thread reads eight outputs at each of four inputs, and transposes them.
struct WeightsByColumn {
  static constexpr int RUNS = WEIGHT_ROWS / 8;
  uint4 vectors[4];

  INLINE void load(const Linear& linear, const Job& job, int first) {
    const int output = output_of_row<8>(job, threadIdx.x % RUNS * 8), input = first + threadIdx.x / RUNS * 4;
    const bool inside = INPUTS % DEPTH == 0 || input < INPUTS;
    UNROLL for (int i = 0; i < 4; ++i) {
      const W* source = weight_address(linear, job.expert, output, input + i);
      if constexpr (WEIGHT_BITS == 16) {
        vectors[i] = stream_if(source, inside);
      } else {
        const u64 bytes = inside ? *(const u64*)source : 0;
        vectors[i] = {u32(bytes), u32(bytes >> 32), 0, 0};
      }
    }
  }

  INLINE void store(Stage& stage) const {
    u64 by_input[4][VECTOR / 4];
    UNROLL for (int i = 0; i < 4; ++i) widen_weights(vectors[i], 0.0f, by_input[i]);
    UNROLL for (int row = 0; row < 8; ++row) {
      const auto pair = [&](int input) {
        const int shift = row % 4 / 2 * 32;
        const u32 low = by_input[input][row / 4] >> shift, high = by_input[input + 1][row / 4] >> shift;
        return __byte_perm(low, high, row % 2 ? 0x7632 : 0x5410);
      };
      stage.weights.at(threadIdx.x % RUNS * 8 + row, threadIdx.x / RUNS) = join(pair(0), pair(2));
    }
  }
};

struct Tokens {
  static constexpr int VALUES = 16 / sizeof(Input), PER_ROW = DEPTH / VALUES;
  static constexpr int LOADS = ceil_div(TILE_ROWS * PER_ROW, THREADS);
  uint4 vectors[LOADS];
  float scales[LOADS];
  u32 sources[LOADS];

  INLINE static int row(int i) { return (i * THREADS + threadIdx.x) / PER_ROW; }

  INLINE Tokens(const GemmParams& p, const Job& job) {
    UNROLL for (int i = 0; i < LOADS; ++i) sources[i] = input_row(p, job.first_row + min(row(i), job.rows - 1));
  }

  INLINE void load(const GemmParams& p, const Job& job, int first) {
    const int input = first + threadIdx.x % PER_ROW * VALUES;
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const Input* values = (const Input*)(p.input + u64(sources[i]) * p.input_row_bytes);
      vectors[i] = load_if(values + input, row(i) < job.rows && (INPUTS % DEPTH == 0 || input < INPUTS));
      if constexpr (FP8) scales[i] = p.input_scales[u64(sources[i]) * INPUT_BLOCKS + first / FP8_BLOCK];
    }
  }

  template <class S> INLINE void store(S& stage) const {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      if (row(i) >= TILE_ROWS) return;
      u64 quads[VALUES / 4];
      widen<Input>(vectors[i], quads);
      UNROLL for (int q = 0; q < VALUES / 4; ++q)
        stage.tokens.at(row(i), threadIdx.x % PER_ROW * (VALUES / 4) + q) = quads[q];
      if constexpr (FP8) stage.of_tokens[row(i)] = scales[i];
    }
  }
};

// Two threads share a weight row, and take its spans in turn.
struct WeightScales {
  static constexpr int LOADS = ceil_div(SPANS, 2);
  float scales[LOADS];

  INLINE static int span(int i) { return min(int(2 * i + threadIdx.x / WEIGHT_ROWS), SPANS - 1); }

  INLINE void load(const Linear& linear, const Job& job, int first) {
    const int place = threadIdx.x % WEIGHT_ROWS;
    const int output = output_of_row(job, weight_row_of(place % TILE_CHANNELS, place / TILE_CHANNELS));
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int input = min(first + span(i) * SPAN, INPUTS - 1);
      if constexpr (HAS_BLOCK_SCALES) scales[i] = *block_scale_address(linear, job.expert, output, input);
      else scales[i] = group_scale_of(linear, job.expert, output, input);
    }
  }

  template <class S> INLINE void store(S& stage) const {
    UNROLL for (int i = 0; i < LOADS; ++i)
      if constexpr (SCALED) stage.of_weights[span(i)][threadIdx.x % WEIGHT_ROWS] = scales[i];
  }
};

struct Fetched {
  Tokens tokens;
  Either<TRANSPOSED, WeightsByColumn, WeightsByRow>::type weights;
  WeightScales scales;

  INLINE Fetched(const GemmParams& p, const Job& job) : tokens(p, job) {}

  INLINE void load(const GemmParams& p, const Job& job, int first) {
    weights.load(p.linear, job, first);
    tokens.load(p, job, first);
    scales.load(p.linear, job, first);
  }

  INLINE void store(Stage& stage) const {
    weights.store(stage);
    tokens.store(stage);
    scales.store(stage);
  }
};
