// Under OCTILE_INDICES the segments come from a sample of the indices. This reads all the others
// once, so that every row gets its own group's tile even if groups are not aligned.
#pragma once

#include "octile/gemm/tuned/schedule/routing.hpp"

namespace octile::tuned {

// Returns the first row from `row` up to `end` that is in a group other than `group`, or `end`.
template <class Warp>
OCTILE_HOST_DEVICE int first_foreign_row(const Schedule& s, Warp& warp, int group, int row,
                                         int end) {
  warp.prefetch(s.groups + smaller(row + 32 * warp.lane(), end - 1));
  for (; row < end; row += 32) {
    const int index = warp.load_cached(s.groups + smaller(row + warp.lane(), end - 1));
    if (const unsigned foreign = warp.ballot(index != group && is_group(s, index)))
      return row + warp.first_lane(foreign);
  }
  return end;
}

// Cuts the rows from `row` to `end` into tiles that each hold one group, and takes them.
// `work.batch` is the group that the first rows are expected to have.
template <class Warp, class Take>
OCTILE_HOST_DEVICE void take_runs(const Schedule& s, const Place& place, Warp& warp, Work work,
                                  int row, int end, Take&& take) {
  while (row < end) {
    const int limit = smaller(row + s.tile_m * s.cluster_m, end);
    const int stop = first_foreign_row(s, warp, work.batch, row, limit);
    if (stop > row && is_group(s, work.batch)) {
      work.m = row + place.rank_m * s.tile_m;
      work.rows = clamp(stop - work.m, 0, s.tile_m);
      take(work);
    }
    if ((row = stop) < end) work.batch = warp.load_cached(s.groups + row);
  }
}

// Takes a tile of a segment that ends at `end`.
template <class Warp, class Take>
OCTILE_HOST_DEVICE void take_indexed_tile(const Schedule& s, const Place& place, Warp& warp,
                                          const Work& work, int end, Take&& take) {
  const int row = work.m - place.rank_m * s.tile_m;
  take_runs(s, place, warp, work, row, smaller(row + s.tile_m * s.cluster_m, end), take);
}

// Takes any valid rows among those that looked like padding, and so are in no segment. The clusters
// share the aligned blocks, and each lane samples one.
template <class Warp, class Take>
OCTILE_HOST_DEVICE void take_skipped_rows(const Schedule& s, const Place& place, Warp& warp,
                                          Take&& take) {
  for (int first = place.cluster; first < s.segments; first += 32 * s.clusters) {
    const int block = first + warp.lane() * s.clusters;
    const Entry entry = read_entry(s, warp, block);
    const int covered = is_group(s, entry.group) ? entry.extent : 0;
    for (unsigned lanes = warp.ballot(block < s.segments && covered < s.alignment); lanes;
         lanes &= lanes - 1) {
      const int lane = warp.first_lane(lanes), start = (first + lane * s.clusters) * s.alignment;
      const int end = smaller(start + s.alignment, s.m);
      const int row = first_foreign_row(s, warp, -1, start + warp.shuffle(covered, lane), end);
      for (int column = 0; row < end && column < s.tiles_n; ++column) {
        Work work = {first_block(s, place.rank_k), first_block(s, place.rank_k + 1)};
        work.n = (column * s.cluster_n + place.rank_n) * s.tile_n;
        work.batch = -1;
        take_runs(s, place, warp, work, row, end, take);
      }
    }
  }
}

}  // namespace octile::tuned
