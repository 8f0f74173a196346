// A version of the tuned kernel that starts faster, for the calls that params.hpp accepts. It gives
// the same bits.
//
// After another library's kernel, a GEMM's start-up is exposed: single warps run uncached code, one
// dependent instruction at a time. So this kernel's loaders have only the paths that such calls
// need, and find their first tile while the other warps initialize the barriers.
#pragma once

#include "octile/gemm/tuned/kernel.cuh"
#include "octile/gemm/tuned/lean/loaders.cuh"

namespace octile::tuned::lean {

template <class C>
struct Lean : C {
  static constexpr bool kLean = true;
};

OCTILE_DEVICE void run_scheduler(const Params& p, const Work& first) {
  QueueCursor queue;
  walk_tiles(p, first, [&](const Work& work, bool) { queue.push(work, lane_index() == 0); });
  Work end = {};
  end.rows = -1;
  queue.push(end, lane_index() == 0);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    gemm_kernel(const __grid_constant__ Params given, const __grid_constant__ Maps maps,
                const __grid_constant__ Fusion fusion) {
  const Params p = as_lean(given, C::kSwapped);
  const int warp = uniform(threadIdx.x / 32), role = warp - C::kMathWarps;
  Work first = {};
  if (role >= 0) {
    if (role >= kALoader)
      cute::prefetch_tma_descriptor(role == kALoader ? &maps.a.whole : &maps.b.whole);
    // The shuffles keep this work before the barrier, where it overlaps the other warps'.
    const Work tile = whole_tile(p.schedule, this_place(p), cluster_index());
    first.k_begin = uniform(tile.k_begin), first.k_end = uniform(tile.k_end);
    first.m = uniform(tile.m), first.n = uniform(tile.n), first.rows = uniform(tile.rows);
    if (OCTILE_UNLIKELY(p.out.scales_channels) && role == kScaleLoader) fill_unit_scales<C>(p);
  }
  initialize_barriers<C, 0, 2 + kScaleArrivals>(p, warp);
  if (is_clustered(p)) cute::cluster_arrive_relaxed();
  wait_at_cta_barrier(C::kThreads);
  if (is_clustered(p)) cute::cluster_wait();

  if (role < 0) {
    if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<C::kMathRegisters>();
    return run_math<Lean<C>>(p, maps, fusion, warp);
  }
  if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<C::kLoadRegisters>();
  // Tests for equality would become a jump table, and reading it would miss the constant cache.
  if (role < kALoader) return role & 1 ? run_scale_loader<C>(p, first) : run_scheduler(p, first);
  if (!cute::elect_one_sync()) return;
  role & 1 ? run_tile_loader<C, false>(p, maps.b, first)
           : run_tile_loader<C, true>(p, maps.a, first);
}

}  // namespace octile::tuned::lean
