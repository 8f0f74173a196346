// The warp that feeds the work queue. It alone knows whether the problem is dense or grouped.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/tuned/pipeline.cuh"
#include "octile/gemm/tuned/schedule/dense.hpp"
#include "octile/gemm/tuned/schedule/grouped.hpp"

namespace octile::tuned {

// The first 32 entries of the routing, in stage 0's scales, which are unused before the first work.
template <class C>
OCTILE_DEVICE Entry* reread_entries() {
  return reinterpret_cast<Entry*>(stage_scales<C>(0));
}

// The warp operations that reading the routing needs. Tests replace them on the host.
struct RoutingWarp {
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
  // These two go through L1, so they are safe only after the wait.
  OCTILE_DEVICE void prefetch(const int32_t* address) const { prefetch_near(address); }
  OCTILE_DEVICE int load_cached(const int32_t* address) const { return __ldca(address); }
};

template <class C>
struct SchedulerWarp : RoutingWarp {
  const QueueCursor& queue;

  OCTILE_DEVICE int draw(const Schedule& s) const {
    if (s.draws_late) Barrier::wait(&control().tile_loaded, (queue.count - 1) % 2);
    return uniform(lane() == 0 ? atomicAdd(s.tile_counter, 1) : 0);
  }
  OCTILE_DEVICE Entry wait_for_routing(const Schedule&) const {
    wait_for_previous_kernel();
    wait_at_routing_barrier();
    return reread_entries<C>()[lane()];
  }
};

// Only an expert layer gathers, so such an instance needs no code for the other layouts.
template <class C>
OCTILE_DEVICE decltype(auto) schedule_of(const Params& p) {
  if constexpr (C::kGathers) {
    Schedule s = p.schedule;
    s.layout = OCTILE_OFFSETS;
    s.alignment = 1;
    return s;
  } else {
    return (p.schedule);
  }
}

// Reads the routing a second time, to confirm what the scheduler read before its wait. The scale
// loader does this, so that both reads are in flight together if the previous kernel has ended.
template <class C>
OCTILE_DEVICE void reread_routing(const Params& p) {
  static_assert(32 * sizeof(Entry) <= C::kScaleBytes);
  const Schedule& s = schedule_of<C>(p);
  if (s.layout == OCTILE_DENSE || s.routing_is_ready || s.segments == 0) return;
  const RoutingWarp warp;
  wait_for_previous_kernel();
  reread_entries<C>()[warp.lane()] = read_entry(s, warp, warp.lane());
  arrive_at_routing_barrier();
  cute::tma_store_fence();  // bulk copies of scales will overwrite them
}

template <class C>
OCTILE_DEVICE void run_scheduler(const Params& p) {
  const Schedule& s = schedule_of<C>(p);
  QueueCursor queue;
  SchedulerWarp<C> warp{{}, queue};
  const auto take = [&](const Work& work) { queue.push(work, warp.lane() == 0); };
  if (s.layout == OCTILE_DENSE) {
    walk_dense(s, this_place(p), [&](const Work& work) {
      take(work);
      if (queue.count == 1 && is_clustered(p)) cute::cluster_wait();
    });
  } else {
    // The walk has no spare register with which to defer this.
    if (is_clustered(p)) cute::cluster_wait();
    walk_groups(s, this_place(p), warp, take);
  }
  Work end = {};
  end.rows = -1;
  queue.push(end, warp.lane() == 0);
}

}  // namespace octile::tuned
