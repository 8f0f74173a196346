#include "launch/route.hpp"

#include "host/device.hpp"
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

void launch_route(const octile_route_args& args, const RouteProblem& problem, const Queue& queue) {
  RouteParams p = {};
  p.choices = {args.expert_ids,        nullptr,           args.ids_dtype == OCTILE_INT64,
               int(args.experts),      int(args.experts), problem.choices,
               Divisor::of(args.top_k)};
  p.layout = args.layout;
  p.alignment = problem.alignment;
  p.capacity = problem.capacity;
  p.shares_repeats = args.layout == OCTILE_MASKED && args.capacity == 0;
  p.padded_rows = problem.padded_rows;
  p.groups = args.groups;
  p.rows = args.rows;
  p.row_tokens = args.row_tokens;
  const int threads =
      larger(problem.choices, problem.padded_rows) <= kFewChoices ? 256 : kMostThreads;
  const int fillers =
      smaller(problem.padded_rows / (threads * kPaddingRowsPerThread), queue.sm_count);
  const int ctas = larger(sorters_for(problem.choices), fillers);
  p.sorter_tokens = ceil_div(args.tokens, ctas);
  const int shared_bytes = sorter_bytes(args.experts) + args.experts * sizeof(bool);
  launch_kernel(kRouteKernel, {dim3(ctas), threads, shared_bytes, 1, queue.dependent, queue.stream},
                p);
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
  launch_kernel(kPermuteKernel,
                {dim3(ctas), threads, shared_bytes, 1, queue.dependent, queue.stream}, p);
}

void launch_activate(const ActivateParams& p, int most_rows, const Queue& queue) {
  const int needed = ceil_div<int64_t>(most_rows * p.gate_up.runs.value, kActivateThreads);
  const int ctas = smaller(needed, kActivateCtasPerSm * queue.sm_count);
  launch_kernel(kActivateKernel,
                {dim3(ctas), kActivateThreads, 0, 1, queue.dependent, queue.stream}, p);
}

void launch_combine(CombineParams p, int y_dtype, int tokens, const Queue& queue) {
  p.whole_runs = p.cols % kCombineRun == 0 && p.y_row_stride % 16 == 0 && is_aligned(p.y, 16);
  p.slabs = Divisor::of(ceil_div(p.cols, 32 * kCombineRun));
  p.warps = tokens * p.slabs.value;
  const dim3 grid(ceil_div(p.warps, kCombineThreads / 32));
  launch_kernel(kCombineKernels[y_dtype],
                {grid, kCombineThreads, 0, 1, queue.dependent, queue.stream}, p);
}

}  // namespace octile::route
