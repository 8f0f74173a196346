// Chooses the kernel of the router's product, its tile and its parts of K.
#include <cmath>
#include <cstring>
#include <utility>

#include "families/router/router.hpp"
#include "problem/checks.hpp"

namespace octile::router {
namespace {

using Args = octile_select_experts_args;

constexpr int kMostFewTokens = 512, kMostFusedHidden = 65536;
// Past these, a warp for each token chooses faster, and the tiled kernel multiplies faster.
constexpr int kMostChoosingThreadsPerSm = 1024, kMostChoosingCtasPerSm = 8;
constexpr double kMostFewBytesPerSm = 100e3;
constexpr int kMostSplits = 2 * kSplitBatch, kMostSplitsOfMany = 4, kMostSplitRows = 32768;
constexpr int kInvariantSplitBlocks = 16;
// What one SM takes for one K block: to load a row, and to multiply a token.
constexpr double kLoadUsPerRow = 0.0014, kMultiplyUsPerToken = 0.0025;
constexpr double kPartialBytesPerUs = 1.6e6, kUsPerSplit = 0.05;

int tiled_dtype(const Args& a) {
  return a.x_dtype == OCTILE_FLOAT16 && a.router_dtype == OCTILE_FLOAT16 ? OCTILE_FLOAT16
                                                                         : OCTILE_BFLOAT16;
}

int tiled_terms(const Args& a, int dtype) { return dtype == tiled_dtype(a) ? 1 : terms_of(dtype); }

bool fits_a_cta(const Args& a) { return a.experts <= kMostThreads && a.top_k <= kMostCtaTopK; }

// Why the instance can't run the call, or null.
const char* unsupported_reason(const Args& a, const Instance& instance) {
  if (instance.kind == Kind::kTiled)
    return instance.x_dtype == tiled_dtype(a) ? nullptr : "it was built for other types";
  if (instance.x_dtype != a.x_dtype || instance.router_dtype != a.router_dtype)
    return "it was built for other types";
  if (instance.fuses_norm && !(a.norm_weight && a.norm_weight_dtype == a.x_dtype))
    return "it needs a norm whose weight has x's type";
  if (instance.fuses_norm && !(fits_a_cta(a) && a.hidden <= kMostFusedHidden))
    return "it takes at most 1,024 experts, a top_k of 32 and a hidden size of 65,536";
  if (a.batch_invariant) return "it adds in another order than the tiled kernel";
  return a.tokens > kMostFewTokens ? "it takes at most 512 tokens" : nullptr;
}

// Lower is better. Each tile of the kernel for a few tokens reads its operands from L2 anew.
int preference(const Args& a, const Instance& instance, const Device& device) {
  if (instance.kind == Kind::kTiled) return 2;
  const int inputs = instance.fuses_norm && a.residual ? 2 : 1;
  const double bytes = 1.0 * round_up(a.experts, kFewTile) * a.hidden *
                       (ceil_div(a.tokens, kFewTile) * element_bytes(a.router_dtype) +
                        2.0 * inputs * a.tokens / kFewTile);
  const double most = kMostFewBytesPerSm * device.sm_count * (a.x_dtype == a.router_dtype ? 1 : 2);
  if (a.tokens > kFewTile && bytes > most) return 3;
  return instance.fuses_norm ? 0 : 1;
}

const Instance& choose_instance(const Args& a, const Device& device) {
  const Instance* best = nullptr;
  for (const Instance& each : instances()) {
    const char* reason = unsupported_reason(a, each);
    if (a.kernel && std::strcmp(a.kernel, each.name) == 0) {
      require_support(!reason, "kernel is ", each.name, ", but ", reason, "; leave it out");
      return each;
    }
    if (!reason && (!best || preference(a, each, device) < preference(a, *best, device)))
      best = &each;
  }
  require(!a.kernel, "kernel is ", a.kernel ? a.kernel : "",
          ", which is no instance of the router family in this build; leave it out");
  require_support(best, "this build of the library lacks the instance router_tiled_",
                  kDTypes[tiled_dtype(a)].name,
                  "; generate it again with the router family, as --only 'router*' does");
  return *best;
}

// The limit on splits times tokens. It never falls as the tokens grow, so the workspace's bound for
// some number of tokens also serves all smaller numbers.
int64_t most_partial_rows(int64_t tokens) {
  return clamp<int64_t>(kMostSplitRows, kMostSplitsOfMany * tokens, kMostSplits * tokens);
}

void split(Plan& plan, int64_t wanted) {
  plan.split_steps = ceil_div(plan.steps, larger<int64_t>(wanted, 1));
  plan.splits = ceil_div(plan.steps, plan.split_steps);
}

void shape_few(const Args& a, const Device& device, Plan& plan) {
  plan.tile_tokens = plan.tile_experts = kFewTile;
  plan.steps = ceil_div(a.hidden, kFewStep);
  const int64_t tiles = ceil_div(a.experts, kFewTile) * ceil_div(a.tokens, kFewTile);
  split(plan, smaller<int64_t>(device.sm_count / tiles, kSplitBatch));
}

// More parts of K fill more SMs, but cost more partial logits.
void shape_tiled(const Args& a, const Device& device, Plan& plan) {
  const int expert_tiles = ceil_div(a.experts, kTileExperts), blocks = ceil_div(a.hidden, kTileK);
  plan.tile_experts = round_up(ceil_div(a.experts, expert_tiles), 8);
  plan.x_terms = tiled_terms(a, a.x_dtype);
  plan.router_terms = tiled_terms(a, a.router_dtype);
  plan.steps = checked_size(int64_t{blocks} * term_pairs(plan).count, "hidden / 64");
  Plan each = plan;
  double shortest = INFINITY;
  for (int warpgroups = 1; warpgroups <= kMostWarpgroups; ++warpgroups) {
    const int tile_tokens = warpgroups * kWarpgroupTokens;
    const double step_us = larger(kLoadUsPerRow * (tile_tokens + plan.tile_experts),
                                  kMultiplyUsPerToken * tile_tokens);
    each.tile_tokens = smaller<int64_t>(tile_tokens, a.tokens);
    for (int splits = 1; splits * a.tokens <= most_partial_rows(a.tokens); ++splits) {
      split(each, a.batch_invariant ? smaller(blocks / kInvariantSplitBlocks, kMostSplitsOfMany)
                                    : splits);
      const int64_t ctas = ceil_div(a.tokens, tile_tokens) * expert_tiles * each.splits;
      const double us =
          step_us * each.split_steps * ceil_div(ctas, device.sm_count) +
          each.splits * (kUsPerSplit + sizeof(float) * a.tokens * a.experts / kPartialBytesPerUs);
      if (us < shortest) shortest = us, plan = each;
    }
  }
}

Workspace lay_out(const Args& a, int64_t partial_rows, int x_terms, int router_terms) {
  int64_t next = 0;
  const auto take = [&](int64_t bytes) { return std::exchange(next, round_up(next + bytes, 128)); };
  const auto take_terms = [&](int terms, int64_t rows) {
    return take(terms > 1 ? terms * rows * a.hidden * 2 : 0);
  };
  take(partial_rows * pitch_of(a) * sizeof(float));
  return {take(a.norm_weight ? partial_rows * sizeof(float) : 0), take_terms(x_terms, a.tokens),
          take_terms(router_terms, a.experts), next};
}

}  // namespace

// The smallest products are added first, so that large sums don't round them away.
TermPairs term_pairs(const Plan& plan) {
  TermPairs pairs = {};
  for (int order = 2; order >= 0; --order) {
    for (int x = 0; x <= order; ++x) {
      if (x < plan.x_terms && order - x < plan.router_terms)
        pairs.list |= (x + 4 * (order - x)) << 4 * pairs.count++;
    }
  }
  return pairs;
}

Plan plan(const Args& a, const Device& device) {
  Plan result = {};
  result.instance = &choose_instance(a, device);
  (result.instance->kind == Kind::kFew ? shape_few : shape_tiled)(a, device, result);
  const bool is_few = a.tokens <= device.sm_count * smaller<int>(kMostChoosingThreadsPerSm /
                                                                     round_up(a.experts, 32),
                                                                 kMostChoosingCtasPerSm);
  result.chooses_by_cta =
      result.instance->fuses_norm || (fits_a_cta(a) && is_few && !a.batch_invariant);
  result.workspace = lay_out(a, result.splits * a.tokens, result.x_terms, result.router_terms);
  return result;
}

int64_t workspace_bound(const Args& a) {
  return lay_out(a, most_partial_rows(a.tokens), tiled_terms(a, a.x_dtype),
                 tiled_terms(a, a.router_dtype))
      .bytes;
}

}  // namespace octile::router
