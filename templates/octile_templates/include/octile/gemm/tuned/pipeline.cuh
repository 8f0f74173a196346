// The CTA's shared memory, and its two ring buffers: the work queue, and the stages of operands.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/tuned/config.cuh"
#include "octile/gemm/tuned/ptx.cuh"

namespace octile::tuned {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kQueueSlots = 4;

// The warps that follow the math warps.
enum Role { kScheduler, kScaleLoader, kALoader, kBLoader, kRoles };

struct Control {
  Work queue[kQueueSlots];
  uint64_t queue_full[kQueueSlots], queue_empty[kQueueSlots];
  uint64_t stage_full[kMaxStages], stage_empty[kMaxStages];
  uint64_t sums_full, sums_empty;  // split-K
  uint64_t tile_loaded;            // the loader of b has issued a tile's last stage
};
static_assert(sizeof(Control) <= kControlBytes);

extern __shared__ __align__(kTileAlignment) unsigned char shared_memory[];

OCTILE_DEVICE Control& control() { return *reinterpret_cast<Control*>(shared_memory); }

template <class C>
OCTILE_DEVICE float* stage_scales(int stage) {
  return reinterpret_cast<float*>(shared_memory + kControlBytes + stage * C::kScaleBytes);
}

template <class C>
OCTILE_DEVICE unsigned char* stage_tiles(const Params& p, int stage) {
  return shared_memory + p.tiles_offset + stage * C::kStageBytes;
}

OCTILE_DEVICE const char* channel_scale(const Params& p, int batch, int channel) {
  const Scales& scales = p.b.scales;
  return scales.data + batch * scales.batch_stride + channel * scales.row_stride;
}

// Prefetches the tile's channel scales into L1, where the epilogue finds them.
template <class C>
OCTILE_DEVICE void prefetch_channel_scales(const Params& p, const Work& work) {
  const int column = smaller(8 * lane_index(), C::kTileN - 1);
  prefetch_near(channel_scale(p, work.batch, smaller(b_row<C>(p, work.n + column), p.n - 1)));
}

// Weights with a scale for each channel have none along K, so the stages hold 1 for them. No copy
// overwrites these slots.
template <class C>
OCTILE_DEVICE void fill_unit_scales(const Params& p) {
  constexpr unsigned kQuads = (C::kSwapped ? C::kRowScales : C::kColumnScales) / 4;
#pragma unroll 1
  for (unsigned i = lane_index(); i < p.stages * kQuads; i += 32) {
    float* of_b = stage_scales<C>(i / kQuads) + (C::kSwapped ? 0 : C::kRowScales);
    reinterpret_cast<float4*>(of_b)[i % kQuads] = {1, 1, 1, 1};
  }
}

// The number of CTAs that multicast to each other, all of which must release a stage.
OCTILE_DEVICE int sharing_ctas(const Params& p) {
  return p.schedule.cluster_m * p.schedule.cluster_n;
}

// In a cluster, every warp that arrives at the cluster's barrier also waits for it before it waits
// for another warp. The card doesn't need that, but compute-sanitizer's racecheck hangs without it.
OCTILE_DEVICE bool is_clustered(const Params& p) {
  return sharing_ctas(p) * p.schedule.cluster_k > 1;
}

OCTILE_DEVICE Place this_place(const Params& p) {
  return place_of(p.schedule, cluster_index(), cute::block_rank_in_cluster());
}

// A warp initializes one barrier at a time, however many lanes ask, so several warps share the job.
// `kLoaderWarps` warps read the work queue, and a stage is full after `kFillArrivals` arrivals.
template <class C, int kLoaderWarps, int kFillArrivals>
OCTILE_DEVICE void initialize_barriers(const Params& p, int warp) {
  constexpr int kInitializers = 4;
  Control& c = control();
  if (warp < kInitializers && cute::elect_one_sync()) {
#pragma unroll
    for (int stage = 0; stage < kMaxStages; stage += kInitializers) {
      Barrier::init(&c.stage_full[stage + warp], kFillArrivals);
      Barrier::init(&c.stage_empty[stage + warp], C::kMathWarps * sharing_ctas(p));
    }
  }
  if (warp == C::kMathWarps && cute::elect_one_sync()) {
#pragma unroll
    for (int slot = 0; slot < kQueueSlots; ++slot) {
      Barrier::init(&c.queue_full[slot], 1);
      Barrier::init(&c.queue_empty[slot], C::kMathWarps + kLoaderWarps);
    }
    if (p.schedule.draws_late) Barrier::init(&c.tile_loaded, 1);
  }
  if (C::kCanSplit && warp == C::kMathWarps + 1 && cute::elect_one_sync()) {
    Barrier::init(&c.sums_full, 1);
    Barrier::init(&c.sums_empty, C::kMathWarps * p.schedule.cluster_k);
  }
  cutlass::arch::fence_barrier_init();
  __syncwarp();
}

struct StageCursor {
  int index = 0;
  uint32_t phase = 0;

  OCTILE_DEVICE uint64_t* full() const { return &control().stage_full[index]; }
  OCTILE_DEVICE uint64_t* empty() const { return &control().stage_empty[index]; }
  OCTILE_DEVICE void wait_until_full() const { Barrier::wait(full(), phase); }
  OCTILE_DEVICE bool is_full() const { return Barrier::test_wait(full(), phase, true); }
  OCTILE_DEVICE void wait_until_empty() const { Barrier::wait(empty(), phase ^ 1); }
  OCTILE_DEVICE void advance(const Params& p) {
    if (++index == p.stages) {
      index = 0;
      phase ^= 1;
    }
  }
};

// A CTA must outlive its neighbours' last arrivals on its barriers.
OCTILE_DEVICE void await_neighbours(const Params& p, StageCursor stage) {
  if (sharing_ctas(p) == 1) return;
#pragma unroll 1
  for (int i = 0; i < p.stages; ++i, stage.advance(p)) stage.wait_until_empty();
}

struct QueueCursor {
  unsigned count = 0;

  OCTILE_DEVICE int slot() const { return count % kQueueSlots; }
  OCTILE_DEVICE uint32_t phase() const { return count / kQueueSlots % 2; }

  OCTILE_DEVICE void push(const Work& work, bool leader) {
    Barrier::wait(&control().queue_empty[slot()], phase() ^ 1);
    if (leader) {
      control().queue[slot()] = work;
      Barrier::arrive(&control().queue_full[slot()]);
    }
    ++count;
  }
  OCTILE_DEVICE const Work& front() const {
    Barrier::wait(&control().queue_full[slot()], phase());
    return control().queue[slot()];
  }
  OCTILE_DEVICE void pop(bool leader) {
    if (leader) Barrier::arrive(&control().queue_empty[slot()]);
    ++count;
  }
};

}  // namespace octile::tuned
