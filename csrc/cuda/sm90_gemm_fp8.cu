// The Hopper GEMM for FP8 with many tokens an expert. It has sm90_gemm.cu's stages and gives its bits, but the
// operands are not swapped: a warpgroup multiplies 64 tokens by all 256 weight rows, in two halves.
//
// With tokens as columns, a thread reads 32 token scales from shared memory for every product, which starves
// the tensor cores of their operands. With tokens as rows it reads two.
#include "sm90_pipeline.cuh"
#include "wgmma.cuh"

static_assert(FP8 && !TRANSPOSED && WARPGROUPS == 2 && K_BLOCKS == 1 && TILE_ROWS == 128);
static_assert(!FIRST || (!INTERLEAVED && CHANNELS % FP8_BLOCK == 0), "a half has one weight scale");

// Sum 4j + 2h + c of a half belongs to token coord.row(h) of the warpgroup's, and to output 8j + coord.column() + c.
using Sums = float[2][64];

INLINE void wait_for_stage(const StageRing& ring) {
  ring.wait_until_full();
  fence_async_proxy();
}

// The scales of a thread's two tokens. The four lanes that share a token each hold its scale for one step.
struct TokenScales {
  static_assert(SCALE_STEPS == 4);
  float held[2];

  INLINE float of(int h, int step, const ThreadCoord& coord, StageScales scales) {
    const u32 address = scales.of_token(64 * coord.warpgroup + coord.row(h)) + 4 * (coord.lane % SCALE_STEPS);
    if (step % SCALE_STEPS == 0) held[h] = load_shared_float(address);
    return __shfl_sync(ALL_LANES, held[h], step, SCALE_STEPS);
  }
};

// A warpgroup adds each product to its sums while the other's product runs. Left to themselves, the two drift into
// waiting for the tensor cores together, so they take turns to start a step. Each also reads its scales, and waits for
// the next stage, while its own product runs.
INLINE void multiply(const Job& job, const ThreadCoord& coord, StageRing& ring, Sums& sums) {
  UNROLL for (int i = 0; i < 128; ++i) sums[i / 64][i % 64] = 0.0f;
  const bool takes_turns = job.rows > 64;
  TokenScales token_scales;
  wait_for_stage(ring);
  NO_UNROLL for (int step = 0; step < STEPS; ++step) {
    const StageRing current = ring;
    const u64 weights = matrix_descriptor(current.stage());
    const u64 tokens = matrix_descriptor(atom_address(current.stage(), 0) + coord.warpgroup * BLOCK_BYTES);
    float of_tokens[2], of_weights[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float partial[64];
      if (half == 0 && takes_turns) sync_threads_at(TURN_BARRIER + coord.warpgroup, 256);
      wgmma_begin();
      UNROLL for (int k = 0; k < 4; ++k)  // a descriptor counts in 16 bytes, and an instruction takes 32
        wgmma<128>(partial, tokens + 2 * k, weights + half * 2 * BLOCK_BYTES / 16 + 2 * k, k > 0);
      wgmma_commit();
      if (half == 0 && takes_turns) arrive_at(TURN_BARRIER + 1 - coord.warpgroup, 256);
      UNROLL for (int i = 0; half == 0 && i < 2; ++i) {
        of_tokens[i] = token_scales.of(i, step, coord, current.scales());
        of_weights[i] = current.scales().block_scale(ThreadCoord{FIRST ? 0 : i}, FIRST ? i : 0);
      }
      const float scale[] = {of_tokens[0] * of_weights[half], of_tokens[1] * of_weights[half]};
      if (half == 1) ring.advance();
      if (half == 1 && step + 1 < STEPS) wait_for_stage(ring);
      wgmma_wait<0>();
      pin_registers<64>(partial);
      if (half == 1) current.release();
      UNROLL for (int i = 0; i < 64; ++i) sums[half][i] = fmaf(partial[i], scale[i / 2 % 2], sums[half][i]);
      pin_registers<64>(sums[half]);
    }
  }
}

// For a warpgroup that the job has no tokens for.
INLINE void pass_over(StageRing& ring) {
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_full();
    ring.release();
  }
}

constexpr int LINE_PITCH = 128 + 16, LINES_BYTES = 16 * LINE_PITCH;  // the padding avoids bank conflicts
static_assert(EPILOGUE_AT + CONSUMER_WARPS * LINES_BYTES <= SHARED_BYTES);

// Finishes a warp's 16 tokens. Warps share nothing here, so none waits for another.
class Epilogue {
  using Result = Either<FIRST, e4m3, T>::type;
  const GemmParams& p;
  const Job& job;
  const ThreadCoord& coord;
  const OutputRows<4, 4> rows;

  INLINE int token(int row) const { return 64 * coord.warpgroup + row; }
  INLINE int stored_token(int i) const { return token(16 * coord.warp + 4 * i + coord.lane / 8); }

  // Clamped to an even output, so that the columns which pad a ragged tile can look up scales and biases.
  INLINE int output(int half, int even_column) const {
    return GATED ? output_of(job.weight_tile * 128 + even_column, half)
                 : min(job.weight_tile * 256 + half * 128 + even_column, OUTPUTS - 2);
  }

  INLINE float product(const Sums& sums, int half, int h, int i, float routing_weight) const {
    const float bias = bias_of(p.linear, job.expert, output(half, i / 2 * 8 + coord.column()) + i % 2);
    return finish_product(sums[half][i / 2 * 4 + 2 * h + i % 2], bias, routing_weight);
  }

  INLINE const OutputScale* output_scale_address(int half, int even_column) const {
    return ::output_scale_address(p.linear, job.expert, output(half, even_column));
  }

