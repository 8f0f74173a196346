// The tuned GEMM kernel: persistent and warp-specialized. Math warpgroups come first; the last
// warpgroup holds the scheduler and the three loaders.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <climits>

#include "octile/tuned/epilogue.cuh"
#include "octile/tuned/mainloop.cuh"
#include "octile/tuned/reduction.cuh"
#include "octile/tuned/scale_loader.cuh"
#include "octile/tuned/scheduler.cuh"
#include "octile/tuned/tile_loader.cuh"

namespace octile::tuned {

template <class C>
OCTILE_DEVICE void run_math(const Params& p, int warp) {
  StageCursor stage;
  QueueCursor queue;
  Staging<C> staging{warp};
  wait_for_previous_kernel();
  if (p.dev & 1) release_next_kernel();  // DEV
  // Without a bound ptxas takes this for a spin loop, and gives up uniform registers inside it.
  while (queue.count < INT_MAX) {
    // The work stays in the queue during the K loop, where registers are scarce.
    const Work& queued = queue.front();
    const int rows = queued.rows;
    if (rows < 0) break;
    const int row_slot = row_scale_slot(row_scales<C>(p), C::kSwapped ? queued.n : queued.m,
                                        strip_row<C>(warp, 0) + lane_index() / 4);
    Accumulators<C> sums = {};
    if (p.trace && queue.count == 0) {
      stage.wait_until_full();
      trace(p, 4, warp == 0);
    }
    run_mainloop<C>(p, sums, stage, warp, rows, row_slot, queued.k_end - queued.k_begin,
                    [&](int left) {
                      if constexpr (C::kDev & 8) {
                        if (staging.unsent > 0 && ((left + warp) & p.drip_mask) == 0) {
                          staging.send_one(p);
                          cute::tma_store_arrive();
                        }
                      }
                    });
    if constexpr (C::kDev & 8)
      if (staging.unsent) staging.send_all(p);
    trace(p, queue.count == 0 ? 5 : queue.count == 1 ? 7 : 11, warp == 0 && queue.count < 3);

    const Work work = queued;
    __syncwarp();
    queue.pop(lane_index() == 0);
    if (work.peers != 0 && !exchange_partials<C>(p, work, warp, sums)) continue;
    if (p.out.bias && this_place(p).rank_k == 0) add_bias<C>(p, work, warp, sums);
    if (C::kCanSplit && p.schedule.cluster_k > 1) {
      reduce_in_cluster<C>(p, work, warp, queue.count - 1, sums);
    } else {
      store_tile<C>(p, work, staging, sums);
    }
    if constexpr (C::kDev & 8) cute::tma_store_arrive();
    trace(p, queue.count == 1 ? 6 : 8, warp == 0 && queue.count < 3);
  }
  if constexpr (C::kDev & 8) staging.send_all(p);
  cute::tma_store_wait<0>();
  trace(p, 9, warp == 0);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    gemm_kernel(const __grid_constant__ Params p) {
  const uint64_t entry = now();
  const int warp = uniform(threadIdx.x / 32);
  if (!(p.dev & 1)) release_next_kernel();
  if (warp == 0) initialize_barriers<C>(p);
  if (warp == 1 && !C::kSwapped && p.out.aligned) cute::prefetch_tma_descriptor(&p.out_map);
  if (warp > 1 && (p.dev & 256)) {
    constexpr int kLines = ceil_div<int>(offsetof(Params, a_map), 64);
    const int touched =
        reinterpret_cast<const int*>(&p)[(warp - 2) % kLines * 16] +
        reinterpret_cast<const int*>(&p)[(kLines + 1 - warp % kLines) % kLines * 16];
    if (touched == 0x7fe12345) __nanosleep(1);
  }
  __syncthreads();
  if (sharing_ctas(p) * p.schedule.cluster_k > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (p.trace && warp == 0) p.trace[blockIdx.x * 16] = entry;
  trace(p, 1, warp == 0);
  if (warp < C::kMathWarps) {
    if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<C::kMathRegisters>();
    run_math<C>(p, warp);
  } else {
    if constexpr (C::kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<C::kLoadRegisters>();
    const int role = warp - C::kMathWarps;
    if (role == 0) {
      run_scheduler(p);
    } else if (role == 1) {
      run_scale_loader<C>(p);
    } else if (role == 2) {
      if (cute::elect_one_sync()) run_tile_loader<C, true>(p);
    } else {
      if (cute::elect_one_sync()) run_tile_loader<C, false>(p);
    }
  }
}

template <class C>
Variant make_variant(int stages, int staging_bytes, int resident) {
  return {reinterpret_cast<const void*>(&gemm_kernel<C>),
          C::kSwapped,
          C::kMathWarps,
          C::kStoreRowBytes,
          C::kScaleBytes,
          stages,
          staging_bytes,
          resident};
}

}  // namespace octile::tuned
