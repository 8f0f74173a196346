// The tuned GEMM kernel: persistent and warp-specialized. Math warpgroups come first; the next
// holds the scheduler and the three loaders, and a gathering loader adds one more.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <climits>

#include "octile/gemm/tuned/load/gather.cuh"
#include "octile/gemm/tuned/load/scales.cuh"
#include "octile/gemm/tuned/load/tiles.cuh"
#include "octile/gemm/tuned/multiply/mainloop.cuh"
#include "octile/gemm/tuned/multiply/ragged.cuh"
#include "octile/gemm/tuned/schedule/scheduler.cuh"

namespace octile::tuned {

template <class C>
using LoaderOfA = std::conditional_t<C::kGathers, GatherLoader<C>, TmaLoader<C>>;

template <class C>
OCTILE_DEVICE void run_math(const Params& p, const Maps& maps, const Fusion& fusion, int warp) {
  QueueCursor queue;
  Mainloop<C> mainloop(p, warp);
  typename C::template Epilogue<C> epilogue(maps, fusion, warp);
  Accumulators<C> accumulators = {};
  if (p.schedule.layout == OCTILE_DENSE) {
    prefetch_rows<C, C::kBRowBytes>(p, p.b.prefetch);
    prefetch_rows<C, kBlockK>(p, p.a.prefetch);
  }
  epilogue.prepare(p);
  wait_for_previous_kernel();
  // The next kernel is released only after the wait. Otherwise several later kernels could start at
  // once, and would fill the SMs unevenly.
  if (!p.releases_late) release_next_kernel();
  // Without a bound ptxas takes this for a spin loop, and gives up uniform registers inside it.
  while (queue.count < INT_MAX) {
    int blocks_ahead = 0;
    if constexpr (!C::kLean && !C::kDecodes && !C::kGathers && !C::kActivates) {
      if (OCTILE_UNLIKELY(p.schedule.layout == OCTILE_K_GROUPED))
        blocks_ahead = prepare_ragged_tile<C>(p, queue, mainloop.next_stage());
    }
    // The work stays in the queue during the K loop, where registers are scarce.
    const Work& queued = queue.front();
    const int rows = queued.rows;
    if (rows < 0) break;
    const int row_slot = row_scale_slot(row_scales<C>(p), C::kSwapped ? queued.n : queued.m,
                                        strip_row<C>(warp, 0) + lane_index() / 4);
    epilogue.begin(p, queued);
    mainloop.run(accumulators, rows, row_slot, queued.k_end - queued.k_begin + blocks_ahead,
                 epilogue.deferred);

    const Work work = queued;
    __syncwarp();
    queue.pop(lane_index() == 0);
    epilogue.store(p, work, queue.count - 1, accumulators);
  }
  epilogue.deferred.flush(p, accumulators);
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
    gemm_kernel(const __grid_constant__ Params p, const __grid_constant__ Maps maps,
                const __grid_constant__ Fusion fusion) {
  using A = LoaderOfA<C>;
  const int touched = touch_parameters(p);
  const int warp = uniform(threadIdx.x / 32), role = warp - C::kMathWarps;
  if (role == kBLoader || (role == kALoader && !C::kGathers))
    cute::prefetch_tma_descriptor(role == kALoader ? &maps.a.whole : &maps.b.whole);
  initialize_barriers<C, A::kWarps + 2, A::kArrivals + TmaLoader<C>::kArrivals + kScaleArrivals>(
      p, warp);
  if (is_clustered(p)) cute::cluster_arrive_relaxed();
  // The scheduler warp initialized the queue's barriers itself, so it can queue its first tile
  // without waiting.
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
    run_math<C>(p, maps, fusion, warp);
  } else {
    if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<C::kLoadRegisters>();
    if (role == kScheduler) {
      run_scheduler<C>(p);
    } else if (role == kScaleLoader) {
      reread_routing<C>(p);
      run_scale_loader<C>(p);
    } else if (A::has_role(role)) {
      A::run(p, maps, fusion);
    } else if (role == kBLoader) {
      if (cute::elect_one_sync()) run_tile_loader<C, false>(p, maps.b);
    }
  }
}

}  // namespace octile::tuned
