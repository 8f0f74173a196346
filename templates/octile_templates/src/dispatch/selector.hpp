// Chooses the instance and its settings: a measured rule if one fits, else the cost model's best,
// else anything legal.
#pragma once

#include "dispatch/rules.hpp"

namespace octile {

enum class Basis { kForced, kRule, kCostModel, kFallback };

struct Choice {
  const GemmInstance* instance = nullptr;
  Settings settings;
  double estimated_us = 0;
  Basis basis = Basis::kCostModel;
  RuleMatch match = {};  // under Basis::kRule
};

// Throws, with the reason, if nothing in this library can run the request.
Choice select(const Request& request, const Device& device);

}  // namespace octile
