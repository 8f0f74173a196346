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
  Match<Rule> match = {};  // under Basis::kRule
  bool widens = false;     // the instance runs on a 4-bit weight that is widened to FP8 first
};

// Throws if there is a `reason` why the instance that `option` names can't run.
void check_forced(const char* option, const char* name, const char* reason);

// Every instance and schedule that the request allows, with no estimates. Throws if there is none,
// with the reason; `option` is what the caller names an instance by.
std::vector<Choice> legal_choices(const Request& request, const char* option);

// The most that an instance takes for casting this many rows of an uncast problem, or fewer.
int64_t most_cast_bytes(const Request& request, int64_t rows);

// Throws as `legal_choices` does.
Choice select(const Request& request, const Device& device);

}  // namespace octile
