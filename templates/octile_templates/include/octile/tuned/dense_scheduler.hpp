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
  // This cluster's share of the streamed K blocks. The host keeps the products below 2^32.
  const unsigned streamed = s.streamed_tiles * s.k_blocks;
  unsigned begin = 0, end = 0;
  if (place.cluster < s.streaming_clusters) {
    begin = place.cluster * streamed / s.streaming_clusters;
    end = (place.cluster + 1) * streamed / s.streaming_clusters;
  }
  for (int next = place.cluster; next < s.whole_tiles || begin < end; next += s.clusters) {
    unsigned tile = next;
    int k_begin = 0, k_end = s.k_blocks, peers = 0;
    if (next >= s.whole_tiles) {
      // The share is walked backwards: a cluster hands its partial sum up before it waits for any,
      // and waits only for lower clusters. So it ends even if the grid isn't resident at once.
      tile = (end - 1) / s.k_blocks;
      const unsigned first = tile * s.k_blocks;
      const int first_cluster = ((first + 1) * s.streaming_clusters - 1) / streamed;
      k_begin = larger(begin, first) - first;
      k_end = end - first;
      peers = k_end < s.k_blocks ? kWritesPartial : place.cluster - first_cluster;
      end = first;
      tile += s.whole_tiles;
    } else if (s.cluster_k > 1) {
      k_begin = s.splits.divide(place.rank_k * s.k_blocks);
      k_end = s.splits.divide((place.rank_k + 1) * s.k_blocks);
    }
    Work work = dense_tile(s, place, tile);
    work.k_begin = k_begin;
    work.k_end = k_end;
    work.peers = peers;
    take(work);
  }
}

}  // namespace octile::tuned
