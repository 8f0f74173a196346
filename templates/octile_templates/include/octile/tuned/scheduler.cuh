// The warp that feeds the work queue. It alone knows whether the problem is dense or grouped.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/tuned/dense_scheduler.hpp"
#include "octile/tuned/grouped_scheduler.hpp"
#include "octile/tuned/pipeline.cuh"

namespace octile::tuned {

struct DeviceWarp {
  OCTILE_DEVICE int lane() const { return lane_index(); }
  OCTILE_DEVICE int shuffle(int value, int from) const {
    return __shfl_sync(kAllLanes, value, from);
  }
  OCTILE_DEVICE unsigned ballot(bool condition) const {
    return __ballot_sync(kAllLanes, condition);
  }
  OCTILE_DEVICE int first_lane(unsigned mask) const { return __ffs(mask) - 1; }
  // Past L1, which may hold what the look ahead saw.
  OCTILE_DEVICE int load(const int32_t* address) const { return __ldcg(address); }
};

// Pulls a tile's first K blocks into L2. That is safe while the previous kernel still writes them,
// because all SMs see memory through L2.
OCTILE_DEVICE void prefetch(const Params& p, const Operand& operand, const Work& work, int first,
                            int rows) {
  const int k_end = smaller(work.k_end, work.k_begin + p.prefetch_blocks);
  const Scales& scales = operand.scales;
  const float* column = scales.data + work.batch * scales.batch_stride +
                        (work.k_begin + lane_index()) * scales.k_stride;
#pragma unroll 1
  for (int row = first; row < first + rows && work.k_begin + lane_index() < k_end; row += 32) {
    prefetch_line(column + (row >> scales.shift) * scales.row_stride);
  }
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int block = work.k_begin; block < k_end; ++block) {
#pragma unroll 1
      for (int row = first; row < first + rows; row += operand.box_rows) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&operand.map, block * kBlockK, row,
                                               operand.batched ? work.batch : 0);
      }
    }
  }
  __syncwarp();
}

OCTILE_DEVICE void run_scheduler(const Params& p) {
  const Schedule& s = p.schedule;
  QueueCursor queue;
  DeviceWarp warp;
  // A first pass looks ahead, to prefetch. Routing that it reads too early only spoils the guess.
#pragma unroll 1
  for (int pass = p.prefetch_blocks > 0 ? 0 : 1; pass < 2; ++pass) {
    const auto take = [&](const Work& work) {
      if (pass == 0) {
        prefetch(p, p.b, work, work.n, smaller(p.n - work.n, s.tile_n));
        if (!(p.dev & 2)) prefetch(p, p.a, work, work.m, work.rows);
        return false;
      }
      queue.push(work, warp.lane() == 0);
      return true;
    };
    if (s.layout == OCTILE_DENSE) {
      walk_dense(s, this_place(p), take);
    } else {
      if (pass == 1) wait_for_previous_kernel();
      walk_groups(s, this_place(p), warp, take);
    }
  }
  Work end = {};
  end.rows = -1;
  queue.push(end, warp.lane() == 0);
}

}  // namespace octile::tuned
