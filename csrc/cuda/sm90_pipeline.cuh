// The frame of the Hopper GEMMs, and their producer half: one warp claims jobs and loads weights by TMA, and the
// rest of its warpgroup loads tokens.
//
// Config: LATE_TILES and SIGNALS (see GemmDependency), SHARED_BYTES, BLOCKS_PER_SM, PRODUCER_REGISTERS and
// CONSUMER_REGISTERS (0 leaves each thread an even share).
#pragma once
#include "sm90_rings.cuh"
#include "weight_maps.cuh"

using Params = Sm90GemmParams;

// Named barriers, one of each for each warpgroup. The epilogue's come first, from 1 on.
constexpr int DEPENDENCY_BARRIER = 1 + WARPGROUPS, TURN_BARRIER = 1 + 2 * WARPGROUPS;

// Lets the second GEMM start on the SMs that the first has left, while the first's last jobs still run. The late tile
// groups hold about one round of those jobs. Each of the first GEMM's SIGNALS warpgroups reports once that it is past
// the early groups. The second GEMM starts only when all of the first's blocks are running, so its wait for those
// reports always ends.
struct GemmDependency {
  bool early_groups_done = false;

  // By a consumer warpgroup, before each job and after the last.
  INLINE void report(const GemmParams& p, const Job& next, const ThreadCoord& coord) {
    if (SECOND || SIGNALS == 0 || early_groups_done || !(next.late || next.rows == 0)) return;
    early_groups_done = true;
    sync_threads_at(DEPENDENCY_BARRIER + coord.warpgroup, 128);
    if (coord.warp == 0 && coord.lane == 0) increment_releasing(&p.schedule->early_done);
  }

  // By a token loader, likewise. Consumers store nothing until tokens arrive, so this wait covers them too.
  INLINE void wait_for_input(const GemmParams& p, const Job& next) {
    if (!SECOND || SIGNALS == 0 || next.late || next.rows == 0) return wait_for_previous_kernel();
    if (early_groups_done) return;
    while (load_acquiring(&p.schedule->early_done) != SIGNALS) __nanosleep(100);
    fence_async_proxy_global();
    early_groups_done = true;
  }
};

// Gives `visit` each weight box of a step, after its offset in the stage.
template <class Visit> INLINE void for_each_weight_box(const Params& p, const Job& job, int step, Visit visit) {
  UNROLL for (int i = 0; i < 2 * WARPGROUPS * K_BLOCKS; ++i) {
    const int k_block = i % K_BLOCKS, warpgroup = i / K_BLOCKS % WARPGROUPS, block = i / K_BLOCKS / WARPGROUPS;
    visit(block_address(0, k_block, warpgroup, block),
          weight_box(p, job.expert, first_output(job, warpgroup, block), (step * K_BLOCKS + k_block) * BLOCK_K));
  }
}

// Memory is idle while the sort runs. The first experts are likely to be in use, so their weights start for L2.
INLINE void prefetch_likely_weights(const Params& p) {
  const Job guess = {0, 0, int(blockIdx.x % WEIGHT_TILES), short(blockIdx.x / WEIGHT_TILES)};
  NO_UNROLL for (int step = 0; step < min(p.prefetch_steps, STEPS); ++step)
    for_each_weight_box(p, guess, step, [](u32, const Box& box) { prefetch_box(box); });
}

// A block's part of a claim. A cluster claims two neighbouring jobs, which mostly have the same weights.
struct Assignment {
  Job job;
  bool shares_weights;
};

INLINE Assignment assignment_of(const Schedule* schedule, int tiles, u32 claim) {
  const auto job_at = [&](u32 index) {
    return find_job<TILE_ROWS, ROW_STEP, WEIGHT_TILES, LATE_TILES, CLUSTER == 2>(schedule, tiles, index);
  };
  if constexpr (CLUSTER == 1) return {job_at(claim)};
  const u32 jobs = tiles * WEIGHT_TILES;
  if (2 * claim >= jobs) return {};
  // The blocks keep in step, so both do a last job that has no neighbour. They store the same bits.
  const auto job_of = [&](int rank) { return job_at(min(2 * claim + rank, jobs - 1)); };
  const Job own = job_of(rank_in_cluster()), other = job_of(1 - rank_in_cluster());
  return {own, own.expert == other.expert && own.weight_tile == other.weight_tile};
}

// Blocks that share their weights each load every other box, for both.
INLINE void load_job_weights(const Params& p, const Assignment& assignment, StageRing& ring) {
  const Job& job = assignment.job;
  const u64 policy = job.alone ? l2_policy<true>() : l2_policy<false>();
  NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
    ring.wait_until_empty();
    barrier_arrive_expecting(ring.full(), WEIGHT_BYTES);
    for_each_weight_box(p, job, step, [&](u32 offset, const Box& box) {
      const u32 target = ring.stage() + offset;
      if (!assignment.shares_weights) load_box(target, box, ring.full(), policy);
      else if (offset / BLOCK_BYTES % 2 == rank_in_cluster()) multicast_box(target, box, ring.full(), policy);
    });
  }
}

