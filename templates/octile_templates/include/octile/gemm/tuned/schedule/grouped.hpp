// The work of one CTA in a grouped problem. A warp reads the routing 32 entries at a time, so there
// is no table and no limit on groups.
//
// `Warp` has lane(), shuffle(value, lane), ballot(condition) and first_lane(mask); load(address),
// load_cached(address) and prefetch(address); draw(schedule), which increments its tile counter;
// and wait_for_routing(schedule), which returns the lane's true entry of the first 32. Loads before
// that wait may give anything.
#pragma once

#include "octile/gemm/tuned/schedule/indices.hpp"

namespace octile::tuned {

// The tile at `index` in the raster of a group that is `tiles_m` high.
OCTILE_HOST_DEVICE Work group_tile(const Schedule& s, const Place& place, const Segment& rows,
                                   unsigned tiles_m, unsigned index) {
  const unsigned length = s.along_m ? tiles_m : s.tiles_n;
  const unsigned breadth = s.along_m ? s.tiles_n : tiles_m;
  const unsigned first = breadth <= s.band.value ? 0 : s.band.divide(index / length) * s.band.value;
  const unsigned width = smaller(s.band.value, breadth - first);
  index -= first * length;
  Work work =
      tile_at(s, place, rows.group, rows.begin, rows.end, index / width, first + index % width);
  work.k_begin = first_block(s, place.rank_k);
  work.k_end = first_block(s, place.rank_k + 1);
  return work;
}

// Takes a tile over the columns of K from `begin` to `end`. If the last K block holds columns of
// the next group, it goes ahead of the others: math warps can only zero columns before their K
// loop.
template <class Take>
OCTILE_HOST_DEVICE void take_columns(const Schedule& s, Work work, unsigned begin, unsigned end,
                                     Take&& take) {
  const int first = begin / kBlockK;
  int trailing = end == unsigned(s.k) ? 0 : -end % kBlockK << 8;  // TMA zeroes those past K itself
  work.k_end = begin == end ? first : ceil_div(end, kBlockK);
  if (trailing && work.k_end - first > 1) {
    work.k_begin = work.k_end - 1;
    work.ragged = {trailing | Ragged::kContinues};
    take(work);
    --work.k_end, trailing = 0;
  }
  work.k_begin = first;
  work.ragged = {begin == end ? 0 : int(begin % kBlockK) | trailing};
  take(work);
}

// Returns the distance to the cluster's next tile. `turn` is its last tile if tiles come from the
// counter, or else its position in the wave. That position rotates, since a fixed one would give
// some clusters all of the groups' short last tiles. It rotates backwards, so that a partial last
// wave doesn't fall to the clusters that started last.
template <class Warp>
OCTILE_HOST_DEVICE int step_to_next_tile(const Schedule& s, Warp& warp, int& turn) {
  const int last = turn;
  if (s.tile_counter) {
    turn = s.clusters + warp.draw(s);
    return turn - last;
  }
  turn = (last == 0 ? s.clusters : last) - 1;
  return s.clusters + turn - last;
}

// Calls `take(work)` on all lanes for each piece. The first is computed speculatively, while the
// previous kernel may still write the routing, and is kept if a second read gives the same values.
template <bool kIndexed, class Warp, class Take>
OCTILE_HOST_DEVICE void walk_segments(const Schedule& s, const Place& place, Warp& warp,
                                      Take&& take) {
  const bool along_k = !kIndexed && s.layout == OCTILE_K_GROUPED;
  int next = place.cluster;  // counted from the first tile of the current 32 segments
  int turn = place.cluster;
  int first = 0, reached = 0;
  for (bool speculating = !s.routing_is_ready; first < s.segments; speculating = false) {
    const Entry entry = read_entry(s, warp, first + warp.lane());
    int step = 32;
    const Segment mine = kIndexed ? segment_from_indices(s, warp, first + warp.lane(), entry, step)
                         : s.layout == OCTILE_MASKED
                             ? Segment{entry.group, 0, clamp(entry.extent, 0, s.m)}
                             : segment_from_ends(s, warp, entry.group, entry.extent, reached);
    first += step;
    int tiles_m = ceil_div<unsigned>(larger(mine.end - mine.begin, 0), s.tile_m * s.cluster_m);
    if (along_k) tiles_m = mine.group < s.batch ? s.tiles_m : 0;
    const int tiles_end =
        inclusive_scan(warp, tiles_m * s.tiles_n, [](int a, int b) { return a + b; });
    const int total = warp.shuffle(tiles_end, 31);
    const auto must_restart = [&] {
      if (!speculating) return false;
      speculating = false;
      if (!warp.ballot(warp.wait_for_routing(s) != entry)) return false;
      first = reached = 0;
      return true;
    };
    // Cutting tiles by their indices needs the registers that `entry` would hold until later.
    if (kIndexed && must_restart()) continue;
    for (;; next += step_to_next_tile(s, warp, turn)) {
      Work work = {};
      int begin = 0, end = 0;
      if (next < total) {
        const int owner = warp.first_lane(warp.ballot(tiles_end > next));
        begin = warp.shuffle(mine.begin, owner);
        const int height = warp.shuffle(tiles_m, owner);
        const int index = next - warp.shuffle(tiles_end, owner) + height * s.tiles_n;
        const int group = warp.shuffle(mine.group, owner);
        end = warp.shuffle(mine.end, owner);
        work =
            group_tile(s, place, {group, along_k ? 0 : begin, along_k ? s.m : end}, height, index);
      }
      if (!kIndexed && must_restart()) break;
      if (next >= total) {
        next -= total;
        break;
      }
      if (kIndexed) {
        take_indexed_tile(s, place, warp, work, end, take);
      } else if (along_k) {
        take_columns(s, work, begin, end, take);
      } else {
        take(work);
      }
    }
  }
}

// Indices have a walk of their own, so that each of the two fits the scheduler's registers.
template <class Warp, class Take>
OCTILE_HOST_DEVICE void walk_groups(const Schedule& s, const Place& place, Warp& warp,
                                    Take&& take) {
  if (s.layout != OCTILE_INDICES) return walk_segments<false>(s, place, warp, take);
  walk_segments<true>(s, place, warp, take);
  take_skipped_rows(s, place, warp, take);
}

}  // namespace octile::tuned
