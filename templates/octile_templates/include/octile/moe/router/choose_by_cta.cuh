// Chooses experts for a few tokens, with a CTA for each token and a thread for each expert. Each
// warp lists its best top_k, and the listed experts are then ranked against each other.
//
// Where the product took the norm's input, further CTAs write the residual and the norm meanwhile:
// only now has every CTA of the product read them.
#pragma once

#include "octile/moe/router/norm.cuh"
#include "octile/moe/router/scores.cuh"

namespace octile::router {

// Parts of a sum, one for each part of K. Loading and adding are apart, so that loads overlap.
struct Parts {
  float values[kSplitBatch] = {};

  OCTILE_DEVICE void load(float* first, int stride, int count) {
    const auto* from = reinterpret_cast<const float*>(pinned(reinterpret_cast<char*>(first)));
#pragma unroll
    for (int i = 0; i < kSplitBatch; ++i) {
      if (i < count) values[i] = __ldcg(from + i * stride);
    }
  }

  OCTILE_DEVICE float sum() const {
    static_assert(kSplitBatch == 8);
    const float* v = values;
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
  }
};

// The second launch of a fused norm. A thread takes one run.
OCTILE_DEVICE void finish_norm(const ChooseParams& p, int token, int column) {
  if (column >= p.norm.hidden) return;
  Parts squares;
  squares.load(p.in.squares_of(token), 1, p.in.splits);
  const Run<bfloat16> weight = load<bfloat16>(p.norm.weight.data, column, true);
  Sum<bfloat16> sum;
  sum.add(p.norm, token, column);
  sum.normalize(p.norm, token, column, inverse_rms(p.norm, squares.sum()), weight);
}

// An expert's key above the complement of its id, so that no two are equal.
using Entry = uint64_t;

// How many of kCount entries, which start on 16 bytes, are above `own`.
// Subtracting a larger entry borrows, and the borrows are summed.
template <int kCount>
OCTILE_DEVICE int count_above(const Entry* entries, Entry own) {
  int below[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const ulonglong2 pair = *reinterpret_cast<const ulonglong2*>(entries + i);
    asm("{ .reg .b64 unused; sub.cc.u64 unused, %2, %3; subc.s32 %0, %0, 0;"
        "sub.cc.u64 unused, %2, %4; subc.s32 %1, %1, 0; }"
        : "+r"(below[0]), "+r"(below[1])
        : "l"(own), "l"(pair.x), "l"(pair.y));
  }
  return -(below[0] + below[1]);
}

// One token's CTA. Threads past the last expert repeat its loads, and get a key of 0.
class CtaChoice {
 public:
  OCTILE_DEVICE CtaChoice(const ChooseParams& p, int warp)
      : p_(p), warp_(warp), warps_(blockDim.x / 32) {
    extern __shared__ __align__(16) Entry cta_memory[];
    entries_ = cta_memory;
    listed_ = entries_ + blockDim.x;
    scores_ = reinterpret_cast<float*>(listed_ + blockDim.x + kRankBatch);
    keys_ = reinterpret_cast<uint32_t*>(scores_ + blockDim.x);
    group_keys_ = keys_ + blockDim.x;
  }

  OCTILE_DEVICE void run(int expert, float* logits) const {
    Parts first, second, squares;
    first.load(logits, kBand, p_.in.splits);
    if (p_.in.squares) squares.load(p_.in.squares_of(blockIdx.x), 1, p_.in.splits);
    if (OCTILE_UNLIKELY(p_.in.splits > kSplitBatch))
      second.load(logits + kSplitBatch * kBand, kBand, p_.in.splits - kSplitBatch);
    const int is_padding = p_.is_padding ? __ldcg(p_.is_padding + blockIdx.x) : 0;
    const float bias = p_.bias.data ? value_at(p_.bias, expert) : 0;
    const float selection_bias = p_.selection_bias.data ? value_at(p_.selection_bias, expert) : 0;

    const float factor = p_.in.squares ? inverse_rms(p_.norm, squares.sum()) : 1;
    float score[] = {fmaf(first.sum() + second.sum(), factor, bias)};
    apply_scoring(p_.scoring, score);
    uint32_t key = own_key(score[0] + selection_bias);
    if (OCTILE_UNLIKELY(p_.scoring == OCTILE_SOFTMAX && !keeps_logits(p_))) {
      score[0] = softmax(score[0]);
      if (p_.selection_bias.data) key = own_key(score[0] + selection_bias);
    }
    if (p_.top_groups < p_.groups && !is_in_best_group(key)) key = 0;
    choose(key, score[0], is_padding);
  }

 private:
  OCTILE_DEVICE uint32_t own_key(float value) const {
    return threadIdx.x < p_.experts ? key_of(value) : 0;
  }

