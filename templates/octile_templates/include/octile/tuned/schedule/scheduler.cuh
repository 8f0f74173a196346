// The warp that feeds the work queue. It alone knows whether the problem is dense or grouped.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/tuned/pipeline.cuh"
#include "octile/tuned/schedule/dense.hpp"
#include "octile/tuned/schedule/grouped.hpp"

namespace octile::tuned {

struct DeviceWarp {
  const QueueCursor& queue;

  OCTILE_DEVICE int lane() const { return lane_index(); }
  OCTILE_DEVICE int shuffle(int value, int from) const {
    return __shfl_sync(kAllLanes, value, from);
  }
  OCTILE_DEVICE unsigned ballot(bool condition) const {
    return __ballot_sync(kAllLanes, condition);
  }
  OCTILE_DEVICE int first_lane(unsigned mask) const { return __ffs(mask) - 1; }
  // Bypass L1: the speculative read may have cached stale routing.
  OCTILE_DEVICE int load(const int32_t* address) const { return __ldcg(address); }
  OCTILE_DEVICE int draw(const Schedule& s) const {
    if (s.draws_late) Barrier::wait(&control().tile_loaded, (queue.count - 1) % 2);
    return uniform(lane() == 0 ? atomicAdd(s.tile_counter, 1) : 0);
  }
  OCTILE_DEVICE void wait_for_routing() const { wait_for_previous_kernel(); }
};

// The expert layer's instances know most of their schedule, so the other layouts' code drops out.
template <class C>
OCTILE_DEVICE decltype(auto) schedule_of(const Params& p) {
  if constexpr (C::kGated || C::kGathers) {
    Schedule s = p.schedule;
    s.layout = OCTILE_OFFSETS;
    s.alignment = 1;
    return s;
  } else {
    return (p.schedule);
  }
}

template <class C>
OCTILE_DEVICE void run_scheduler(const Params& p) {
  const Schedule& s = schedule_of<C>(p);
  QueueCursor queue;
  DeviceWarp warp{queue};
  const auto take = [&](const Work& work) { queue.push(work, warp.lane() == 0); };
  if (s.layout == OCTILE_DENSE) {
    walk_dense(s, this_place(p), [&](const Work& work) {
      take(work);
      if (queue.count == 1 && is_clustered(p)) cute::cluster_wait();
    });
  } else {
    if (is_clustered(p)) cute::cluster_wait();  // now: the walk has no register to defer it
    walk_groups(s, this_place(p), warp, take);
  }
  Work end = {};
  end.rows = -1;
  queue.push(end, warp.lane() == 0);
}

}  // namespace octile::tuned