  INLINE void apply_output_scales(Sums& sums) const {
    struct alignas((1 + OUTPUT_SCALE_OUTPUT_STRIDE) * sizeof(OutputScale)) Neighbours {
      OutputScale of[1 + OUTPUT_SCALE_OUTPUT_STRIDE];
    };
    UNROLL for (int j = 0; j < 32; ++j) {
      const Neighbours scales = *(const Neighbours*)output_scale_address(j / 16, j % 16 * 8 + coord.column());
      UNROLL for (int i = 0; i < 4; ++i)
        sums[j / 16][j % 16 * 4 + i] *= to_float(scales.of[i % 2 * OUTPUT_SCALE_OUTPUT_STRIDE]);
    }
  }

  // Stores 128 bytes of each token's result. words[h][i] is the thread's quarter of the i-th 16 of them.
  INLINE void store_lines(const u32 (&words)[2][8], int first_channel) const {
    const u32 lines = shared_at(EPILOGUE_AT) + (coord.warpgroup * 4 + coord.warp) * LINES_BYTES;
    __syncwarp();
    UNROLL for (int i = 0; i < 8; i += 2)
      store_matrices<false>(lines + coord.lane % 16 * LINE_PITCH + (i + coord.lane / 16) * 16, words[0][i], words[1][i],
                            words[0][i + 1], words[1][i + 1]);
    __syncwarp();
    const int channel = first_channel + coord.lane % 8 * (16 / sizeof(Result));
    uint4 v[4];
    UNROLL for (int i = 0; i < 4; ++i)
      v[i] = load_shared_vector(lines + (4 * i + coord.lane / 8) * LINE_PITCH + coord.lane % 8 * 16);
    UNROLL for (int i = 0; i < 4; ++i) {
      // A word of FP8 holds two pairs of channels, which belong eight apart.
      if constexpr (FIRST)
        v[i] = {__byte_perm(v[i].x, v[i].y, 0x5410), __byte_perm(v[i].z, v[i].w, 0x5410),
                __byte_perm(v[i].x, v[i].y, 0x7632), __byte_perm(v[i].z, v[i].w, 0x7632)};
      store_if((Result*)p.output + i64(rows[i]) * CHANNELS + channel,
               stored_token(i) < job.rows && (OUTPUTS % 256 == 0 || channel < CHANNELS), v[i]);
    }
  }

  // One block of 128 channels: the tile's only one if gated, and otherwise that of `half`.
  INLINE void store_activated(const Sums& sums, int half) const {
    const int block = GATED ? job.weight_tile : 2 * job.weight_tile + half;
    u32 words[2][8];
    UNROLL for (int h = 0; h < 2; ++h) {
      const i64 row = job.first_row + min(token(coord.row(h)), job.rows - 1);
      const float weight = NEEDS_ROUTING_WEIGHT ? p.row_weights[row] : 1.0f;
      const auto activated = [&](int i) {
        return finish_activation(product(sums, 0, h, i, weight), product(sums, half, h, i, weight), weight);
      };
      float rounded[32];
      UNROLL for (int i = 0; i < 32; i += 2) {
        const float2 pair = unpack_pair<T>(pack_pair<T>(activated(i), activated(i + 1)));
        rounded[i] = pair.x, rounded[i + 1] = pair.y;
      }
      const float scale = quantize_block(rounded, words[h]);
      store_if(p.output_scales + row * (CHANNELS / FP8_BLOCK) + block,
               coord.column() == 0 && token(coord.row(h)) < job.rows, scale);
    }
    store_lines(words, block * 128);
  }

  INLINE void store_plain(const Sums& sums) const {
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      u32 words[2][8];
      UNROLL for (int j = 0; j < 16; ++j) {
        const int half = quarter / 2, h = j % 2, i = quarter % 2 * 16 + j / 2 * 2;
        words[h][j / 2] = pack_pair<T>(product(sums, half, h, i, 1.0f), product(sums, half, h, i + 1, 1.0f));
      }
      store_lines(words, job.weight_tile * 256 + quarter * 64);
    }
  }

 public:
  INLINE Epilogue(const GemmParams& p, const Job& job, const ThreadCoord& coord)
      : p(p), job(job), coord(coord), rows(p, job, stored_token(0)) {
    if constexpr (HAS_OUTPUT_SCALES) prefetch_to_l1(output_scale_address(coord.lane / 16, coord.lane % 16 * 8));
  }

  INLINE void store(Sums& sums) const {
    if (token(16 * coord.warp) >= job.rows) return;
    if constexpr (HAS_OUTPUT_SCALES) apply_output_scales(sums);
    if constexpr (GATED) {
      store_activated(sums, 1);
    } else if constexpr (FIRST) {
      store_activated(sums, 0);
      if (job.weight_tile * 256 + 128 < CHANNELS) store_activated(sums, 1);
    } else {
      store_plain(sums);
    }
  }
};

extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(BLOCK_THREADS, 1)
void gemm(const __grid_constant__ Params params) {
  const GemmParams& p = params.gemm;
  produce_and_consume(params, [&](const ThreadCoord& coord) {
    if (coord.warpgroup == 1) arrive_at(TURN_BARRIER, 256);
    consume_each_job(p, coord, [&](const Job& job, StageRing& ring) {
      if (64 * coord.warpgroup >= job.rows) return pass_over(ring);
      const Epilogue epilogue(p, job, coord);
      Sums sums;
      multiply(job, coord, ring, sums);
      epilogue.store(sums);
    });
    if (coord.warpgroup == 0) sync_threads_at(TURN_BARRIER, 256);  // answers warpgroup 1's last arrival
  });
}
