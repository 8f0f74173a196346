// The tuned GEMM kernel: persistent and warp-specialized. Math warpgroups come first; the last
// warpgroup holds the scheduler and the three loaders.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <climits>

#include "octile/tuned/load/scales.cuh"
#include "octile/tuned/load/tiles.cuh"
#include "octile/tuned/multiply/mainloop.cuh"
#include "octile/tuned/schedule/scheduler.cuh"
#include "octile/tuned/store/epilogue.cuh"
#include "octile/tuned/store/reduction.cuh"

namespace octile::tuned {

template <class C>
OCTILE_DEVICE void run_math(const Params& p, const CUtensorMap& out_map, int warp) {
  QueueCursor queue;
  Mainloop<C> mainloop(p, warp);
  DeferredTile<C> deferred{out_map, warp};
  SlotRing<C> ring{warp};
  Accumulators<C> sums = {};
  if (p.schedule.layout == OCTILE_DENSE) {
    prefetch_rows<C>(p, p.b.prefetch);
    prefetch_rows<C>(p, p.a.prefetch);
  }
  if (warp == 0 && !C::kSwapped && p.out.aligned) cute::prefetch_tma_descriptor(&out_map);
  wait_for_previous_kernel();
  // Released before the wait, several later kernels could start, and would load the SMs unevenly.
  if (!p.releases_late) release_next_kernel();
  // Without a bound ptxas takes this for a spin loop, and gives up uniform registers inside it.
  while (queue.count < INT_MAX) {
    // The work stays in the queue during the K loop, where registers are scarce.
    const Work& queued = queue.front();
    const int rows = queued.rows;
    if (rows < 0) break;
    const int row_slot = row_scale_slot(row_scales<C>(p), C::kSwapped ? queued.n : queued.m,
                                        strip_row<C>(warp, 0) + lane_index() / 4);
    mainloop.run(sums, rows, row_slot, queued.k_end - queued.k_begin, deferred);

    const Work work = queued;
    __syncwarp();
    queue.pop(lane_index() == 0);
    const bool whole = strip_row<C>(warp, C::kChunks - 1) + kStripRows <= work.rows;
    if (!C::kSwapped && !OCTILE_UNLIKELY(!(p.out.packed & whole & (work.peers == 0)))) {
      deferred.hold(p, work, C::kChunks);
      continue;
    }
    if (OCTILE_UNLIKELY(work.peers != 0) && !exchange_partials<C>(p, work, warp, sums)) continue;
    if (p.out.bias && this_place(p).rank_k == 0) add_bias<C>(p, work, warp, sums);
    if (C::kCanSplit && p.schedule.cluster_k > 1) {
      reduce_in_cluster<C>(p, work, warp, queue.count - 1, sums);
    } else {
      store_tile<C>(p, work, deferred, ring, sums);
    }
  }
  deferred.flush(p, sums);
  if (p.releases_late) release_next_kernel();
  cute::tma_store_wait<0>();
}

// Each warp reads one cache line of the parameters, so that the constant cache's misses overlap.
OCTILE_DEVICE int touch_parameters(const Params& p) {
  constexpr unsigned kLast = sizeof(Params) / 4 - 1;
  return reinterpret_cast<const int*>(&p)[smaller(threadIdx.x / 32 * 16, kLast)];
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    gemm_kernel(const __grid_constant__ Params p, const __grid_constant__ Maps maps) {
  enum { kScheduler, kScaleLoader, kALoader };
  const int touched = touch_parameters(p);
  const int warp = uniform(threadIdx.x / 32), role = warp - C::kMathWarps;
  if (role >= kALoader)
    cute::prefetch_tma_descriptor(role == kALoader ? &maps.a.whole : &maps.b.whole);
  initialize_barriers<C>(p, warp);
  if (is_clustered(p)) cute::cluster_arrive_relaxed();
  // The scheduler has set up its own barriers, so its first work needs no wait.
  if (role == kScheduler) {
    arrive_at_cta_barrier(C::kThreads);
  } else {
    wait_at_cta_barrier(C::kThreads);
    if (is_clustered(p)) cute::cluster_wait();
  }

  if (uniform(touched) == INT_MIN) __nanosleep(0);  // a load without a use would be dropped
  // With kMathRegisters = 0, all warps keep the even share of registers that the launch gave them.
  if (role < 0) {
    if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<C::kMathRegisters>();
    run_math<C>(p, maps.out, warp);
  } else {
    if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<C::kLoadRegisters>();
    if (role == kScheduler) {
      run_scheduler(p);
    } else if (role == kScaleLoader) {
      run_scale_loader<C>(p);
    } else if (role == kALoader) {
      if (cute::elect_one_sync()) run_tile_loader<C, true>(p, maps.a);
    } else {
      if (cute::elect_one_sync()) run_tile_loader<C, false>(p, maps.b);
    }
  }
}

}  // namespace octile::tuned
