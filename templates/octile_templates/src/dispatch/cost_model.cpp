#include "dispatch/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace octile {
double estimate_us(const Problem& p, const GemmInstance& instance, const Settings& settings,
                   const Device& device) {
  if (p.is_empty()) return 0;
  if (const auto us = instance.family->own_estimate_us(p, instance, settings, device)) return *us;
  const CostTerms terms = instance.family->cost_terms(p, instance, settings, device);
  const CostTerms& weights = cost_weights()[&instance - gemm_instances().data()];
  return std::inner_product(terms.begin(), terms.end(), weights.begin(), 0.0);
}

Features features_of(const CostTerms& terms, const Facts& facts) {
  Features features;
  for (int i = 0; i < kCostTerms; ++i)
    features[i] = terms[i] / (terms[kBottleneck] + terms[kLaunch]);
  std::copy(facts.begin(), facts.end(), features.begin() + kCostTerms);
  return features;
}

double correction(const Features& features) {
  double sum = 0;
  for (const Tree& tree : correction_trees()) {
    int node = 0;
    while (node < Tree::kNodes) {
      node = 2 * node + 1 + (features[tree.features[node]] > tree.thresholds[node]);
    }
    sum += tree.leaves[node - Tree::kNodes];
  }
  return std::exp(sum);
}

}  // namespace octile
