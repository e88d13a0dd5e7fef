// The matrix-vector kernel for 16-bit weights whose outputs are contiguous. A block streams a strip of outputs,
// BOXES x 64 wide, through a ring of stages by TMA. Strips can be too few to fill the card, so a cluster of SPLIT
// blocks shares the length of each.
//
// Memory would stand idle while one launch ends and the next gets its input. So the next is let in LEAD steps before
// the last, and besides filling its stages it prefetches AHEAD more steps into L2.
//
// Config: BOXES, STAGES, STAGE_K, SPLIT, LEAD, AHEAD.
#include "gemv.cuh"
#include "ptx_matrix.cuh"
#include "weight_maps.cuh"

using Params = Sm90GemvParams;

constexpr int STRIP = BOXES * 64, BLOCK_CHANNELS = GATED ? STRIP / 2 : STRIP;
constexpr int BOX_BYTES = STAGE_K * 128, STAGE_BYTES = BOXES * BOX_BYTES;
constexpr int SLOT_STEPS = ceil_div(INPUTS, STAGE_K), ALL_STEPS = SLOTS * SLOT_STEPS;
static_assert(WARPS == 4 && STAGE_K <= 128 && SPLIT <= ALL_STEPS && (!GATED || BOXES % 2 == 0));

extern __shared__ __align__(1024) char stages[];

// The blocks of a cluster take steps in turn.
struct Step {
  int k, input;
  INLINE explicit Step(int own) {
    const u32 index = own * SPLIT + blockIdx.z;
    k = index / SLOT_STEPS, input = index % SLOT_STEPS * STAGE_K;
  }
};

INLINE u32 stage_of(u32 step) { return shared_address(stages) + step % STAGES * STAGE_BYTES; }

INLINE int first_output(int box) {
  const int column = box * 64, channel = blockIdx.x * BLOCK_CHANNELS + column % BLOCK_CHANNELS;
  return IN_HALVES ? output_of(channel, column / BLOCK_CHANNELS) : blockIdx.x * STRIP + column;
}

// Gives `visit` each box of a step, after its offset in the stage. A skipped slot's arrive as zeros.
template <class Visit> INLINE void for_each_box(const Params& p, const Slot (&slots)[SLOTS], int step, Visit visit) {
  const auto [k, input] = Step(step);
  UNROLL for (int box = 0; box < BOXES; ++box)
    visit(box * BOX_BYTES, weight_box(p, slots[k].expert, first_output(box), input));
}

INLINE void fetch_weights(const Params& p, const Slot (&slots)[SLOTS], int step, u32 barrier) {
  barrier_arrive_expecting(barrier, STAGE_BYTES);
  for_each_box(p, slots, step, [&](u32 offset, const Box& box) {
    load_box(stage_of(step) + offset, box, barrier, l2_policy<true>());
  });
}

INLINE void prefetch_weights(const Params& p, const Slot (&slots)[SLOTS], int step) {
  for_each_box(p, slots, step, [](u32, const Box& box) { prefetch_box(box); });
}

// A step's inputs as one B operand of mma, whose column n holds the n-th 16 of them.
INLINE uint2 fetch_inputs(const GemvParams& p, const Slot (&slots)[SLOTS], int step) {
  const auto [k, first] = Step(step);
  const int lane = threadIdx.x % 32, offset = lane / 4 * 16 + lane % 4 * 2, input = first + offset;
  const bool live = k < SLOTS && offset < STAGE_K && slots[min(k, SLOTS - 1)].expert >= 0;
  return {load_word_if(input_of(p, k) + input, live && input < INPUTS),
          load_word_if(input_of(p, k) + input + 8, live && input + 8 < INPUTS)};
}

// A warp has 16 outputs of each box. Four neighbouring lanes share sums[box][h], which is output lane / 4 + 8h.
using Sums = float[BOXES][2];

INLINE void accumulate(u32 stage, uint2 inputs, float factor, Sums& sums) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float products[BOXES][4] = {};
  UNROLL for (int n = 0; n < STAGE_K / 16; ++n) {
    UNROLL for (int box = 0; box < BOXES; ++box) {
      u32 weights[4];
      load_16_bit_fragment<true>(stage + box * BOX_BYTES, warp, lane, n, weights);
      mma_16x8x16<T>(products[box], weights, lane / 4 == n ? inputs.x : 0, lane / 4 == n ? inputs.y : 0);
    }
  }
  UNROLL for (int i = 0; i < 2 * BOXES; ++i) {
    const float* pair = products[i / 2] + i % 2 * 2;
    sums[i / 2][i % 2] = fmaf(pair[0] + pair[1], factor, sums[i / 2][i % 2]);
  }
}

