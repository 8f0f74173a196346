// Predicts an instance's time as a weighted sum of the terms that its family gives. Regression
// trees that were fitted to the errors correct it. They catch what no sum of terms does, such as a
// schedule that suits one tile only at some sizes.
#pragma once

#include "families/gemm.hpp"

namespace octile {

// The weights of each instance in gemm_instances(), which the generator renders.
const std::vector<CostTerms>& cost_weights();

double estimate_us(const Problem& problem, const GemmInstance& instance, const Settings& settings,
                   const Device& device);

// Each term divided by the bottleneck, and then the facts.
using Features = std::array<float, kCostTerms + kFacts>;

Features features_of(const CostTerms& terms, const Facts& facts);

// A full binary tree. Node i leads to 2i + 1, or to 2i + 2 if its feature is above its threshold.
struct Tree {
  static constexpr int kNodes = 63;
  uint8_t features[kNodes];
  float thresholds[kNodes];
  float leaves[kNodes + 1];  // logarithms of factors
};

// The generator renders them.
const std::vector<Tree>& correction_trees();

// What to multiply an estimate by.
double correction(const Features& features);

}  // namespace octile
