// What the plain epilogue applies to each of b's channels: its scale and its bias.
#pragma once

#include "octile/gemm/tuned/pipeline.cuh"
#include "octile/gemm/tuned/store/output.cuh"

namespace octile::tuned {

// The channels (rows of b) whose scale and bias a thread reads. In a swapped tile they are the
// thread's own rows. Otherwise it reads one in each 32 columns, and shares it with its warp.
template <class C>
struct Channels {
  static constexpr int kCount = C::kSwapped ? 2 * C::kChunks : ceil_div(C::kColumns, 32);

  uint32_t scale_bits[kCount] = {};

  static OCTILE_DEVICE int at(const Work& work, int warp, int i) {
    const int lane = lane_index();
    return work.n +
           (C::kSwapped ? strip_row<C>(warp, i / 2) + i % 2 * 8 + lane / 4 : 32 * i + lane);
  }

  OCTILE_DEVICE void load(const Params& p, const Work& work, int warp) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int n = smaller(at(work, warp, i), p.n - 1);
      scale_bits[i] = load_scale_bits(p.b.scales.type, channel_scale(p, work.batch, n));
    }
  }
};

// Applies channel scales that are contiguous floats. Each lane reads its own, with no shuffle.
template <class C>
OCTILE_DEVICE void scale_columns(const Params& p, const Work& work, Accumulators<C>& accumulators) {
  const auto* pairs = reinterpret_cast<const float2*>(channel_scale(p, work.batch, 0));
  const int first = work.n / 2 + lane_index() % 4;
#pragma unroll
  for (int group = 0; group < C::kColumns / 8; ++group) {
    const float2 pair = pairs[smaller(first + 4 * group, p.n / 2 - 1)];
#pragma unroll
    for (auto& chunk : accumulators) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunk[4 * group + i] = fmaf(chunk[4 * group + i], i % 2 ? pair.y : pair.x, 0);
    }
  }
}

// Multiplies each column by its channel's scale, if b has those, and adds its bias.
template <class C>
OCTILE_DEVICE void scale_and_bias(const Params& p, const Channels<C>& channels, const Work& work,
                                  int warp, Accumulators<C>& accumulators) {
  const int lane = lane_index();
  const bool adds_bias = p.out.bias && this_place(p).rank_k == 0;
  const auto terms_of = [&](int i) {
    return float2{p.out.scales_channels ? decode_scale(p.b.scales.type, channels.scale_bits[i]) : 1,
                  adds_bias ? bias_at(p, channels.at(work, warp, i)) : 0};
  };
  const auto apply = [&](int half, int i, const float2& terms) {
    float& sum = accumulators[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2];
    sum = fmaf(sum, terms.x, terms.y);
  };
  if constexpr (C::kSwapped) {
#pragma unroll
    for (int half = 0; half < 2 * C::kChunks; ++half) {
      const float2 terms = terms_of(half);
#pragma unroll
      for (int i = 0; i < C::kColumns / 4; ++i) apply(half, i, terms);
    }
  } else {
    float2 spans[Channels<C>::kCount];
#pragma unroll
    for (int span = 0; span < Channels<C>::kCount; ++span) spans[span] = terms_of(span);
#pragma unroll
    for (int i = 0; i < C::kColumns / 4; ++i) {
      const int column = i / 2 * 8 + i % 2, holder = column % 32 + lane % 4 * 2;
      const float2 terms = {__shfl_sync(kAllLanes, spans[column / 32].x, holder),
                            __shfl_sync(kAllLanes, spans[column / 32].y, holder)};
#pragma unroll
      for (int half = 0; half < 2 * C::kChunks; ++half) apply(half, i, terms);
    }
  }
}

}  // namespace octile::tuned
