// The work of one CTA in a grouped problem. A warp reads the routing 32 entries at a time, so there
// is no table and no limit on groups.
//
// `Warp` has lane(), shuffle(value, lane), ballot(condition), first_lane(mask) and load(address).
#pragma once

#include "octile/tuned/schedule.hpp"

namespace octile::tuned {

// Rows of one group; K blocks if the problem is K-grouped.
struct Segment {
  int group, begin, end;
};

template <class Warp, class Combine>
OCTILE_HOST_DEVICE int inclusive_scan(Warp& warp, int value, Combine combine) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = warp.shuffle(value, warp.lane() - distance);
    if (warp.lane() >= distance) value = combine(value, below);
  }
  return value;
}

// A running maximum keeps groups apart whatever `ends` holds. `reached` carries it between calls.
template <class Warp>
OCTILE_HOST_DEVICE Segment segment_from_ends(const Schedule& s, Warp& warp, int group,
                                             int& reached) {
  const bool along_k = s.layout == OCTILE_K_GROUPED;
  int end = group < s.batch ? clamp(warp.load(s.groups + group), 0, along_k ? s.k : s.m) : 0;
  if (along_k) end = end == s.k ? s.k_blocks : end / kBlockK;
  end = inclusive_scan(warp, larger(end, reached), [](int a, int b) { return larger(a, b); });
  const int below = warp.shuffle(end, warp.lane() - 1);
  const int previous = warp.lane() == 0 ? reached : below;
  reached = warp.shuffle(end, 31);
  return {group, s.alignment == 1 ? previous : round_up(previous, s.alignment), end};
}

// The lane at the head of a run of aligned blocks with one index gets the whole run.
template <class Warp>
OCTILE_HOST_DEVICE Segment segment_from_indices(const Schedule& s, Warp& warp, int block) {
  const int begin = block * s.alignment;
  const int group = block < s.segments ? warp.load(s.groups + begin) : -1;
  const int below = warp.shuffle(group, warp.lane() - 1);
  const bool is_head = warp.lane() == 0 || group != below;
  const unsigned heads_above = warp.ballot(is_head) >> warp.lane() >> 1;
  if (!is_head || group < 0 || group >= s.batch) return {group, 0, 0};
  const int blocks = heads_above ? warp.first_lane(heads_above) + 1 : 32 - warp.lane();
  int end = smaller(begin + blocks * s.alignment, s.m);
  constexpr int kLoadsInFlight = 8;
  for (int padding = s.trim_padding ? kLoadsInFlight : 0; padding == kLoadsInFlight;) {
    for (int i = kLoadsInFlight - 1; i >= 0; --i) {
      const int row = larger(end - 1 - i, begin);
      if (warp.load(s.groups + row) == group || row == begin) padding = i;
    }
    end -= padding;
  }
  return {group, begin, end};
}

template <class Warp>
OCTILE_HOST_DEVICE Segment read_segment(const Schedule& s, Warp& warp, int index, int& reached) {
  if (s.layout == OCTILE_INDICES) return segment_from_indices(s, warp, index);
  if (s.layout != OCTILE_MASKED) return segment_from_ends(s, warp, index, reached);
  return {index, 0, index < s.batch ? clamp(warp.load(s.groups + index), 0, s.m) : 0};
}

// The tile at `index` in the raster of a group that is `tiles_m` high.
OCTILE_HOST_DEVICE Work group_tile(const Schedule& s, const Place& place, const Segment& rows,
                                   unsigned tiles_m, unsigned index) {
  const unsigned length = s.along_m ? tiles_m : s.tiles_n;
  const unsigned breadth = s.along_m ? s.tiles_n : tiles_m;
  const unsigned first = breadth <= s.band.value ? 0 : s.band.divide(index / length) * s.band.value;
  const unsigned width = smaller(s.band.value, breadth - first);
  index -= first * length;
  return tile_at(s, place, rows.group, rows.begin, rows.end, index / width, first + index % width);
}

// Calls `take(work)` on all lanes for each piece, until it returns false.
template <class Warp, class Take>
OCTILE_HOST_DEVICE void walk_groups(const Schedule& s, const Place& place, Warp& warp,
                                    Take&& take) {
  const bool along_k = s.layout == OCTILE_K_GROUPED;
  int next = place.cluster;  // counted from the first tile of the current 32 segments
  int reached = 0;
  for (int first = 0; first < s.segments; first += 32) {
    const Segment mine = read_segment(s, warp, first + warp.lane(), reached);
    int tiles_m = ceil_div<unsigned>(larger(mine.end - mine.begin, 0), s.tile_m * s.cluster_m);
    if (along_k) tiles_m = mine.group < s.batch ? s.tiles_m : 0;
    const int tiles_end =
        inclusive_scan(warp, tiles_m * s.tiles_n, [](int a, int b) { return a + b; });
    const int total = warp.shuffle(tiles_end, 31);
    for (; next < total; next += s.clusters) {
      const int owner = warp.first_lane(warp.ballot(tiles_end > next));
      const int begin = warp.shuffle(mine.begin, owner);
      const int end = warp.shuffle(mine.end, owner);
      const int height = warp.shuffle(tiles_m, owner);
      const int index = next - warp.shuffle(tiles_end, owner) + height * s.tiles_n;
      const int group = warp.shuffle(mine.group, owner);
      Work work =
          group_tile(s, place, {group, along_k ? 0 : begin, along_k ? s.m : end}, height, index);
      if (along_k) {
        work.k_begin = begin;
        work.k_end = end;
      }
      if (!take(work)) return;
    }
    next -= total;
  }
}

}  // namespace octile::tuned
