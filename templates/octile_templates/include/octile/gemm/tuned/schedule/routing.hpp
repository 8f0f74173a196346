// Reads a grouped problem's routing into segments, one for each lane. grouped.hpp describes `Warp`.
#pragma once

#include "octile/gemm/tuned/schedule/schedule.hpp"

namespace octile::tuned {

// The rows of one group, or its columns if the problem is K-grouped.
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

OCTILE_HOST_DEVICE bool is_group(const Schedule& s, int index) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(s.batch);
}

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
  if (rows > 1 && !is_group(s, entry.group)) entry.group = warp.load(block + 1);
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
  end = clamp(end, 0, s.layout == OCTILE_K_GROUPED ? s.k : s.m);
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
  // A block that ends in padding ends its run, so a segment holds exactly its blocks' extents.
  const bool follows_padding = warp.shuffle(entry.extent, warp.lane() - 1) < s.alignment;
  const bool is_head = warp.lane() == 0 || group != below || follows_padding;
  const unsigned heads_above = warp.ballot(is_head) >> warp.lane() >> 1;
  const int last_head = warp.first_lane(warp.ballot(heads_above == 0));
  if (last_head > 0 && block - warp.lane() + 32 < s.segments) step = last_head;
  const int further = heads_above ? warp.first_lane(heads_above) : 31 - warp.lane();
  const int reach = warp.shuffle(entry.extent, warp.lane() + further);
  if (!is_head || warp.lane() == step || !is_group(s, group)) return {group, 0, 0};
  return {group, block * s.alignment, smaller((block + further) * s.alignment + reach, s.m)};
}

}  // namespace octile::tuned
