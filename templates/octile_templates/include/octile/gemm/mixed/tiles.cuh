// Turns a tile's number into its Work. A whole warp asks, with numbers that only grow.
#pragma once

#include "octile/common/warp.cuh"
#include "octile/gemm/mixed/params.hpp"

namespace octile::mixed {

class TileFinder {
 public:
  OCTILE_DEVICE Work find(const Params& p, uint32_t tile) {
    return p.groups.ends ? find_in_groups(p, tile) : find_dense(p, tile);
  }

  static OCTILE_DEVICE Work find_dense(const Params& p, uint32_t tile) {
    const uint32_t in_band = p.band_tiles.take(tile), row_tile = p.row_tiles.take(tile);
    const int first = (tile * p.band_tiles.value + in_band) * p.tile_tokens.value;
    return {0, first_row(p, row_tile), first, clamp<int>(p.tokens - first, 0, p.tile_tokens.value)};
  }

 private:
  static OCTILE_DEVICE int first_row(const Params& p, int row_tile) {
    return row_tile * (p.tile_rows >> p.gated);
  }

  // A group's tiles of tokens are equally large, and neighbours in the order, so that they read the
  // same rows of the weight at about the same time.
  OCTILE_DEVICE Work find_in_groups(const Params& p, uint32_t tile) {
    const uint32_t wanted = p.row_tiles.divide(tile);
    int lane;
    while ((lane = __ffs(__ballot_sync(kAllLanes, wanted < through_)) - 1) < 0) {
      if (next_group_ >= p.groups.count) return {};
      read_groups(p);
    }
    const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
    const uint32_t rows = of_lane(rows_), token_tiles = tiles_of(p, rows);
    const uint32_t index = tile - (of_lane(through_) - token_tiles) * p.row_tiles.value;
    const int matrix = of_lane(matrix_), begin = of_lane(begin_);
    if (token_tiles == 1) return {matrix, first_row(p, index), begin, int(rows)};
    const uint32_t share = ceil_div(rows, token_tiles), first = index % token_tiles * share;
    return {matrix, first_row(p, index / token_tiles), int(begin + first),
            int(smaller(share, rows - first))};
  }

  static OCTILE_DEVICE uint32_t tiles_of(const Params& p, uint32_t rows) {
    return p.tile_tokens.divide(rows + p.tile_tokens.value - 1);
  }

  // Gives each lane one of the next 32 groups. Those past the last have no rows.
  OCTILE_DEVICE void read_groups(const Params& p) {
    const int group = next_group_ + lane_index(), last = p.groups.count - 1;
    begin_ = group > 0 ? p.groups.ends[smaller(group - 1, last)] : 0;
    rows_ = p.groups.ends[smaller(group, last)] - begin_;
    matrix_ = p.groups.matrices[smaller(group, last)];
    uint32_t through = tiles_of(p, rows_);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t below = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += below;
    }
    through_ = through + __shfl_sync(kAllLanes, through_, 31);
    next_group_ += 32;
  }

  int next_group_ = 0;
  int begin_ = 0, rows_ = 0, matrix_ = 0;  // of the lane's group
  uint32_t through_ = 0;                   // the tiles of tokens in it and in all before it
};

}  // namespace octile::mixed
