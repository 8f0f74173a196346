#include "dispatch/correction.hpp"

#include <algorithm>
#include <cmath>

#include "families/tuned/tuned.hpp"

namespace octile {
namespace {

template <class... Values>
std::array<float, sizeof...(Values)> floats(Values... values) {
  return {static_cast<float>(values)...};
}

}  // namespace

Features features_of(const Problem& p, const GemmInstance& instance, const Settings& settings,
                     const Device& device) {
  const CostTerms terms = cost_terms(p, instance, settings, device);
  const tuned::Schedule s = tuned::make_schedule(p, instance, settings);
  const double scale = terms[kBottleneck] + terms[kLaunch];
  const double m = larger(p.rows_per_matrix(), 1), k = p.depth_per_matrix();
  const double down = std::ceil(m / s.tile_m), across = ceil_div(p.n, s.tile_n);
  const double waves = p.matrices_with_rows() * down * across * s.cluster_k / settings.sm_count;
  const tuned::Variant& variant = *instance.tuned;
  const auto facts =
      floats(m, p.n, k, k / s.cluster_k, p.n & -p.n,  //
             s.tile_m, s.tile_n, s.cluster_m, s.cluster_n, variant.ctas_per_sm, variant.scale_bytes,
             settings.schedule, settings.splits, s.stationary_stages,  //
             down, across, waves, waves / variant.ctas_per_sm, m / (down * s.tile_m),
             p.matrices_with_rows());
  static_assert(facts.size() == kFacts);
  Features features;
  for (int i = 0; i < kCostTerms; ++i) features[i] = terms[i] / scale;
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
