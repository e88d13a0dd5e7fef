// How a grouped GEMM's rows become jobs, on the device, so that the host never needs the counts.
//
// An expert's rows form groups of up to GROUP_TILES token tiles. Jobs run through a group's token tiles before
// they move to the next weight tile, so blocks that run together share both operands in L2.
#pragma once
#include "common.cuh"

constexpr int GROUP_TILES = 16;

struct alignas(16) TileGroup { int expert, first_row, rows, first_tile; };
struct alignas(16) Job {
  int first_row, rows, weight_tile;  // no rows means no more jobs
  short expert;
  bool alone;  // no other job of the group reads these weights
  bool late;   // the group reaches into the schedule's last few tiles
};

struct Schedule {
  int tiles;
  int claimed[2];  // jobs handed out, for each of the two GEMMs that may use the schedule
  int early_done;  // warpgroups of the first GEMM that have stored every job of theirs that is not late
  TileGroup group_of_tile[1];
};

INLINE void start_schedule(Schedule* schedule, int tiles) {
  schedule->tiles = tiles;
  schedule->claimed[0] = schedule->claimed[1] = schedule->early_done = 0;
}

// Every block of the grid calls this for every expert, and they share out its tiles.
INLINE void schedule_expert(Schedule* schedule, int expert, int first_row, int rows, int first_tile, int tile_rows) {
  for (int tile = blockIdx.x; tile < ceil_div(rows, tile_rows); tile += gridDim.x) {
    const int earlier_tiles = tile / GROUP_TILES * GROUP_TILES, earlier_rows = earlier_tiles * tile_rows;
    schedule->group_of_tile[first_tile + tile] = {expert, first_row + earlier_rows,
                                                  min(rows - earlier_rows, GROUP_TILES * tile_rows),
                                                  first_tile + earlier_tiles};
  }
}

// A tile group's rows are spread evenly over its tiles, in multiples of ROW_STEP, so that no job is left with a sliver.
//
// With PAIRED, jobs 2n and 2n + 1 run in step, and are best given the same weights and as many rows. So the longer tiles
// come first, and every other weight tile takes them in reverse: of an odd number, the shortest then meets itself.
template <int TILE_ROWS, int ROW_STEP, int WEIGHT_TILES, int LATE_TILES = 0, bool PAIRED = false>
INLINE Job find_job(const Schedule* schedule, int tiles, u32 index) {
  if (index / WEIGHT_TILES >= tiles) return {};
  const TileGroup group = schedule->group_of_tile[index / WEIGHT_TILES];
  const u32 count = ceil_div(group.rows, TILE_ROWS), steps = ceil_div(group.rows, ROW_STEP);
  u32 within = index - group.first_tile * WEIGHT_TILES;
  // A group that starts halfway through a pair gives that place to its last job.
  if (PAIRED && group.first_tile * WEIGHT_TILES % 2) within = (within ? within : count * WEIGHT_TILES) - 1;
  const u32 weight_tile = within / count, place = within % count;
  const u32 tile = PAIRED && weight_tile % 2 ? count - 1 - place : place;
  const auto start = [&](u32 n) { return int(steps / count * n + min(n, steps % count)) * ROW_STEP; };
  const int begin = start(tile), end = min(start(tile + 1), group.rows);
  return {group.first_row + begin, end - begin, int(weight_tile), short(group.expert), count == 1,
          group.first_tile + int(count) > tiles - LATE_TILES};
}
