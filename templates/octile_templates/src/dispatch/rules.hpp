// The measured rules in force: loaded ones first, then those built in.
#pragma once

#include <functional>
#include <memory>

#include "dispatch/request.hpp"
#include "dispatch/rule_file.hpp"

namespace octile {

// A rules file that the generator rendered into the library. Octile's own also serve other cards
// with as many SMs; a user's serve only the card they name.
struct BuiltInRules {
  const char* origin;
  const char* text;
  bool is_default;
};

const std::vector<BuiltInRules>& built_in_rules();

template <class Kind>
struct Match {
  std::shared_ptr<const RuleFile> file;  // owns the rule
  const Kind* rule = nullptr;
};

// Of the rules for the request's N, K and scales, the one with the smallest M at or above the
// request's. That M must be under twice as large, and have as many tiles.
Match<Rule> find_rule(const Request& request, const Device& device);

// Of the rules for the layer's sizes, the one with the fewest tokens at or above the layer's. They
// must be under twice as many, and fill as many tiles. Only rules that the caller `allows` count.
Match<LayerRule> find_layer_rule(const MoeProblem& problem, const Device& device,
                                 const std::function<bool(const LayerRule&)>& allows);

// Replaces the loaded rules with those in `path`, or with none if it is null.
void load_rules(const char* path);

// Which rules the current device ignores, and why: a line each.
std::string rules_warnings();

// Changes whenever rules are loaded.
int rules_generation();

}  // namespace octile
