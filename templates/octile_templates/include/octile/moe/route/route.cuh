// The kernel behind octile_route: the sort, written out in any grouped layout.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/moe/route/sort.cuh"

namespace octile::route {

// Returns the token's first choice of the same expert.
OCTILE_DEVICE int first_occurrence(const Choices& c, int choice, int expert) {
  int first = c.top_k.divide(choice) * c.top_k.value;
  while (first < choice && expert_of(c, first) != expert) ++first;
  return first;
}

// Marks the rows that no choice takes. All CTAs share this job.
OCTILE_DEVICE void fill_padding(const RouteParams& p, const Sorter& sorter) {
  for (unsigned row = blockIdx.x * blockDim.x + threadIdx.x; row < p.padded_rows;
       row += gridDim.x * blockDim.x) {
    int expert = 0;  // the last that starts at or before the row
    for (int step = OCTILE_MOST_EXPERTS / 2; step > 0; step /= 2) {
      if (expert + step < p.choices.experts && sorter.starts[expert + step] <= row) expert += step;
    }
    if (row - sorter.starts[expert] < sorter.counts[expert]) continue;
    p.row_tokens[row] = 0;
    if (p.layout == OCTILE_INDICES) p.groups[row] = -1;
  }
}

__global__ void __launch_bounds__(kMostThreads)
    route_kernel(const __grid_constant__ RouteParams p) {
  extern __shared__ int counters[];
  const Choices& c = p.choices;
  const Sorter sorter(c, p.sorter_tokens, counters);
  bool* overflows = reinterpret_cast<bool*>(sorter.end_of_memory());
  sorter.clear();
  wait_for_previous_kernel();
  release_next_kernel();
  sorter.count([](int, int expert) { return expert; });

  bool shares = false;
  if (p.shares_repeats) {
    for (int expert = threadIdx.x; expert < c.experts; expert += blockDim.x) {
      shares |= overflows[expert] = sorter.counts[expert] + sorter.ranks[expert] > p.capacity;
    }
    shares = __syncthreads_or(shares);
  }
  // Returns the choice whose row this choice uses: itself, unless it repeats an overflowing expert.
  const auto holder = [&](int choice, int expert) {
    return shares && expert >= 0 && overflows[expert] ? first_occurrence(c, choice, expert)
                                                      : choice;
  };
  const auto without_repeats = [&](int choice, int expert) {
    return holder(choice, expert) == choice ? expert : -1;
  };
  if (shares) {
    sorter.clear();
    sorter.count(without_repeats);
  }

  const bool masked = p.layout == OCTILE_MASKED;
  sorter.place([&](int count) { return masked ? p.capacity : round_up(count, p.alignment); },
               [&](int expert, const Prefix& before, int count) {
                 if (blockIdx.x > 0 || p.layout == OCTILE_INDICES) return;
                 p.groups[expert] = masked ? smaller(count, p.capacity) : before.rows + count;
               });
  sorter.rank(without_repeats, [&](int choice, int expert, int rank) {
    const int row =
        expert < 0 || (masked && rank >= p.capacity) ? -1 : sorter.starts[expert] + rank;
    p.rows[choice] = row;
    if (row < 0) return;
    p.row_tokens[row] = c.top_k.divide(choice);
    if (p.layout == OCTILE_INDICES) p.groups[row] = expert;
  });
  for (unsigned choice = sorter.begin + threadIdx.x; shares && choice < sorter.end;
       choice += blockDim.x) {
    const int first = holder(choice, expert_of(c, choice));
    if (first != choice) p.rows[choice] = p.rows[first];
  }
  fill_padding(p, sorter);
}

}  // namespace octile::route
