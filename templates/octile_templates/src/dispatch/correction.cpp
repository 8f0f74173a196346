#include "dispatch/correction.hpp"

#include <algorithm>
#include <cmath>

namespace octile {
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
