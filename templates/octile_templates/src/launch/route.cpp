#include "launch/route.hpp"

#include "problem/checks.hpp"

namespace octile::route {
namespace {

// Every sorting CTA counts all ids, so more CTAs shorten only the ranking of their own choices.
constexpr int kChoicesPerSorter = 512, kMostSorters = 64;
constexpr int kMostScatteredChoices = 4096;  // of one CTA, whose rows it keeps in shared memory
constexpr int kFewChoices = 2048;
constexpr int kPaddingRowsPerThread = 4;
constexpr int kPrefetchers = 32;
constexpr int kActivateCtasPerSm = 4;

int sorters_for(int choices) {
  return clamp(ceil_div<int64_t>(choices, kChoicesPerSorter), int64_t{1}, int64_t{kMostSorters});
}

}  // namespace

void launch_route(RouteParams p, int tokens, const Queue& queue) {
  const int threads = larger(p.choices.count, p.padded_rows) <= kFewChoices ? 256 : kMostThreads;
  const int fillers = smaller(p.padded_rows / (threads * kPaddingRowsPerThread), queue.sm_count);
  const int ctas = larger(sorters_for(p.choices.count), fillers);
  p.sorter_tokens = ceil_div<int64_t>(tokens, ctas);
  const int shared_bytes = sorter_bytes(p.choices.experts) + p.choices.experts * sizeof(bool);
  queue.launch(kRouteKernel, ctas, threads, shared_bytes, p);
}

void launch_permute(PermuteParams p, bool casts, const Queue& queue) {
  const int top_k = p.choices.top_k.value;
  const int threads = p.scatters && p.choices.count > kFewChoices ? kMostThreads : kMostThreads / 2;
  p.sorter_tokens = ceil_div(p.tokens, p.scatters ? queue.sm_count : sorters_for(p.choices.count));
  if (p.scatters) p.sorter_tokens = smaller(p.sorter_tokens, kMostScatteredChoices / top_k);
  p.sorters = ceil_div(p.tokens, p.sorter_tokens);
  p.casters = casts && !p.scatters ? ceil_div<int64_t>(p.tokens * p.x.runs.value, 2 * threads) : 0;
  const int ctas = p.sorters + p.casters + (p.prefetch.choices > 0 ? kPrefetchers : 0);
  const int shared_bytes =
      sorter_bytes(p.choices.experts) + (p.scatters ? p.sorter_tokens * top_k * sizeof(int) : 0);
  queue.launch(kPermuteKernel, ctas, threads, shared_bytes, p);
}

void launch_activate(const ActivateParams& p, int most_rows, const Queue& queue) {
  const int needed = ceil_div<int64_t>(most_rows * p.gate_up.runs.value, kActivateThreads);
  const int ctas = smaller(needed, kActivateCtasPerSm * queue.sm_count);
  queue.launch(kActivateKernel, ctas, kActivateThreads, 0, p);
}

void launch_combine(CombineParams p, int y_dtype, int tokens, const Queue& queue) {
  p.whole_runs = p.cols % kCombineRun == 0 && p.y_row_stride % 16 == 0 && is_aligned(p.y, 16);
  p.slabs = Divisor::of(ceil_div(p.cols, 32 * kCombineRun));
  p.warps = tokens * p.slabs.value;
  const int ctas = ceil_div(p.warps, kCombineThreads / 32);
  queue.launch(kCombineKernels[y_dtype], ctas, kCombineThreads, 0, p);
}

}  // namespace octile::route
