// An expert layer cut into chunks of tokens, each with its choice of kernels.
#pragma once

#include "dispatch/moe_selector.hpp"

namespace octile {

// The chunks run one after another, in the same workspace.
struct MoePlan {
  int full_chunks, last_tokens;  // the last chunk is never empty, unless the layer is
  MoeChoice full, last;

  const MoeChoice& first() const { return full_chunks > 0 ? full : last; }
  int64_t workspace_bytes() const { return larger(full.workspace_bytes, last.workspace_bytes); }
};

MoePlan find_moe_plan(const MoeRequest& request, const Device& device);

// Covers the plans of this request for up to its number of tokens.
int64_t moe_workspace_bound(const MoeRequest& request, const Device& device);

void run_moe_plan(octile_moe_args args, MoeProblem problem, const MoePlan& plan);

}  // namespace octile
