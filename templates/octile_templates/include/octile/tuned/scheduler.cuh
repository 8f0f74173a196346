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
  // Past L1, which would keep what a guess saw.
  OCTILE_DEVICE int load(const int32_t* address) const { return __ldcg(address); }
  OCTILE_DEVICE void wait_for_routing() const { wait_for_previous_kernel(); }
};

// Pulls a tile's first K blocks into L2. That is safe while the previous kernel still writes them,
// because all SMs see memory through L2.
OCTILE_DEVICE void prefetch(const Params& p, const Operand& operand, const CUtensorMap& map,
                            const Work& work, int first, int rows) {
  const int k_end = smaller(work.k_end, work.k_begin + p.prefetch_blocks);
  const Scales& scales = operand.scales;
  const float* column = scales.data + work.batch * scales.batch_stride +
                        (work.k_begin + lane_index()) * scales.k_stride;
#pragma unroll 1
  for (int row = first; row < first + rows; row += 32) {
    if (work.k_begin + lane_index() < k_end)
      prefetch_line(column + (row >> scales.shift) * scales.row_stride);
  }
#pragma unroll 1
  for (int block = work.k_begin; block < k_end; ++block) {
#pragma unroll 1
    for (int row = first; row < first + rows; row += operand.box_rows) {
      if (cute::elect_one_sync()) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, block * kBlockK, row,
                                               operand.batched ? work.batch : 0);
      }
    }
  }
}

OCTILE_DEVICE void run_scheduler(const Params& p) {
  const Schedule& s = p.schedule;
  QueueCursor queue;
  DeviceWarp warp;
  const auto foresee = [&](const Work& work) {
    if (p.prefetch_blocks == 0) return;
    prefetch(p, p.b, p.b_map, work, work.n, smaller(p.n - work.n, s.tile_n));
    prefetch(p, p.a, p.a_map, work, work.m, work.rows);
  };
  const auto take = [&](const Work& work) { queue.push(work, warp.lane() == 0); };
  if (s.layout == OCTILE_DENSE) {
    walk_dense(s, this_place(p), [&](const Work& work) {
      take(work);
      if (queue.count == 1) foresee(work);
    });
  } else {
    walk_groups(s, this_place(p), warp, foresee, take);
  }
  Work end = {};
  end.rows = -1;
  queue.push(end, warp.lane() == 0);
}

}  // namespace octile::tuned
