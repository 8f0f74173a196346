// The work of one CTA in a dense or batched problem, under the three schedules.
#pragma once

#include "octile/tuned/schedule.hpp"

namespace octile::tuned {

OCTILE_HOST_DEVICE Work dense_tile(const Schedule& s, const Place& place, unsigned index) {
  const unsigned batch = s.matrix_tiles.divide(index);
  index -= batch * s.matrix_tiles.value;
  const unsigned band = s.band_tiles.divide(index);
  index -= band * s.band_tiles.value;
  const Divisor width =
      (band + 1) * s.band_tiles.value > s.matrix_tiles.value ? s.last_band : s.band;
  const unsigned along = width.divide(index);
  return tile_at(s, place, batch, 0, s.m, along, band * s.band.value + index - along * width.value);
}

// Calls `take(work)` for each piece.
template <class Take>
OCTILE_HOST_DEVICE void walk_dense(const Schedule& s, const Place& place, Take&& take) {
  int tile = place.cluster, last = s.whole_tiles, step = s.clusters;
  if (s.run_tiles > 0) {
    tile = place.cluster * s.run_tiles + smaller(place.cluster, s.longer_runs);
    last = tile + s.run_tiles + (place.cluster < s.longer_runs);
    step = 1;
  }
  for (; tile < last; tile += step) {
    Work work = dense_tile(s, place, tile);
    work.k_begin = first_block(s, place.rank_k);
    work.k_end = first_block(s, place.rank_k + 1);
    take(work);
  }
  if (place.cluster >= s.streaming_clusters) return;

  // This cluster's share of the streamed K blocks. The host keeps the products below 2^32.
  const unsigned streamed = s.streamed_tiles * s.k_blocks;
  const unsigned begin = place.cluster * streamed / s.streaming_clusters;
  // The share is walked backwards: a cluster hands its partial sum up before it waits for any, and
  // waits only for lower clusters. So it ends even if the grid isn't resident at once.
  for (unsigned end = (place.cluster + 1) * streamed / s.streaming_clusters; begin < end;) {
    const unsigned index = (end - 1) / s.k_blocks, first = index * s.k_blocks;
    const int first_cluster = ((first + 1) * s.streaming_clusters - 1) / streamed;
    Work work = dense_tile(s, place, s.whole_tiles + index);
    work.k_begin = larger(begin, first) - first;
    work.k_end = end - first;
    work.peers = work.k_end < s.k_blocks ? kWritesPartial : place.cluster - first_cluster;
    take(work);
    end = first;
  }
}

}  // namespace octile::tuned
