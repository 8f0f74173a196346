// Adds up the sums of a cluster's CTAs, which have each multiplied a part of K.
#pragma once

#include "octile/gemm/mixed/mainloop.cuh"

namespace octile::mixed {

// The CTAs take turns to own the strips' sums. The others write theirs
// into the owner's stages. Returns a bit for each of the warpgroup's strips that this CTA owns.
template <int kStrips, int kWidth>
OCTILE_DEVICE uint32_t add_across_cluster(const Params& p, int warpgroup,
                                          Sums<kStrips, kWidth>& sums) {
  const int others = p.splits.value - 1, rank = cluster_rank();
  const int slot_bytes = kWidth * kStripRows * sizeof(float);
  const auto for_each_strip = [&](auto visit) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      uint32_t turn = warpgroup * kStrips + strip;
      const int owner = p.splits.take(turn);
      visit(strip, owner, memory_start() + turn * others * slot_bytes + thread_in_warpgroup() * 16);
    }
  };
  const auto for_each_quad = [&](int strip, auto visit) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) visit(sums.values[strip] + i, i / 4 * 128 * 16);
  };
  const uint32_t barrier = sums_barrier(p, warpgroup);
  uint32_t owned = 0;
  sync_cluster();  // every CTA is done with its stages
  for_each_strip([&](int strip, int owner, uint32_t slots) {
    owned |= (rank == owner) << strip;
    if (rank == owner) return;
    const uint32_t to = in_cta(owner, slots + (rank - (rank > owner)) * slot_bytes);
    for_each_quad(strip, [&](float* quad, int offset) {
      send_quad(to + offset, in_cta(owner, barrier), {quad[0], quad[1], quad[2], quad[3]});
    });
  });
  if (!owned) return 0;
  if (thread_in_warpgroup() == 0) arrive_expecting(barrier, __popc(owned) * others * slot_bytes);
  wait_for_phase(barrier, 0);
  for_each_strip([&](int strip, int owner, uint32_t slots) {
    if (rank != owner) return;
#pragma unroll 1
    for (int slot = 0; slot < others; ++slot) {
      for_each_quad(strip, [&](float* quad, int offset) {
        const float4 other = shared<float4>(slots + slot * slot_bytes + offset);
        quad[0] += other.x, quad[1] += other.y, quad[2] += other.z, quad[3] += other.w;
      });
    }
  });
  return owned;
}

}  // namespace octile::mixed
