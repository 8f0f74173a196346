// The ring of stages between the mixed-input kernel's loaders and its math warps.
#pragma once

#include "octile/common/warp.cuh"
#include "octile/gemm/mixed/params.hpp"
#include "octile/gemm/mixed/ptx.cuh"

namespace octile::mixed {

// Named barriers. Each math warpgroup has one, from kWarpgroupBarrier on.
enum : int { kLoaderBarrier = 1, kWarpgroupBarrier };

OCTILE_DEVICE uint32_t memory_start() {
  extern __shared__ __align__(1024) char memory[];
  return shared_address(memory);
}

// A warp's place in the ring: the addresses of a stage, and of the barrier that says it is full.
struct Stage {
  uint32_t start, full, phase = 0;

  // Hiding where the address came from keeps ptxas from working it out again for each stage.
  OCTILE_DEVICE explicit Stage(const Params& p)
      : start(uniform(memory_start())), full(start + p.memory.barriers) {}

  OCTILE_DEVICE uint32_t empty() const { return full + 8; }
  OCTILE_DEVICE void wait_until_full() const { wait_for_phase(full, phase); }
  OCTILE_DEVICE void wait_until_empty() const { wait_for_phase(empty(), phase ^ 1); }

  // The barriers follow the last stage.
  OCTILE_DEVICE void advance(const Params& p) {
    start += p.memory.stage_bytes, full += 16;
    if (full - start == 16 * p.memory.stages)
      start -= p.memory.barriers, full -= 16 * p.memory.stages, phase ^= 1;
  }
};

// Under split-K, it counts the bytes that the other CTAs send to a warpgroup.
OCTILE_DEVICE uint32_t sums_barrier(const Params& p, int warpgroup) {
  return memory_start() + p.memory.barriers + 16 * kMostStages + 8 * warpgroup;
}

// The chunks of K that this CTA multiplies.
struct ChunkRange {
  int begin = 0, end;

  OCTILE_DEVICE explicit ChunkRange(const Params& p) : end(p.weight.chunks()) {
    if (p.splits.value == 1) return;
    begin = p.splits.divide(end * cluster_rank());
    end = p.splits.divide(end * (cluster_rank() + 1));
  }
};

}  // namespace octile::mixed
