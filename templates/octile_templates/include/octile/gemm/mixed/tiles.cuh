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

 private:
  static OCTILE_DEVICE int first_row(const Params& p, int row_tile) {
    return row_tile * (p.tile_rows >> p.gated);
  }

  static OCTILE_DEVICE Work find_dense(const Params& p, uint32_t tile) {
    const uint32_t in_band = p.band_tiles.take(tile), row_tile = p.row_tiles.take(tile);
    const int first = (tile * p.band_tiles.value + in_band) * p.tile_tokens.value;
    return {0, first_row(p, row_tile), first, clamp<int>(p.tokens - first, 0, p.tile_tokens.value)};
  }

  // Each lane looks at one of 32 groups. A group's tiles of tokens are equally large, and
  // neighbours in the order, so that they read the same rows of the weight at about the same time.
  OCTILE_DEVICE Work find_in_groups(const Params& p, uint32_t tile) {
    const uint32_t wanted = p.row_tiles.divide(tile);
    for (; first_group_ < p.groups.count; first_group_ += 32) {
      const int group = first_group_ + lane_index(), last = p.groups.count - 1;
      const int begin = group > 0 ? p.groups.ends[smaller(group - 1, last)] : 0;
      const int rows = p.groups.ends[smaller(group, last)] - begin;
      const int matrix = p.groups.matrices[smaller(group, last)];
      const uint32_t own = p.tile_tokens.divide(rows + p.tile_tokens.value - 1);
      uint32_t through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t below = __shfl_up_sync(kAllLanes, through, distance);
        if (lane_index() >= distance) through += below;
      }
      through += earlier_token_tiles_;
      const int lane = __ffs(__ballot_sync(kAllLanes, wanted < through)) - 1;
      const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      if (lane < 0) {
        earlier_token_tiles_ = of_lane(through);  // lane -1 is lane 31
        continue;
      }
      const uint32_t token_tiles = of_lane(own), group_rows = of_lane(rows);
      const uint32_t index = tile - of_lane(through - own) * p.row_tiles.value;
      if (token_tiles == 1)
        return {of_lane(matrix), first_row(p, index), of_lane(begin), int(group_rows)};
      const uint32_t share = ceil_div(group_rows, token_tiles), first = index % token_tiles * share;
      return {of_lane(matrix), first_row(p, index / token_tiles), int(of_lane(begin) + first),
              int(smaller(share, group_rows - first))};
    }
    return {};
  }

  int first_group_ = 0;
  uint32_t earlier_token_tiles_ = 0;
};

}  // namespace octile::mixed