  OCTILE_DEVICE float softmax(float logit) const {
    __shared__ uint32_t best[32];
    __shared__ float sums[32];
    const uint32_t warp_best = __reduce_max_sync(kAllLanes, own_key(logit));
    if (lane_index() == 0) best[warp_] = warp_best;
    __syncthreads();
    const uint32_t largest =
        __reduce_max_sync(kAllLanes, lane_index() < warps_ ? best[lane_index()] : 0);
    const float power = threadIdx.x < p_.experts ? expf(logit - value_of(largest)) : 0;
    const float sum = warp_sum(power);
    if (lane_index() == 0) sums[warp_] = sum;
    __syncthreads();
    return __fmul_rn(
        power, approximate_reciprocal(warp_sum(lane_index() < warps_ ? sums[lane_index()] : 0)));
  }

  // A warp scores a group at a time.
  OCTILE_DEVICE bool is_in_best_group(uint32_t key) const {
    const int size = p_.group_size.value;
    keys_[threadIdx.x] = key;
    __syncthreads();
#pragma unroll 1
    for (int group = warp_; group < p_.groups; group += warps_) {
      BestTwo own, all;
#pragma unroll 1
      for (int i = lane_index(); i < size; i += 32) own.see(keys_[group * size + i]);
      all.best = __reduce_max_sync(kAllLanes, own.best);
      const bool has_best = own.best == all.best;
      all.second = __reduce_max_sync(kAllLanes, has_best ? own.second : own.best);
      if (__popc(__ballot_sync(kAllLanes, has_best)) > 1) all.second = all.best;
      if (lane_index() == 0) group_keys_[group] = all.group_key(p_);
    }
    __syncthreads();
    const int group = smaller<int>(p_.group_size.divide(threadIdx.x), p_.groups - 1);
    return rank_of(group_keys_, p_.groups, group) < p_.top_groups;
  }

  // Lists the warp's best top_k. The list has every warp's best, then every warp's second best, and
  // so on.
  OCTILE_DEVICE void list(uint32_t key) const {
    const Entry own = entries_[threadIdx.x] = Entry{key} << 32 | ~threadIdx.x;
    if (threadIdx.x < kRankBatch) listed_[warps_ * p_.top_k + threadIdx.x] = 0;
    __syncwarp();
    int place = lane_index();  // right already where the groups have left the warp no expert
    if (__any_sync(kAllLanes, key)) place = count_above<32>(entries_ + 32 * warp_, own);
    if (place < p_.top_k) listed_[place * warps_ + warp_] = own;
  }

  // It is exact below top_k. Once a batch with an entry of every warp has none above, no later has.
  OCTILE_DEVICE int rank_in_list(Entry entry) const {
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < warps_ * p_.top_k && rank < p_.top_k; first += kRankBatch) {
      const int above = count_above<kRankBatch>(listed_ + first, entry);
      if (above == 0 && warps_ <= kRankBatch) break;
      rank += above;
    }
    return rank;
  }

  OCTILE_DEVICE void choose(uint32_t key, float score, int is_padding) const {
    __shared__ float2 chosen[kMostCtaTopK];  // the score, and the bits of the id
    const int top_k = p_.top_k;
    scores_[threadIdx.x] = score;
    list(key);
    __syncthreads();
    if (threadIdx.x < warps_ * top_k) {
      const Entry entry = listed_[threadIdx.x];
      const uint32_t id = ~entry;
      const float2 result = {scores_[id], __uint_as_float(id)};
      if (const int rank = rank_in_list(entry); rank < top_k) chosen[rank] = result;
    }
    __syncthreads();
    if (warp_ > 0) return;
    const bool has_slot = lane_index() < top_k;
    const float2 result = chosen[has_slot ? lane_index() : 0];
    const float weight = keeps_logits(p_) ? expf(result.x - chosen[0].x) : result.x;
    const int choice = blockIdx.x * p_.slots() + lane_index();
    if (has_slot) p_.ids[choice] = is_padding ? -1 : __float_as_int(result.y);
    const float sum = warp_sum(has_slot ? weight : 0);
    if (has_slot) p_.weights[choice] = is_padding ? 0 : weight_of(p_, weight, sum);
    append_shared_experts(p_, blockIdx.x, is_padding);
  }

  const ChooseParams& p_;
  const int warp_, warps_;
  Entry *entries_, *listed_;
  float* scores_;
  uint32_t *keys_, *group_keys_;
};

// The grid's x is the token. Its y is 0 for choosing, and then counts the pieces of the norm.
// It releases the next kernel only after its wait, so that an expert layer takes no SMs early.
__global__ void __launch_bounds__(kMostThreads, 1)
    choose_by_cta(const __grid_constant__ ChooseParams p) {
  const int warp = uniform(threadIdx.x / 32);
  const CtaChoice choice(p, warp);
  const int expert = smaller<int>(threadIdx.x, p.experts - 1);
  char* logits = pinned(reinterpret_cast<char*>(p.in.logit(blockIdx.x, expert)));
  prefetch_biases(p, threadIdx.x);
  wait_for_previous_kernel();
  release_next_kernel();
  if (OCTILE_UNLIKELY(blockIdx.y > 0)) {
    finish_norm(p, blockIdx.x, ((blockIdx.y - 1) * blockDim.x + threadIdx.x) * kRun);
  } else {
    choice.run(expert, reinterpret_cast<float*>(logits));
  }
}

}  // namespace octile::router
