// The layer's first launch: it sorts the choices and casts each token once. The cast goes to all of
// the token's rows, or to one place from which the first GEMM gathers it. If that GEMM takes the
// tokens uncast, this only sorts.
#pragma once

#include <cfloat>

#include "octile/common/dependent_launch.cuh"
#include "octile/common/ptx.cuh"
#include "octile/moe/route/runs.cuh"
#include "octile/moe/route/sort.cuh"

namespace octile::route {

// `own_rows`, if set, also gets the rows of the CTA's choices.
OCTILE_DEVICE void sort_choices(const Sorter& sorter, const PermuteParams& p, int* own_rows) {
  const SortedRows& sorted = p.sorted;
  const auto all = [](int, int expert) { return expert; };
  if (blockIdx.x == 0 && threadIdx.x < 2) sorted.tile_counters[threadIdx.x] = 0;
  sorter.count(all);
  const Prefix total = sorter.place([](int count) { return count; },
                                    [&](int expert, const Prefix& before, int count) {
                                      if (blockIdx.x > 0 || count == 0) return;
                                      sorted.ends[before.groups] = before.rows + count;
                                      sorted.group_experts[before.groups] = expert;
                                    });
  for (int group = total.groups + threadIdx.x; blockIdx.x == 0 && group < sorted.groups;
       group += blockDim.x) {
    sorted.ends[group] = total.rows;
    sorted.group_experts[group] = 0;
  }
  sorter.rank(all, [&](int choice, int expert, int rank) {
    const int row = expert < 0 ? -1 : sorter.starts[expert] + rank;
    sorted.rows[choice] = row;
    if (own_rows) own_rows[choice - sorter.begin] = row;
    if (row < 0) return;
    sorted.row_tokens[row] = sorter.choices.top_k.divide(choice);
    sorted.row_experts[row] = expert;
    if (sorted.row_weights) sorted.row_weights[row] = value_at(p.input_weights, choice);
  });
}

OCTILE_DEVICE void scatter_tokens(const PermuteParams& p, const int* own_rows) {
  const int first = blockIdx.x * p.sorter_tokens, end = smaller(first + p.sorter_tokens, p.tokens);
  const int top_k = p.choices.top_k.value, runs = p.x.runs.value;
  cast_input(p.x, first * runs + threadIdx.x, end * runs, blockDim.x,
             [&](int token, int run, const CastRun& cast_run) {
               for (int slot = 0; slot < top_k; ++slot) {
                 const int row = own_rows[(token - first) * top_k + slot];
                 if (row < 0) continue;
                 CastRun weighted = cast_run;
                 if (p.input_weights.data) {
                   weighted.scale *= value_at(p.input_weights, token * top_k + slot);
                   // A block of zeros may have a scale that this takes to infinity.
                   weighted.scale = max_or_nan(min_or_nan(weighted.scale, FLT_MAX), -FLT_MAX);
                 }
                 store_run(p.out, p.x.length, row, run, weighted);
               }
             });
}

// Prefetches the CTA's first token into L1 during the sort.
OCTILE_DEVICE void prefetch_tokens(const PermuteParams& p) {
  const int bytes = p.x.dtype == OCTILE_FLOAT32 ? 4 : p.x.dtype < OCTILE_FLOAT32 ? 2 : 1;
  if (32 * threadIdx.x >= p.x.length * bytes) return;
  prefetch_near(p.x.data + blockIdx.x * p.sorter_tokens * p.x.row_stride + 32 * threadIdx.x);
}

// Prefetches the first weights, since memory would idle until the first GEMM knows its tiles.
OCTILE_DEVICE void prefetch_weights(const PermuteParams& p, unsigned first, unsigned stride) {
  const WeightPrefetch& w = p.prefetch;
  for (unsigned index = first; index < w.choices * w.pieces.value; index += stride) {
    uint32_t choice = index;
    const uint32_t piece = w.pieces.take(choice);
    const int expert = expert_of(p.choices, choice);
    if (expert >= 0) prefetch_line(w.data + expert * w.batch_stride + 64 * piece);
  }
}

__global__ void __launch_bounds__(kMostThreads)
    permute_kernel(const __grid_constant__ PermuteParams p) {
  extern __shared__ int counters[];
  const Sorter sorter(p.choices, p.sorter_tokens, counters);
  const int caster = blockIdx.x - p.sorters, prefetcher = caster - p.casters;
  if (caster < 0) sorter.clear();
  wait_for_previous_kernel();
  // The release must follow the wait, since the layer's later kernels read its arguments without
  // waiting.
  release_next_kernel();
  if (caster < 0) {
    if (p.scatters) prefetch_tokens(p);
    int* own_rows = p.scatters ? sorter.end_of_memory() : nullptr;
    sort_choices(sorter, p, own_rows);
    if (p.scatters) scatter_tokens(p, own_rows);
  } else if (prefetcher < 0) {
    cast_input(p.x, caster * blockDim.x + threadIdx.x, p.tokens * p.x.runs.value,
               p.casters * blockDim.x, [&](int token, int run, const CastRun& cast_run) {
                 store_run(p.out, p.x.length, token, run, cast_run);
               });
  } else {
    prefetch_weights(p, prefetcher * blockDim.x + threadIdx.x,
                     (gridDim.x - p.sorters - p.casters) * blockDim.x);
  }
}

}  // namespace octile::route