// One thread. Jobs differ in size, and blocks in speed, so each block claims its next job when it is ready.
INLINE void load_weights(const Params& p) {
  prefetch_weight_maps(p);
  // The second GEMM's schedule and weights are ready before the first GEMM ends.
  if constexpr (!SECOND) {
    prefetch_likely_weights(p);
    wait_for_previous_kernel();
  }
  let_next_kernel_start();

  Schedule* schedule = p.gemm.schedule;
  constexpr bool CLAIM_EARLY = STEPS <= 2 * STAGES;  // a short job would not hide the atomic's latency
  const auto claim = [&] { return rank_in_cluster() == 0 ? fetch_and_increment(&schedule->claimed[SECOND]) : 0; };
  const int tiles = schedule->tiles;
  ClaimRing claims;
  JobRing jobs;
  StageRing ring;
  Assignment assignment = assignment_of(schedule, tiles, blockIdx.x / CLUSTER);  // the first round needs no claim
  jobs.put(assignment.job);
  while (assignment.job.rows > 0) {
    u32 claimed = CLAIM_EARLY ? claim() : 0;
    load_job_weights(p, assignment, ring);
    if constexpr (!CLAIM_EARLY) claimed = claim();
    if constexpr (CLUSTER > 1) claimed = claims.share(claimed);
    assignment = assignment_of(schedule, tiles, gridDim.x / CLUSTER + claimed);
    jobs.put(assignment.job);
    claims.release();
  }
  // A block must outlive the other's last arrival at its barriers.
  if constexpr (CLUSTER > 1) {
    ring.wait_until_all_empty();
    if (rank_in_cluster() == 0) claims.wait_until_all_empty();
  }
}

// A token loader's loop. `load` takes a job, and the ring in which it must fill that job's STEPS stages.
template <class Load> INLINE void load_each_job(const GemmParams& p, Load load) {
  JobRing jobs;
  StageRing ring;
  for (GemmDependency dependency;;) {
    const Job job = jobs.take();
    dependency.wait_for_input(p, job);
    if (job.rows == 0) break;
    load(job, ring);
  }
}

// Three warps. Reading x through the sort's indices saves a permuted copy of it.
INLINE void gather_tokens(const GemmParams& p, u32 thread) {
  TokenGather<TOKEN_WARPS * 32> gather{thread};
  ScaleLoader<TOKEN_WARPS * 32> scales{thread};
  load_each_job(p, [&](const Job& job, StageRing& ring) {
    gather.start(p, job);
    scales.start(p, job);
    NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
      ring.wait_until_empty();
      gather.copy(p, job, step, ring.stage());
      scales.copy(p, job, step, ring.scales());
      barrier_arrive_after_copies(ring.full());
    }
  });
  wait_for_all_copies();
}

// One warp, for rows that are already in order: a box for each ROW_STEP of them.
INLINE void load_sorted_tokens(const Params& p) {
  const u64 policy = l2_policy<false>();
  load_each_job(p.gemm, [&](const Job& job, StageRing& ring) {
    const int boxes = ceil_div(job.rows, ROW_STEP);
    NO_UNROLL for (int step = 0; step < STEPS; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (elect_one()) {
        barrier_arrive_expecting(ring.full(), ATOMS * boxes * ROW_STEP * 128);
        NO_UNROLL for (int box = 0; box < boxes; ++box) {
          UNROLL for (int atom = 0; atom < ATOMS; ++atom)
            tma_load(atom_address(ring.stage(), atom) + box * ROW_STEP * 128, p.input_map, ring.full(),
                     (step * ATOMS + atom) * (128 / sizeof(Input)), job.first_row + box * ROW_STEP, 0, policy);
        }
      }
      __syncwarp();
    }
  });
}

INLINE void produce(const Params& p, int warp, int lane) {
  if (warp == 0) {
    if (elect_one()) load_weights(p);
  } else if (warp <= TOKEN_WARPS) {
    if constexpr (!GATHER) tma_prefetch_map(p.input_map);
    if constexpr (GATHER) gather_tokens(p.gemm, (warp - 1) * 32 + lane);
    else load_sorted_tokens(p);
  }
}

// Wide tiles need more registers than an even share, and the producers need few.
constexpr bool SHIFT_REGISTERS = PRODUCER_REGISTERS > 0;
constexpr int BLOCK_THREADS = (WARPGROUPS + 1) * 128;

// The whole of a kernel. `consume` takes a `ThreadCoord`.
template <class Consume> INLINE void produce_and_consume(const Params& p, Consume consume) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  init_rings();
  if (warp < 4) {
    if constexpr (SHIFT_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
    produce(p, warp, lane);
  } else {
    if constexpr (SHIFT_REGISTERS) take_registers<CONSUMER_REGISTERS>();
    consume(ThreadCoord{warp / 4 - 1, warp % 4, lane});
  }
}

// A consumer's loop. `work` takes a job, and the ring from which it must drain that job's STEPS stages.
template <class Work> INLINE void consume_each_job(const GemmParams& p, const ThreadCoord& coord, Work work) {
  JobRing jobs;
  StageRing ring;
  for (GemmDependency dependency;;) {
    const Job job = jobs.take();
    dependency.report(p, job, coord);
    if (job.rows == 0) break;
    work(job, ring);
  }
}
