// How a grouped GEMM's rows become jobs, on the device, so that the host never needs the counts.
//
// An expert's rows form bands of up to BAND_TILES token tiles. Jobs run through a band's token tiles before
// they move to the next weight tile, so blocks that run together share both operands in L2.
#pragma once
#include "common.cuh"

constexpr int BAND_TILES = 16;

struct alignas(16) Band { int expert, first_row, rows, first_tile; };
struct alignas(16) Job {
  int first_row, rows, weight_tile;  // no rows means no more jobs
  short expert;
  bool alone;  // no other job of the band reads these weights
  bool late;   // the band reaches into the schedule's last few tiles
};

struct Schedule {
  int tiles;
  int claimed[2];  // jobs handed out, for each of the two GEMMs that may use the schedule
  int early_done;  // warpgroups of the first GEMM that have stored every job of theirs that is not late
  Band band_of_tile[1];
};

INLINE void start_schedule(Schedule* schedule, int tiles) {
  schedule->tiles = tiles;
  schedule->claimed[0] = schedule->claimed[1] = schedule->early_done = 0;
}

// Every block of the grid calls this for every expert, and they share out its tiles.
INLINE void schedule_expert(Schedule* schedule, int expert, int first_row, int rows, int first_tile, int tile_rows) {
  for (int tile = blockIdx.x; tile < ceil_div(rows, tile_rows); tile += gridDim.x) {
    const int earlier_tiles = tile / BAND_TILES * BAND_TILES, earlier_rows = earlier_tiles * tile_rows;
    schedule->band_of_tile[first_tile + tile] = {expert, first_row + earlier_rows,
                                                 min(rows - earlier_rows, BAND_TILES * tile_rows),
                                                 first_tile + earlier_tiles};
  }
}

// A band's rows are spread evenly over its tiles, in multiples of GRAIN, so that no job is left with a sliver.
template <int TILE_ROWS, int GRAIN, int WEIGHT_TILES, int LATE_TILES = 0>
INLINE Job find_job(const Schedule* schedule, int tiles, u32 index) {
  if (index / WEIGHT_TILES >= tiles) return {};
  const Band band = schedule->band_of_tile[index / WEIGHT_TILES];
  const u32 count = ceil_div(band.rows, TILE_ROWS), grains = ceil_div(band.rows, GRAIN);
  const u32 within = index - band.first_tile * WEIGHT_TILES, tile = within % count;
  const int begin = grains * tile / count * GRAIN, end = min(int(grains * (tile + 1) / count * GRAIN), band.rows);
  return {band.first_row + begin, end - begin, int(within / count), short(band.expert), count == 1,
          band.first_tile + int(count) > tiles - LATE_TILES};
}
