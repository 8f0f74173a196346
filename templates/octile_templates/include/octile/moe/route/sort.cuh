// A stable counting sort of choices by expert, in one launch and with no exchange between CTAs:
// every CTA counts all choices, and then ranks only its own.
#pragma once

#include <type_traits>

#include "octile/common/warp.cuh"
#include "octile/moe/route/params.hpp"

namespace octile::route {

OCTILE_DEVICE int64_t id_of(const Choices& c, int choice) {
  return c.wide ? static_cast<const int64_t*>(c.ids)[choice]
                : static_cast<const int32_t*>(c.ids)[choice];
}

// The expert that an id stands for on this rank, or -1.
OCTILE_DEVICE int expert_for(const Choices& c, int64_t id) {
  if (static_cast<uint64_t>(id) >= c.all_experts) return -1;
  const int expert = c.expert_map ? c.expert_map[id] : id;
  return expert >= 0 && expert < c.experts ? expert : -1;
}

OCTILE_DEVICE int expert_of(const Choices& c, int choice) {
  return expert_for(c, id_of(c, choice));
}

// The numbers of rows and groups that precede an expert in the sorted order.
struct Prefix {
  int rows, groups;  // only experts with choices count as groups

  OCTILE_DEVICE void operator+=(const Prefix& other) { rows += other.rows, groups += other.groups; }
};

// Sums `own` over the CTA's earlier threads, and over all of them into `total`.
OCTILE_DEVICE Prefix exclusive_sum(const Prefix& own, Prefix& total) {
  __shared__ Prefix warp_sums[kMostThreads / 32];
  const int lane = lane_index(), warp = threadIdx.x / 32;
  Prefix sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Prefix below = {__shfl_up_sync(kAllLanes, sum.rows, distance),
                          __shfl_up_sync(kAllLanes, sum.groups, distance)};
    if (lane >= distance) sum += below;
  }
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  const auto over_warps = [&](int warps) {
    const Prefix part = lane < warps ? warp_sums[lane] : Prefix{};
    return Prefix{__reduce_add_sync(kAllLanes, part.rows),
                  __reduce_add_sync(kAllLanes, part.groups)};
  };
  total = over_warps(blockDim.x / 32);
  sum += over_warps(warp);
  return {sum.rows - own.rows, sum.groups - own.groups};
}

// The whole CTA calls each step, and each ends with a barrier. `filter(choice, expert)` returns the
// expert, or -1 to leave the choice out.
struct Sorter {
  const Choices& choices;
  int begin, end;  // the CTA's own choices
  int* counts;
  int* ranks;  // for each expert, the rank that the CTA's next choice of it gets
  int* starts;

  OCTILE_DEVICE Sorter(const Choices& choices, int own_tokens, int* memory)
      : choices(choices),
        begin(smaller<int64_t>(int64_t{blockIdx.x} * own_tokens * choices.top_k.value,
                               choices.count)),
        end(begin + smaller<int>(own_tokens * choices.top_k.value, choices.count - begin)),
        counts(memory),
        ranks(counts + choices.experts),
        starts(ranks + choices.experts) {}

  OCTILE_DEVICE int* end_of_memory() const { return starts + choices.experts; }

  OCTILE_DEVICE void clear() const {
    for (int i = threadIdx.x; i < 2 * choices.experts; i += blockDim.x) counts[i] = 0;
    __syncthreads();
  }

  // Counts earlier CTAs' choices in `ranks`, and the others in `counts` until place() adds the two.
  template <class Filter>
  OCTILE_DEVICE void count(Filter filter) const {
    if (choices.wide) {
      count_ids(static_cast<const int64_t*>(choices.ids), filter);
    } else {
      count_ids(static_cast<const int32_t*>(choices.ids), filter);
    }
    __syncthreads();
  }

  // Gives each expert `extent(count)` rows, and calls `visit(expert, prefix, count)` once for each.
  template <class Extent, class Visit>
  OCTILE_DEVICE Prefix place(Extent extent, Visit visit) const {
    const int share = ceil_div<unsigned>(choices.experts, blockDim.x);
    const int first = threadIdx.x * share, last = smaller(first + share, choices.experts);
    Prefix own = {}, total;
    for (int expert = first; expert < last; ++expert) {
      const int count = counts[expert] += ranks[expert];
      own += {extent(count), count > 0};
    }
    Prefix prefix = exclusive_sum(own, total);
    for (int expert = first; expert < last; ++expert) {
      const int count = counts[expert];
      starts[expert] = prefix.rows;
      visit(expert, prefix, count);
      prefix += {extent(count), count > 0};
    }
    __syncthreads();
    return total;
  }

  // Calls `visit(choice, expert, rank)` for each of the CTA's choices; a dropped one's expert is
  // -1.
  template <class Filter, class Visit>
  OCTILE_DEVICE void rank(Filter filter, Visit visit) const {
    for (unsigned first = begin; first < end; first += blockDim.x) {
      const unsigned choice = first + threadIdx.x;
      const int expert = choice < end ? filter(choice, expert_of(choices, choice)) : -1;
      const unsigned alike = __match_any_sync(kAllLanes, expert);
      const int leader = __ffs(alike) - 1;
      // Warps take turns, which keeps the choices in order.
      const int turns = ceil_div(smaller(end - first, blockDim.x), 32);
      int rank = 0;
      for (int turn = 0; turn < turns; ++turn) {
        if (threadIdx.x == 32 * turn + leader && expert >= 0) {
          rank = atomicAdd(ranks + expert, __popc(alike));
        }
        __syncthreads();
      }
      rank = __shfl_sync(kAllLanes, rank, leader) + __popc(alike & ((1u << lane_index()) - 1));
      if (choice < end) visit(choice, expert, rank);
    }
    __syncthreads();
  }

 private:
  // Loads are never conditional, so that all of a batch are in flight together.
  template <class Id, class Filter>
  OCTILE_DEVICE void count_ids(const Id* all_ids, Filter filter) const {
    constexpr int kInFlight = 16;
    const unsigned last = choices.count - 1;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < choices.count; first += kInFlight * blockDim.x) {
      Id ids[kInFlight];
      int experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) ids[i] = all_ids[smaller(first + i * blockDim.x, last)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool valid =
            static_cast<std::make_unsigned_t<Id>>(ids[i]) < unsigned(choices.all_experts);
        experts[i] = valid && first + i * blockDim.x <= last ? ids[i] : -1;
      }
      if (choices.expert_map) {
        int mapped[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) mapped[i] = choices.expert_map[larger(experts[i], 0)];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          experts[i] = experts[i] >= 0 && mapped[i] < choices.experts ? mapped[i] : -1;
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned choice = first + i * blockDim.x;
        const int expert = filter(choice, experts[i]);
        if (expert >= 0) atomicAdd((choice < begin ? ranks : counts) + expert, 1);
      }
    }
  }
};

}  // namespace octile::route
