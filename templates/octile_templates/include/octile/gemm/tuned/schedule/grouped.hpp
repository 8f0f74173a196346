// The work of one CTA in a grouped problem. A warp reads the routing 32 entries at a time, so there
// is no table and no limit on groups.
//
// `Warp` has lane(), shuffle(value, lane), ballot(condition), first_lane(mask), load(address),
// draw(schedule), which increments its tile counter, and wait_for_routing(schedule), before which
// loads may give anything. That returns the lane's true entry of the first 32.
#pragma once

#include "octile/gemm/tuned/schedule/schedule.hpp"

namespace octile::tuned {

// The rows of one group, or its K blocks if the problem is K-grouped.
struct Segment {
  int group, begin, end;
};

// One lane's entry of the routing: a group, and its end or its count. For an aligned block of
// indices, `extent` estimates the valid rows from every 16th index.
struct Entry {
  int group, extent;

  OCTILE_HOST_DEVICE bool operator!=(const Entry& other) const {
    return group != other.group || extent != other.extent;
  }
};

constexpr int kSampledRows = 16, kLargestIndexBlock = 128;

template <class Warp>
OCTILE_HOST_DEVICE Entry read_entry(const Schedule& s, Warp& warp, int index) {
  if (index >= s.segments) return {s.batch, 0};
  if (s.layout != OCTILE_INDICES) {
    return {s.group_ids ? warp.load(s.group_ids + index) : index, warp.load(s.groups + index)};
  }
  const int32_t* block = s.groups + index * s.alignment;
  const int rows = smaller(s.alignment, s.m - index * s.alignment);
  Entry entry = {warp.load(block), kSampledRows};
  for (int row = kSampledRows; row < kLargestIndexBlock; row += kSampledRows) {
    if ((row < rows ? warp.load(block + row) : -1) >= 0) entry.extent = row + kSampledRows;
  }
  // The first row may have been dropped from its group.
  if (rows > 1 && (entry.group < 0 || entry.group >= s.batch)) entry.group = warp.load(block + 1);
  return entry;
}

template <class Warp, class Combine>
OCTILE_HOST_DEVICE int inclusive_scan(Warp& warp, int value, Combine combine) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = warp.shuffle(value, warp.lane() - distance);
    if (warp.lane() >= distance) value = combine(value, below);
  }
  return value;
}

// A running maximum keeps groups from overlapping, whatever `ends` holds. `reached` carries it
// between calls.
template <class Warp>
OCTILE_HOST_DEVICE Segment segment_from_ends(const Schedule& s, Warp& warp, int group, int end,
                                             int& reached) {
  const bool along_k = s.layout == OCTILE_K_GROUPED;
  end = clamp(end, 0, along_k ? s.k : s.m);
  if (along_k) end = end == s.k ? s.k_blocks : end / kBlockK;
  end = inclusive_scan(warp, larger(end, reached), [](int a, int b) { return larger(a, b); });
  const int below = warp.shuffle(end, warp.lane() - 1);
  const int previous = warp.lane() == 0 ? reached : below;
  reached = warp.shuffle(end, 31);
  return {group, s.alignment == 1 ? previous : round_up(previous, s.alignment), end};
}

// The lane at the head of a run of aligned blocks with one index gets the whole run. The last run
// may go on past these 32 blocks, so it is left for the next `step`, unless it is the only one.
template <class Warp>
OCTILE_HOST_DEVICE Segment segment_from_indices(const Schedule& s, Warp& warp, int block,
                                                const Entry& entry, int& step) {
  const int group = entry.group, below = warp.shuffle(group, warp.lane() - 1);
  const bool is_head = warp.lane() == 0 || group != below;
  const unsigned heads_above = warp.ballot(is_head) >> warp.lane() >> 1;
  const int last_head = warp.first_lane(warp.ballot(heads_above == 0));
  if (last_head > 0 && block - warp.lane() + 32 < s.segments) step = last_head;
  const int further = heads_above ? warp.first_lane(heads_above) : 31 - warp.lane();
  const int reach = warp.shuffle(entry.extent, warp.lane() + further);
  if (!is_head || warp.lane() == step || group < 0 || group >= s.batch) return {group, 0, 0};
  return {group, block * s.alignment, smaller((block + further) * s.alignment + reach, s.m)};
}

