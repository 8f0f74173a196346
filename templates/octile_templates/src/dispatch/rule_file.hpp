// The text format of measured rules, which `python -m octile.tune` writes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "families/layer.hpp"

namespace octile {

// The fastest way measured to run one shape. m counts rows per group, and k columns per K group.
struct Rule {
  int layout, groups, m, n, k;
  int a_block_rows;
  WeightForm b;
  const GemmInstance* instance;
  Settings settings;
  double us;
  int line;
};

// The fastest plan measured for an expert layer. It has `whole`, or the two GEMMs.
struct LayerRule {
  int experts, top_k, tokens, hidden, inner;
  WeightForm b;  // of both weights
  const LayerInstance* whole;
  const GemmInstance *gate_up, *down;
  int gate_up_splits, down_splits;
  double us;
  int line;
};

struct RuleFile {
  std::string origin;
  std::string card;
  int sm_count = 0;
  std::vector<Rule> rules;
  std::vector<LayerRule> layer_rules;
  std::string warnings;  // a line for each instance that this library lacks
};

// Throws OCTILE_INVALID with the line and the cause.
RuleFile parse_rules(std::string_view text, const std::string& origin);

RuleFile read_rules(const char* path);

}  // namespace octile
