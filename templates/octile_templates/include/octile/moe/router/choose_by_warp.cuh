// Chooses experts for many tokens, or among any number of experts. A CTA adds up and scores the
// logits of its tokens, and then a warp ranks each token's.
#pragma once

#include "octile/moe/router/ranking.cuh"

namespace octile::router {

// One token's shared memory. Under softmax, `scores` holds logits at first, and `keys` their keys
// or else the selection biases.
struct Token {
  float* scores;
  uint32_t *keys, *scratch, *chosen;

  OCTILE_DEVICE Token(const ChooseParams& p, int slot) {
    extern __shared__ __align__(16) uint32_t words[];
    keys = words + slot * p.token_words();
    scores = reinterpret_cast<float*>(keys + p.in.pitch);
    scratch = keys + 2 * p.in.pitch;
    chosen = keys + 3 * p.in.pitch;
  }
};

OCTILE_DEVICE void add_biases(const Floats& bias, int first, int experts, float (&values)[4]) {
  if (!bias.data) return;
  with_type(bias.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(bias.data);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += float(from[smaller(first + i, experts - 1)]);
  });
}

// Scores four experts of a token, from `first` on.
OCTILE_DEVICE void score(const ChooseParams& p, int token, int first, const Token& to) {
  float values[4] = {}, selection_biases[4] = {};
  const float* from = p.in.logit(token, first);
#pragma unroll 4
  for (int split = 0; split < p.in.splits; ++split, from += kBand) {
    const float4 part = __ldcg(reinterpret_cast<const float4*>(from));
    values[0] += part.x, values[1] += part.y, values[2] += part.z, values[3] += part.w;
  }
  add_biases(p.bias, first, p.experts, values);
  add_biases(p.selection_bias, first, p.experts, selection_biases);
  apply_scoring(p.scoring, values);
  const bool defers_keys = p.scoring == OCTILE_SOFTMAX && p.selection_bias.data;
  uint32_t keys[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    keys[i] = defers_keys ? __float_as_uint(selection_biases[i])
                          : key_of(values[i] + selection_biases[i]);
  }
  *reinterpret_cast<float4*>(to.scores + first) = {values[0], values[1], values[2], values[3]};
  *reinterpret_cast<uint4*>(to.keys + first) = {keys[0], keys[1], keys[2], keys[3]};
}

// Turns all of a token's logits into probabilities.
OCTILE_DEVICE void apply_softmax(const ChooseParams& p, const Token& t) {
  uint32_t best = 0;
#pragma unroll 4
  for (int i = lane_index(); i < p.experts; i += 32) best = max(best, key_of(t.scores[i]));
  const float largest = value_of(__reduce_max_sync(kAllLanes, best));
  float sum = 0;
#pragma unroll 2
  for (int i = lane_index(); i < p.experts; i += 32)
    sum += t.scores[i] = expf(t.scores[i] - largest);
  const float factor = approximate_reciprocal(warp_sum(sum));
#pragma unroll 2
  for (int i = lane_index(); i < p.experts; i += 32) {
    const float score = t.scores[i] = __fmul_rn(t.scores[i], factor);
    if (p.selection_bias.data) t.keys[i] = key_of(score + __uint_as_float(t.keys[i]));
  }
  __syncwarp();
}

OCTILE_DEVICE void choose(const ChooseParams& p, int token, const Token& t) {
  if (p.scoring == OCTILE_SOFTMAX && !keeps_logits(p)) apply_softmax(p, t);
  if (p.top_groups < p.groups) keep_best_groups(p, t.keys, t.scratch);
  list_best(t.keys, t.scratch, p.experts, p.top_k, t.chosen);

  const int64_t first = int64_t{token} * p.slots();
  const float best = t.scores[t.chosen[0]];
  float sum = 0;
#pragma unroll 1
  for (int slot = lane_index(); slot < p.top_k; slot += 32) {
    const int id = p.ids[first + slot] = t.chosen[slot];
    const float weight = keeps_logits(p) ? expf(t.scores[id] - best) : t.scores[id];
    t.scratch[slot] = __float_as_uint(weight);
    sum += weight;
  }
  sum = warp_sum(sum);
#pragma unroll 1
  for (int slot = lane_index(); slot < p.top_k; slot += 32) {
    p.weights[first + slot] = weight_of(p, __uint_as_float(t.scratch[slot]), sum);
  }
}

__global__ void __launch_bounds__(32 * kChooseWarps, 4)
    choose_by_warp(const __grid_constant__ ChooseParams p) {
  if (blockIdx.x == 0) prefetch_biases(p, 16 * threadIdx.x);
  wait_for_previous_kernel();
  release_next_kernel();
  const int first = blockIdx.x * p.cta_tokens, tokens = smaller(p.cta_tokens, p.in.tokens - first);
  const int warp = uniform(threadIdx.x / 32);
  const int is_padding = p.is_padding && warp < tokens ? __ldcg(p.is_padding + first + warp) : 0;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < tokens * p.quads.value; index += blockDim.x) {
    uint32_t slot = index;
    const int quad = p.quads.take(slot);
    score(p, first + slot, 4 * quad, Token(p, slot));
  }
  __syncthreads();
  if (warp >= tokens) return;
  append_shared_experts(p, first + warp, is_padding);
  __syncwarp();
  if (!uniform(is_padding)) return choose(p, first + warp, Token(p, warp));
#pragma unroll 1
  for (int slot = lane_index(); slot < p.top_k; slot += 32) {
    const int64_t choice = int64_t{first + warp} * p.slots() + slot;
    p.ids[choice] = -1, p.weights[choice] = 0;
  }
}

}  // namespace octile::router