template <class Warp>
OCTILE_HOST_DEVICE Segment segment_from(const Schedule& s, Warp& warp, int index,
                                        const Entry& entry, int& reached, int& step) {
  if (s.layout == OCTILE_INDICES) return segment_from_indices(s, warp, index, entry, step);
  if (s.layout == OCTILE_MASKED) return {entry.group, 0, clamp(entry.extent, 0, s.m)};
  return segment_from_ends(s, warp, entry.group, entry.extent, reached);
}

// Padding inside a group can make `extent` too short. So the CTA with the last tile of a column
// reads the rest of the block's indices, and also takes those rows if any is valid.
template <class Warp, class Take>
OCTILE_HOST_DEVICE void take_unsampled_rows(const Schedule& s, const Place& place, Warp& warp,
                                            Work work, int end, Take&& take) {
  const int height = s.tile_m * s.cluster_m, offset = place.rank_m * s.tile_m;
  const int limit = smaller((end + s.alignment - 1) & -s.alignment, s.m);
  if (work.m - offset + height < end || end == limit) return;
  int all = -1;
  for (int row = 0; row < kLargestIndexBlock; row += 32) {
    all &= warp.load(s.groups + smaller(end + row + warp.lane(), limit - 1));
  }
  if (!warp.ballot(all >= 0)) return;
  for (work.m = end + offset; work.m - offset < limit; work.m += height) {
    work.rows = clamp(limit - work.m, 0, s.tile_m);
    take(work);
  }
}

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
template <class Warp, class Take>
OCTILE_HOST_DEVICE void walk_groups(const Schedule& s, const Place& place, Warp& warp,
                                    Take&& take) {
  const bool along_k = s.layout == OCTILE_K_GROUPED;
  int next = place.cluster;  // counted from the first tile of the current 32 segments
  int turn = place.cluster;
  int first = 0, reached = 0;
  for (bool speculating = !s.routing_is_ready; first < s.segments; speculating = false) {
    const Entry entry = read_entry(s, warp, first + warp.lane());
    int step = 32;
    const Segment mine = segment_from(s, warp, first + warp.lane(), entry, reached, step);
    int tiles_m = ceil_div<unsigned>(larger(mine.end - mine.begin, 0), s.tile_m * s.cluster_m);
    if (along_k) tiles_m = mine.group < s.batch ? s.tiles_m : 0;
    const int tiles_end =
        inclusive_scan(warp, tiles_m * s.tiles_n, [](int a, int b) { return a + b; });
    const int total = warp.shuffle(tiles_end, 31);
    for (;; next += step_to_next_tile(s, warp, turn)) {
      Work work = {};
      int end = 0;
      if (next < total) {
        const int owner = warp.first_lane(warp.ballot(tiles_end > next));
        const int begin = warp.shuffle(mine.begin, owner);
        const int height = warp.shuffle(tiles_m, owner);
        const int index = next - warp.shuffle(tiles_end, owner) + height * s.tiles_n;
        const int group = warp.shuffle(mine.group, owner);
        end = warp.shuffle(mine.end, owner);
        work =
            group_tile(s, place, {group, along_k ? 0 : begin, along_k ? s.m : end}, height, index);
        if (along_k) work.k_begin = begin, work.k_end = end;
      }
      if (speculating) {
        speculating = false;
        if (warp.ballot(warp.wait_for_routing(s) != entry)) {
          reached = 0;
          break;
        }
      }
      if (next >= total) {
        next -= total;
        first += step;
        break;
      }
      take(work);
      if (s.layout == OCTILE_INDICES) take_unsampled_rows(s, place, warp, work, end, take);
    }
  }
}

}  // namespace octile::tuned
