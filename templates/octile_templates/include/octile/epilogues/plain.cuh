// The epilogue that stores the accumulators, with each channel's scale and bias. Each warp stores
// its own strips through its own staging slots, with no barrier between warps, so one warpgroup's
// stores overlap the other's WGMMAs.
#pragma once

#include "octile/gemm/tuned/store/channels.cuh"
#include "octile/gemm/tuned/store/reduction.cuh"
#include "octile/gemm/tuned/store/tile.cuh"

namespace octile::epilogues {

using namespace tuned;

template <class C>
struct Plain {
  DeferredTile<C> deferred;
  SlotRing<C> ring;
  Channels<C> early;  // a swapped tile has spare registers, so it loads these before its K loop

  OCTILE_DEVICE Plain(const Maps& maps, const Fusion&, int warp)
      : deferred{maps.out, warp}, ring{warp} {}

  OCTILE_DEVICE void prepare(const Params& p) const {
    if (ring.warp == 0 && !C::kSwapped && p.out.aligned)
      cute::prefetch_tma_descriptor(&deferred.map);
  }

  OCTILE_DEVICE void begin(const Params& p, const Work& work) {
    if constexpr (C::kSwapped && !C::kDecodes) {
      if (p.out.scales_channels) early.load(p, work, ring.warp);
    } else if constexpr (C::kLean) {  // otherwise the scale loader does this
      if (OCTILE_UNLIKELY(p.out.scales_channels)) prefetch_channel_scales<C>(p, work);
    }
  }

  // `round` counts the CTA's tiles before this one.
  OCTILE_DEVICE void store(const Params& p, const Work& work, unsigned round,
                           Accumulators<C>& accumulators) {
    const int warp = ring.warp;
    const bool whole = strip_row<C>(warp, C::kChunks - 1) + kStripRows <= work.rows;
    const bool alone = C::kLean || work.peers == 0;
    if (!C::kSwapped && !OCTILE_UNLIKELY(!(p.out.packed & whole & alone))) {
      if (OCTILE_UNLIKELY(p.out.scales_channels)) scale_columns<C>(p, work, accumulators);
      return deferred.hold(p, work, C::kChunks);
    }
    if (OCTILE_UNLIKELY(!alone) && !exchange_stream_k_sums<C>(p, work, warp, accumulators)) return;
    if (p.out.bias || p.out.scales_channels) {
      Channels<C> channels = early;
      if (!C::kSwapped && p.out.scales_channels) channels.load(p, work, warp);
      scale_and_bias<C>(p, channels, work, warp, accumulators);
    }
    if (C::kCanSplit && p.schedule.cluster_k > 1) {
      reduce_in_cluster<C>(p, work, warp, round, accumulators);
    } else {
      store_tile<C>(p, work, deferred, ring, accumulators);
    }
  }
};

}  // namespace octile::epilogues
