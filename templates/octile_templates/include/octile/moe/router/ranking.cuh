// One warp's search for the best of a token's experts, in shared memory. Whole warps call these.
#pragma once

#include "octile/moe/router/scores.cuh"

namespace octile::router {

// Clears the keys outside the best groups. `group_keys` is scratch.
OCTILE_DEVICE void keep_best_groups(const ChooseParams& p, uint32_t* keys, uint32_t* group_keys) {
  const int size = p.group_size.value, lanes = 1 << p.group_shift,
            member = lane_index() & (lanes - 1);
  const int own = lane_index() >> p.group_shift, at_once = 32 >> p.group_shift;
  for (int first = 0; first < p.groups; first += at_once) {
    const int group = first + own;
    BestTwo two;
#pragma unroll 4
    for (int i = member; i < (group < p.groups ? size : 0); i += lanes)
      two.see(keys[group * size + i]);
    for (int distance = 1; distance < lanes; distance *= 2) {
      const uint32_t best = __shfl_xor_sync(kAllLanes, two.best, distance);
      two.see(__shfl_xor_sync(kAllLanes, two.second, distance));
      two.see(best);
    }
    if (group < p.groups && member == 0) group_keys[group] = two.group_key(p);
  }
  __syncwarp();
  for (int group = own; group < p.groups; group += at_once) {
    if (rank_of(group_keys, p.groups, group) < p.top_groups) continue;
#pragma unroll 4
    for (int i = member; i < size; i += lanes) keys[group * size + i] = 0;
  }
  __syncwarp();
}

// A key above 0 that at least k keys reach, and usually few more.
OCTILE_DEVICE uint32_t lower_bound(const uint32_t* keys, int count, int k) {
  uint32_t bound = 0;
  if (OCTILE_UNLIKELY(k > 32)) {  // the k-th largest, bit by bit
#pragma unroll 1
    for (uint32_t bit = 0x80000000; bit; bit /= 2) {
      int reached = 0;
#pragma unroll 1
      for (int i = lane_index(); i < count; i += 32) reached += keys[i] >= (bound | bit);
      if (__reduce_add_sync(kAllLanes, reached) >= k) bound |= bit;
    }
    return bound;
  }
  // The k-th largest of the lanes' largest.
  uint32_t own = 0;
#pragma unroll 4
  for (int i = lane_index(); i < count; i += 32) own = max(own, keys[i]);
#pragma unroll 1
  for (int reached = 0; reached < k;) {
    bound = __reduce_max_sync(kAllLanes, own);
    reached += __popc(__ballot_sync(kAllLanes, own == bound));
    if (own == bound) own = 0;
  }
  return max(bound, 1u);
}

// Moves the keys above the bound, and the first k that equal it, to the front in their order.
// `ids` gets their former places. Returns their number.
OCTILE_DEVICE int keep_candidates(uint32_t* keys, uint32_t* ids, int count, int k, uint32_t bound) {
  constexpr int kBatch = 4;
  const uint32_t earlier_lanes = (1u << lane_index()) - 1;
  int above = 0, equal = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 32 * kBatch) {
    uint32_t batch[kBatch];
#pragma unroll
    for (int i = 0, id = first + lane_index(); i < kBatch; ++i, id += 32) {
      batch[i] = id < count ? keys[id] : 0;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0, id = first + lane_index(); i < kBatch; ++i, id += 32) {
      const uint32_t are_above = __ballot_sync(kAllLanes, batch[i] > bound);
      const uint32_t are_equal = __ballot_sync(kAllLanes, batch[i] == bound);
      const int equal_before = equal + __popc(are_equal & earlier_lanes);
      const int place = above + __popc(are_above & earlier_lanes) + smaller(equal_before, k);
      if (batch[i] > bound - (equal_before < k)) keys[place] = batch[i], ids[place] = id;
      above += __popc(are_above), equal += __popc(are_equal);
    }
  }
  __syncwarp();
  return above + smaller(equal, k);
}

// Lists the places of the k best keys in `chosen`, best first. It overwrites `keys` and `scratch`.
OCTILE_DEVICE void list_best(uint32_t* keys, uint32_t* scratch, int count, int k,
                             uint32_t* chosen) {
  const int candidates = keep_candidates(keys, scratch, count, k, lower_bound(keys, count, k));
#pragma unroll 1
  for (int i = lane_index(); i < candidates; i += 32) {
    const int id = scratch[i], rank = rank_of(keys, candidates, i);
    if (rank < k) chosen[rank] = id;
  }
  __syncwarp();
}

}  // namespace octile::router
