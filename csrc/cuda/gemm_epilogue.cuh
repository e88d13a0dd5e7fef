// Turns a job's accumulators into result rows: scales, biases, the activation, the routing weight and, for
// FP8, requantisation. Tokens are columns in the accumulators, so subtiles of 16 tokens are transposed through
// shared memory and leave as whole 128-byte lines.
#pragma once
#include "gemm_fragments.cuh"

// Warpgroups that share a subtile. An FP8 scale spans the channels of two.
constexpr int TEAM = REQUANTIZE ? 2 : 1;
constexpr int SUBTILE_PITCH = TEAM * 128 + 16;  // the padding avoids bank conflicts
constexpr int SUBTILE_BYTES = 16 * SUBTILE_PITCH;
constexpr int EPILOGUE_BYTES = WARPGROUPS / TEAM * 2 * SUBTILE_BYTES;
static_assert(WARPGROUPS % TEAM == 0);

class Epilogue {
  using Rows = OutputRows<TILE_ROWS / 16, 16>;
  const GemmParams& p;
  const ThreadCoord coord;
  const u32 buffers;
  u32 current = 0;  // with two buffers in turn, a subtile needs one barrier

  // The column, among a block's 64, of values 2h and 2h + 1 in each four.
  INLINE int column(int h) const {
    const int row = coord.lane / 4;
    const int paired = 32 * h + 8 * coord.warp + (ThreadCoord::PAIRED ? row : row / 2 + row % 2 * 4);
    const int channel = GATED && INTERLEAVED ? paired : coord.row(h);
    return FIRST && REORDERED ? reordered_input(channel) : channel;
  }

  INLINE void stage_subtile(const float (&v)[8]) const {
    const u32 subtile = buffers + current + coord.warpgroup % TEAM * 128;
    if constexpr (__CUDA_ARCH__ >= 900 && !ThreadCoord::PAIRED && !(GATED && INTERLEAVED) && !(FIRST && REORDERED)) {
      const int token = coord.lane % 8 + coord.lane / 16 * 8, first_channel = 16 * coord.warp + coord.lane / 8 % 2 * 8;
      store_matrices<true>(subtile + token * SUBTILE_PITCH + 2 * first_channel, pack_pair<T>(v[0], v[1]),
                           pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7]));
    } else {
      UNROLL for (int i = 0; i < 8; ++i) {
        const int token = i / 4 * 8 + coord.column() + i % 2;
        store_shared_half(subtile + token * SUBTILE_PITCH + 2 * column(i / 2 % 2), from_float<T>(v[i]).bits);
      }
    }
  }

  // Eight channels of one token, which is the same one of the 16 in every subtile.
  struct Fragment { uint4 vector; int token, row, column; };

  INLINE u32 thread_in_team() const { return coord.warpgroup % TEAM * 128 + coord.warp * 32 + coord.lane; }
  INLINE int token_in_subtile() const { return thread_in_team() / (TEAM * 8); }

  INLINE Fragment transpose_subtile(int first_token, int row, int first_channel, const float (&values)[8]) {
    stage_subtile(values);
    sync_threads_at(1 + coord.warpgroup / TEAM, TEAM * 128);
    const int token = token_in_subtile(), offset = thread_in_team() % (TEAM * 8) * 8;
    const uint4 vector = load_shared_vector(buffers + current + token * SUBTILE_PITCH + 2 * offset);
    current ^= SUBTILE_BYTES;
    return {vector, first_token + token, row, first_channel + offset};
  }

  INLINE void store_fragment(const Job& job, const Fragment& fragment) const {
    const auto [vector, token, row, column] = fragment;
    const bool in_row = OUTPUTS % (128 * WARPGROUPS) == 0 || column < CHANNELS;
    const bool wanted = in_row && token < job.rows;
    if constexpr (REQUANTIZE) {
      float rounded[8];
      u32 packed[2];
      unpack_vector<T>(in_row ? vector : uint4{}, rounded);
      const float scale = quantize_block(rounded, packed);
      store_if(p.output + i64(row) * CHANNELS + column, wanted, uint2{packed[0], packed[1]});
      float* scales = p.output_scales + i64(row) * ceil_div(CHANNELS, FP8_BLOCK);
      store_if(scales + u32(column) / FP8_BLOCK, wanted && column % FP8_BLOCK == 0, scale);
    } else {
      store_if((T*)p.output + i64(row) * CHANNELS + column, wanted, vector);
    }
  }

  // Interleaved weights put a gate and its up in the same block: in one thread, or in lanes four apart.
  INLINE void pair_interleaved(float (&product)[2][8]) const {
    float paired[2][8];
    const bool odd = coord.lane / 4 % 2;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float* own = product[i / 2 % 2] + i / 4 * 4 + i % 2;
      const float other = ThreadCoord::PAIRED ? 0.0f : __shfl_xor_sync(ALL_LANES, odd ? own[0] : own[2], 4);
      paired[0][i] = ThreadCoord::PAIRED || !odd ? own[0] : other;
      paired[1][i] = ThreadCoord::PAIRED || odd ? own[2] : other;
    }
    UNROLL for (int i = 0; i < 16; ++i) product[i / 8][i % 8] = paired[i / 8][i % 8];
  }

 public:
  INLINE Epilogue(const GemmParams& p, const ThreadCoord& coord, u32 memory)
      : p(p), coord(coord), buffers(memory + coord.warpgroup / TEAM * 2 * SUBTILE_BYTES) {}

  INLINE Rows look_up_rows(const Job& job) const { return {p, job, token_in_subtile()}; }

  INLINE void store(const Job& job, const Rows& rows, const Accumulators& acc) {
    float bias[2][2], scale[2][2];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int output = coord.output(job, i / 2, i % 2);
      bias[i / 2][i % 2] = bias_of(p.linear, job.expert, output);
      scale[i / 2][i % 2] = output_scale_of(p.linear, job.expert, output) * SUM_FACTOR;
    }
    const int team = coord.warpgroup / TEAM * TEAM;

    // A subtile is stored during the next one's arithmetic, which hides the wait for shared memory and shuffles.
    Fragment pending;
    UNROLL for (int first = 0; first < TILE_ROWS; first += 16) {
      if (first > 0 && first >= job.rows) break;
      const int row = rows[first / 16];
      float product[2][8], weight[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        const int token = min(first + i / 4 * 8 + coord.column() + i % 2, job.rows - 1), h = i / 2 % 2;
        weight[i] = NEEDS_ROUTING_WEIGHT ? p.row_weights[job.first_row + token] : 1.0f;
        UNROLL for (int block = 0; block < 2; ++block) {
          const float sum = acc[block][first / 2 + i] * scale[block][h];
          product[block][i] = finish_product(sum, bias[block][h], weight[i]);
        }
      }
      if constexpr (GATED) {
        if constexpr (INTERLEAVED) pair_interleaved(product);
        UNROLL for (int i = 0; i < 8; ++i) product[0][i] = finish_activation(product[0][i], product[1][i], weight[i]);
      } else if constexpr (FIRST) {
        UNROLL for (int i = 0; i < 16; ++i)
          product[i / 8][i % 8] = finish_activation(0.0f, product[i / 8][i % 8], weight[i % 8]);
      }
      UNROLL for (int block = 0; block < (GATED ? 1 : 2); ++block) {
        if (first + block > 0) store_fragment(job, pending);
        const int first_channel = GATED ? (job.weight_tile * WARPGROUPS + team) * 64 : first_output(job, team, block);
        pending = transpose_subtile(first, row, first_channel, product[block]);
      }
    }
    store_fragment(job, pending);
  }
};
