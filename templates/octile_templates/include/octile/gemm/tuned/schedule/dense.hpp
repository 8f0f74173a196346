// The work of one CTA in a dense or batched problem, under the three schedules.
#pragma once

#include "octile/gemm/tuned/schedule/schedule.hpp"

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

// The tile at `index`, restricted to this CTA's part of K under split-K.
OCTILE_HOST_DEVICE Work whole_tile(const Schedule& s, const Place& place, unsigned index) {
  Work work = dense_tile(s, place, index);
  work.k_begin = first_block(s, place.rank_k);
  work.k_end = first_block(s, place.rank_k + 1);
  return work;
}

// Calls `take(work)` for each piece of work of this CTA.
template <class Take>
OCTILE_HOST_DEVICE void walk_dense(const Schedule& s, const Place& place, Take&& take) {
  int tile = place.cluster, last = s.whole_tiles, step = s.clusters;
  if (s.run_tiles > 0) {
    tile = place.cluster * s.run_tiles + smaller(place.cluster, s.longer_runs);
    last = tile + s.run_tiles + (place.cluster < s.longer_runs);
    step = 1;
  }
  for (; tile < last; tile += step) take(whole_tile(s, place, tile));
  // An owner waits only for clusters with lower indices, which never wait. So the launch ends even
  // if the whole grid isn't resident at once.
  const int owned = place.cluster - s.helpers, parts = s.parts.value;
  if (owned >= s.streamed_tiles) return;
  if (owned >= 0) {
    Work work = dense_tile(s, place, s.whole_tiles + owned);
    work.k_end = owner_blocks(s);
    work.peers = parts;
    work.slot = owned * parts;
    return take(work);
  }
  for (int slot = place.cluster; slot < partial_tiles(s); slot += s.helpers) {
    const int helped = s.parts.divide(slot);
    Work work = dense_tile(s, place, s.whole_tiles + helped);
    work.k_begin = owner_blocks(s) + (slot - helped * parts) * s.part_blocks;
    work.k_end = work.k_begin + s.part_blocks;
    work.peers = kWritesPartial;
    work.slot = slot;
    take(work);
  }
}

}  // namespace octile::tuned
