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
  if (p.dev & 8) {
#pragma unroll 1
    for (int block = work.k_begin; block < k_end; ++block) {
#pragma unroll 1
      for (int row = first; row < first + rows; row += 32) {
        const char* line = operand.data + work.batch * operand.batch_stride +
                           smaller(row + lane_index(), first + rows - 1) * operand.row_stride +
                           block * kBlockK;
        prefetch_line(line);
        if (p.dev & 16) prefetch_line(line + 64);
      }
    }
    return;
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
  // Routing that is read before the previous kernel ends is only a guess, good enough to prefetch.
  const bool guesses = s.layout != OCTILE_DENSE && p.prefetch_blocks > 0;
#pragma unroll 1
  for (int pass = guesses ? 0 : 1; pass < 2; ++pass) {
    const auto take = [&](const Work& work) {
      if (pass == 1) queue.push(work, warp.lane() == 0);
      trace(p, 2, queue.count == 1);
      if (p.prefetch_blocks > 0 && queue.count == (guesses ? 0 : 1)) {
        prefetch(p, p.b, p.b_map, work, work.n, smaller(p.n - work.n, s.tile_n));
        if (!(p.dev & 2)) prefetch(p, p.a, p.a_map, work, work.m, work.rows);
      }
      return pass == 1;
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