// Adds up the cluster's sums in a fixed order, in its first block. `gathered` counts the bytes that have reached it.
INLINE void reduce_and_store(const GemvParams& p, const Slot (&slots)[SLOTS], const Sums& sums, u32 gathered) {
  __shared__ float block_sums[SPLIT][STRIP];
  if constexpr (SPLIT > 1) cluster_wait();
  UNROLL for (int i = 0; i < 2 * BOXES; ++i) {
    const float sum = warp_sum<1, 4>(sums[i / 2][i % 2]);
    float* target = &block_sums[blockIdx.z][i / 2 * 64 + threadIdx.x / 32 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4];
    if (threadIdx.x % 4 != 0) continue;
    if constexpr (SPLIT > 1) send_to_block(0, shared_address(target), sum, gathered);
    else *target = sum;
  }
  if (blockIdx.z != 0) return;
  if constexpr (SPLIT > 1) barrier_wait_for_cluster(gathered, 0);
  else __syncthreads();
  for (int own = threadIdx.x; own < BLOCK_CHANNELS; own += THREADS) {
    store_channel(p, slots, blockIdx.x * BLOCK_CHANNELS + own, [&](int half) {
      const int column = IN_HALVES ? half * BLOCK_CHANNELS + own : GATED ? 2 * own + half : own;
      float sum = 0.0f;
      UNROLL for (int block = 0; block < SPLIT; ++block) sum += block_sums[block][column];
      return sum;
    });
  }
}

extern "C" __global__ __cluster_dims__(1, 1, SPLIT) __launch_bounds__(THREADS, 4)
void gemv(const __grid_constant__ Params params) {
  const GemvParams& p = params.gemv;
  __shared__ Slot slots[SLOTS];
  __shared__ u64 full[STAGES], gathered;
  const auto barrier_of = [&](u32 step) { return shared_address(&full[step % STAGES]); };
  if (threadIdx.x == 0) {
    prefetch_weight_maps(params);
    UNROLL for (int stage = 0; stage < STAGES; ++stage) barrier_init(barrier_of(stage), 1);
    barrier_init(shared_address(&gathered), 1);
    barrier_arrive_expecting(shared_address(&gathered), SPLIT * STRIP * sizeof(float));
    fence_barrier_init();
    fence_async_proxy();
  }
  if constexpr (FIRST) wait_for_previous_kernel();
  read_slots(p, slots);
  if (FIRST && slots[0].expert < 0) return;
  if constexpr (SPLIT > 1) cluster_arrive_relaxed();  // a block's shared memory may be written only once it runs

  const int steps = ceil_div(ALL_STEPS - blockIdx.z, SPLIT);
  const bool loads = threadIdx.x < 32;
  if (loads && elect_one()) {
    NO_UNROLL for (int step = 0; step < min(STAGES + AHEAD, steps); ++step) {
      if (step < STAGES) fetch_weights(params, slots, step, barrier_of(step));
      else prefetch_weights(params, slots, step);
    }
  }
  if constexpr (!FIRST) wait_for_previous_kernel();

  Sums sums = {};
  uint2 inputs[STAGES];
  UNROLL for (int step = 0; step < STAGES; ++step) inputs[step] = fetch_inputs(p, slots, step);
  NO_UNROLL for (int first = 0; first < steps; first += STAGES) {
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      const int step = first + stage;
      if (step >= steps) break;
      if (step == max(steps - 1 - LEAD, 0)) let_next_kernel_start();
      barrier_wait(barrier_of(stage), u32(first) / STAGES % 2);
      accumulate(stage_of(stage), inputs[stage], FIRST ? 1.0f : slots[Step(step).k].weight, sums);
      __syncthreads();
      if (loads && step + STAGES < steps && elect_one())
        fetch_weights(params, slots, step + STAGES, barrier_of(stage));
      inputs[stage] = fetch_inputs(p, slots, step + STAGES);
    }
  }
  reduce_and_store(p, slots, sums, shared_address(&gathered));
}
