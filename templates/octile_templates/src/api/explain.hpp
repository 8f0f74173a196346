// Fills in a plan's `rule` and `reason`.
#pragma once

#include <cstdio>

#include "dispatch/selector.hpp"
#include "host/error.hpp"

namespace octile {

// `shape_of(rule)` words what a rule was measured on.
template <class Plan, class Kind, class ShapeOf>
void explain(Plan& plan, Basis basis, const Match<Kind>& match, ShapeOf shape_of) {
  constexpr size_t kLongestFileName = 44;  // leaves room for the line's number
  const auto write = [&](const std::string& rule, const std::string& reason) {
    std::snprintf(plan.rule, sizeof plan.rule, "%s", rule.c_str());
    std::snprintf(plan.reason, sizeof plan.reason, "%s", reason.c_str());
  };
  switch (basis) {
    case Basis::kForced:
      return write("forced", "options.kernel names the instance");
    case Basis::kFallback:
      return write("fallback", "no tuned instance in this library can run the problem");
    case Basis::kCostModel:
      return write("cost model", "no measured rule fits, and this has the shortest estimated time");
    case Basis::kRule:
      break;
  }
  const RuleFile& file = *match.file;
  std::string name = file.origin.substr(file.origin.rfind('/') + 1);
  if (name.size() > kLongestFileName) name = name.substr(0, kLongestFileName - 3) + "...";
  write(join("measured: ", name, ":", match.rule->line),
        join("the fastest for ", shape_of(*match.rule), " on ", file.card, ", at ", match.rule->us,
             " us"));
}

}  // namespace octile
