// Plans one chunk of an expert layer as a whole: by a measured rule if one fits, else by the
// shortest estimate over all ways to feed, activate and multiply.
#pragma once

#include "dispatch/moe_launch.hpp"
#include "dispatch/selector.hpp"

namespace octile {

struct MoeChoice {
  MoeLaunches launches = {};
  int64_t workspace_bytes = 0;
  double estimated_us = 0;
  Basis basis = Basis::kCostModel;
  Match<LayerRule> match = {};  // under Basis::kRule
};

// Throws, with the reason, if nothing in this library can run the request.
MoeChoice select_moe(const MoeRequest& request, const Device& device);

}  // namespace octile
