// What both ways to choose experts share: scores, and the keys by which they are ranked.
#pragma once

#include <cfloat>

#include "octile/moe/router/runs.cuh"

namespace octile::router {

// Softmax needs the whole token, so under it this leaves the logits.
template <int kCount>
OCTILE_DEVICE void apply_scoring(int scoring, float (&values)[kCount]) {
  if (scoring == OCTILE_SIGMOID) {
#pragma unroll
    for (float& value : values) value = approximate_reciprocal(1 + expf(-value));
  } else if (OCTILE_UNLIKELY(scoring == OCTILE_SQRTSOFTPLUS)) {
#pragma unroll
    for (float& value : values) value = sqrtf(value > 20 ? value : log1pf(expf(value)));
  }
}

// Renormalizing cancels the softmax's sum. Then only the chosen experts need an exponential.
OCTILE_DEVICE bool keeps_logits(const ChooseParams& p) {
  return p.scoring == OCTILE_SOFTMAX && p.renormalizes && !p.selection_bias.data;
}

// `sum` is that of the token's chosen scores.
OCTILE_DEVICE float weight_of(const ChooseParams& p, float score, float sum) {
  return score * (p.renormalizes ? approximate_reciprocal(max_or_nan(sum, FLT_MIN)) : 1) * p.scale;
}

OCTILE_DEVICE void prefetch_biases(const ChooseParams& p, int expert) {
  if (expert >= p.experts) return;
  if (p.bias.data) prefetch_line(address_of(p.bias, expert));
  if (p.selection_bias.data) prefetch_line(address_of(p.selection_bias, expert));
}

// An integer in the order of the floats, with NaN above all. No float's key is 0, which marks an
// expert that is not to be chosen.
OCTILE_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0f));  // leaves one zero and one NaN
  return bits ^ (int32_t(bits) >> 31 | 0x80000000);
}

OCTILE_DEVICE float value_of(uint32_t key) {
  return __uint_as_float(key ^ (int32_t(~key) >> 31 | 0x80000000));
}

// How many of the keys come before the one at `index`: larger ones, and equal ones further left.
OCTILE_DEVICE int rank_of(const uint32_t* keys, int count, int index) {
  const uint32_t own = keys[index];
  int rank = 0;
#pragma unroll 2
  for (int first = 0; first < count; first += 4) {
    const uint4 quad = *reinterpret_cast<const uint4*>(keys + first);
    const uint32_t others[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) rank += first + i < count && others[i] > own - (first + i < index);
  }
  return rank;
}

// The two best keys of a group, of which a lane has seen some.
struct BestTwo {
  uint32_t best = 0, second = 0;

  OCTILE_DEVICE void see(uint32_t key) {
    second = max(second, min(best, key)), best = max(best, key);
  }

  OCTILE_DEVICE uint32_t group_key(const ChooseParams& p) const {
    return p.selection_bias.data && second ? key_of(value_of(best) + value_of(second)) : best;
  }
};

// A whole warp calls this.
OCTILE_DEVICE void append_shared_experts(const ChooseParams& p, int token, bool is_padding) {
  if (lane_index() >= p.shared_experts) return;
  const int64_t choice = int64_t{token} * p.slots() + p.top_k + lane_index();
  p.ids[choice] = is_padding ? -1 : p.experts + lane_index();
  p.weights[choice] = is_padding ? 0 : 1;
}

}  // namespace octile::router
