// The router family: from the checked arguments of octile_select_experts to its launches.
#pragma once

#include "families/router/instance.hpp"
#include "host/device.hpp"
#include "octile/moe/router/params.hpp"

namespace octile::router {

// Where the intermediates lie, as offsets in bytes. The logits come first.
struct Workspace {
  int64_t squares, x_terms, router_terms, bytes;
};

struct Plan {
  const Instance* instance;  // null if the call only normalizes
  int tile_tokens, tile_experts;
  int x_terms, router_terms;  // the bfloat16 terms that each is split into first; see `terms_of`
  int steps, split_steps, splits;
  bool chooses_by_cta;
  Workspace workspace;
};

// These are for calls with tokens. They throw if this build lacks the instance.
Plan plan(const octile_select_experts_args& args, const Device& device);
int64_t workspace_bound(const octile_select_experts_args& args);

void launch(const octile_select_experts_args& args, int shared_experts, const Plan& plan,
            const Device& device);

// The pairs of terms that matter in float32, as TiledParams lists them, and their number.
struct TermPairs {
  uint32_t list;
  int count;
};

TermPairs term_pairs(const Plan& plan);

inline int pitch_of(const octile_select_experts_args& args) {
  return round_up(args.experts, kBand);
}

}  // namespace octile::router
