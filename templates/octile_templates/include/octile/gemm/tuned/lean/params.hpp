// The calls that a lean kernel takes: those of a model's linear layers.
#pragma once

#include "octile/gemm/tuned/params.hpp"

namespace octile::tuned {

constexpr int kBlockShift = 7;  // 128 rows of b share a scale

inline bool is_lean(const Params& p, bool swapped) {
  const Schedule& s = p.schedule;
  const bool in_turn = s.stationary_stages == 0 && s.run_tiles == 0 && s.streamed_tiles == 0;
  const bool can_swap = s.cluster_m * s.cluster_n == 1 && p.a.scales.shift == 0 &&
                        (p.b.scales.shift == kBlockShift || p.out.scales_channels);
  return s.layout == OCTILE_DENSE && s.batch == 1 && in_turn && (!swapped || can_swap) &&
         p.a.scales.as_words && (p.b.scales.as_words || p.out.scales_channels) &&
         p.out.dtype == OCTILE_BFLOAT16 && p.out.aligned && !p.out.accumulate;
}

// Returns the same parameters if `is_lean` holds, but with some as compile-time constants.
OCTILE_HOST_DEVICE Params as_lean(Params p, bool swapped) {
  Schedule& s = p.schedule;
  s.layout = OCTILE_DENSE;
  s.matrix_tiles.multiplier = 0;  // every tile is in the first matrix
  s.draws_late = false;
  if (swapped) {
    s.cluster_m = s.cluster_n = 1;
    p.a.scales.shift = 0;
    p.b.scales.shift = kBlockShift;  // channel scales are addressed without the shift
  }
  p.out.batched = false;
  p.out.batch_stride = 0;
  p.out.dtype = OCTILE_BFLOAT16;
  p.out.aligned = p.out.clipped = true;
  p.out.accumulate = false;
  return p;
}

}  // namespace octile::tuned
