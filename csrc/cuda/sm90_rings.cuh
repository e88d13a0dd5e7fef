// The rings in shared memory through which a Hopper GEMM's producers run ahead of its consumers.
//
// Config: GATHER (tokens come by cp.async, not TMA), CLUSTER (2 if pairs of blocks share their loads of the weights).
#pragma once
#include "gemm_scales.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, TOKEN_WARPS = GATHER ? 3 : 1;
constexpr int JOB_SLOTS = 2;
static_assert(GATHER || STAGE_SCALE_BYTES == 0, "scales come with the gather");
static_assert(CLUSTER == 1 || CLUSTER == 2);

constexpr int SCALES_AT = STAGES * STAGE_BYTES, JOBS_AT = SCALES_AT + STAGES * STAGE_SCALE_BYTES;
constexpr int STAGE_BARRIERS_AT = JOBS_AT + JOB_SLOTS * sizeof(Job), JOB_BARRIERS_AT = STAGE_BARRIERS_AT + 16 * STAGES;
constexpr int CLAIM_BARRIERS_AT = JOB_BARRIERS_AT + 16 * JOB_SLOTS, CLAIM_AT = CLAIM_BARRIERS_AT + 16;
constexpr int EPILOGUE_AT = ceil_div(CLAIM_AT + sizeof(u32), 128) * 128;  // the rest is the consumers'

extern __shared__ __align__(1024) char shared_memory[];

INLINE u32 shared_at(int offset) { return shared_address(shared_memory) + offset; }

INLINE int rank_in_cluster() { return blockIdx.x % CLUSTER; }

// One party's position in a ring whose slots each have a "full" and an "empty" barrier.
template <int SLOTS, int BARRIERS_AT> struct Ring {
  int slot = 0;
  u32 lap = 0;

  INLINE static void init(int fillers, int drainers) {
    for (Ring ring; ring.lap == 0; ring.advance()) {
      barrier_init(ring.full(), fillers);
      barrier_init(ring.empty(), drainers);
    }
  }
  INLINE u32 full() const { return shared_at(BARRIERS_AT + 16 * slot); }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void wait_until_full() const { barrier_wait(full(), lap); }
  INLINE void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }
  INLINE void wait_until_all_empty() {
    NO_UNROLL for (int i = 0; i < SLOTS; ++i, advance()) wait_until_empty();
  }
  // For a whole warp that has finished reading the slot.
  INLINE void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(empty());
  }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
};

struct StageRing : Ring<STAGES, STAGE_BARRIERS_AT> {
  INLINE u32 stage() const { return shared_at(slot * STAGE_BYTES); }
  INLINE StageScales scales() const { return {shared_at(SCALES_AT + slot * STAGE_SCALE_BYTES)}; }
  // A multicast writes to both blocks of a cluster, so a stage is empty once the consumers of both have left it.
  INLINE void release() const {
    if constexpr (CLUSTER == 1) return Ring::release();
    __syncwarp();
    if (threadIdx.x % 32 < CLUSTER) barrier_arrive_in_block(threadIdx.x % 32, empty());
  }
};

struct JobRing : Ring<JOB_SLOTS, JOB_BARRIERS_AT> {
  INLINE Job& entry() const { return ((Job*)(shared_memory + JOBS_AT))[slot]; }

  INLINE void put(const Job& job) {
    wait_until_empty();
    entry() = job;
    barrier_arrive(full());
    advance();
  }
  INLINE Job take() {
    wait_until_full();
    Job job = entry();
    // Shows the compiler that branches on these are uniform, so it keeps descriptors in uniform registers.
    job.rows = __shfl_sync(ALL_LANES, job.rows, 0);
    job.late = __any_sync(ALL_LANES, job.late);
    release();
    advance();
    return job;
  }
};

// A cluster's first block claims the jobs of both, and passes each claim to the second.
struct ClaimRing : Ring<1, CLAIM_BARRIERS_AT> {
  // By one thread of each block. Both get the first block's `claim`.
  INLINE u32 share(u32 claim) {
    if (rank_in_cluster() == 0) {
      wait_until_empty();
      send_to_block(1, shared_at(CLAIM_AT), __uint_as_float(claim), full());
    } else {
      barrier_arrive_expecting(full(), sizeof claim);
      wait_until_full();
      claim = load_shared_word(shared_at(CLAIM_AT));
    }
    advance();
    return claim;
  }
  // Only once the claim has been used: an arrival in the other block can overtake a load that queues behind stores.
  INLINE void release() const {
    if (rank_in_cluster() == 1) barrier_arrive_in_block(0, empty());
  }
};

// For the whole block.
INLINE void init_rings() {
  if (threadIdx.x == 0) {
    StageRing::init(1 + (GATHER ? TOKEN_WARPS * 32 : 1), CLUSTER * CONSUMER_WARPS);
    JobRing::init(1, CONSUMER_WARPS + TOKEN_WARPS);
    if constexpr (CLUSTER > 1) {
      ClaimRing::init(1, 1);
      fence_barrier_init();
    }
    fence_async_proxy();
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}
