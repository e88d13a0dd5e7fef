// The matrix-vector kernel for 16-bit weights whose outputs are contiguous. A block reads a strip LANES vectors
// wide. Strips are too few to fill the card, so a cluster of SPLIT blocks shares the length of each.
#include "gemv.cuh"

constexpr int STRIP = LANES * VECTOR, BLOCK_CHANNELS = GATED ? STRIP / 2 : STRIP;
constexpr int LENGTH = SLOTS * INPUTS, ROWS_PER_PASS = THREADS / LANES;
constexpr int PASSES = ceil_div(LENGTH, SPLIT * ROWS_PER_PASS), BATCH = ceil_div(PASSES, ceil_div(PASSES, LOADS));
constexpr bool IN_HALVES = GATED && !INTERLEAVED;  // the strip is a run of gates and a run of ups
static_assert(LANES <= 32 && STRIP <= THREADS);

struct Share { int k, expert, input; };

INLINE Share share_of(const Slot (&slots)[SLOTS], int pass) {
  const u32 index = (blockIdx.z * PASSES + pass) * ROWS_PER_PASS + threadIdx.x / LANES;
  const int k = min(index / INPUTS, SLOTS - 1);
  return {k, pass < PASSES && index < LENGTH ? slots[k].expert : -1, int(index % INPUTS)};
}

extern "C" __global__ __cluster_dims__(1, 1, SPLIT) __launch_bounds__(THREADS, BLOCKS_PER_SM)
void gemv(const Params p) {
  __shared__ Slot slots[SLOTS];
  __shared__ float warp_sums[WARPS][STRIP], block_sums[SPLIT][STRIP];
  read_slots(p, slots);
  if (GATED && slots[0].expert < 0) return;
  cluster_arrive_relaxed();  // a block's shared memory may be written only once it is running

  const int column = threadIdx.x % LANES * VECTOR;
  const int channel = blockIdx.x * BLOCK_CHANNELS + column % BLOCK_CHANNELS;
  const int wanted = IN_HALVES ? output_of(channel, column / BLOCK_CHANNELS) : blockIdx.x * STRIP + column;
  const int output = min(wanted, OUTPUTS - VECTOR);
  float sums[VECTOR] = {};
  NO_UNROLL for (int first = 0; first < PASSES; first += BATCH) {
    uint4 weights[BATCH];
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = share_of(slots, first + pass);
      weights[pass] = stream_if(p.projection.at(expert, output, input), expert >= 0);
    }
    if (!GATED && first == 0) wait_for_previous_kernel();

    float x[BATCH];
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      const auto [k, expert, input] = share_of(slots, first + pass);
      const float value = to_float(input_of(p, k)[input]);  // a skipped slot's is unwritten, but in bounds
      x[pass] = expert < 0 ? 0.0f : GATED ? value : value * slots[k].weight;
    }
    UNROLL for (int pass = 0; pass < BATCH; ++pass) {
      float w[VECTOR];
      unpack_vector<W>(weights[pass], w);
      UNROLL for (int i = 0; i < VECTOR; ++i) sums[i] = fmaf(w[i], x[pass], sums[i]);
    }
  }

  UNROLL for (int i = 0; i < VECTOR; ++i) {
    const float sum = warp_sum<LANES>(sums[i]);
    if (threadIdx.x % 32 < LANES) warp_sums[threadIdx.x / 32][column + i] = sum;
  }
  __syncthreads();
  cluster_wait();
  if (threadIdx.x < STRIP) {
    float sum = 0.0f;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += warp_sums[warp][threadIdx.x];
    store_to_block(0, shared_address(&block_sums[blockIdx.z][threadIdx.x]), sum);
  }
  cluster_arrive();
  cluster_wait();
  if (blockIdx.z != 0 || threadIdx.x >= BLOCK_CHANNELS) return;
  store_channel(p, slots, blockIdx.x * BLOCK_CHANNELS + threadIdx.x, [&](int half) {
    const int index = IN_HALVES ? half * BLOCK_CHANNELS + threadIdx.x : GATED ? 2 * threadIdx.x + half : threadIdx.x;
    float sum = 0.0f;
    UNROLL for (int block = 0; block < SPLIT; ++block) sum += block_sums[block][index];
    return sum;
  });
}
