#include "octile/gemm/correction.hpp"

#include <algorithm>
#include <cmath>

#include "octile/tuned/launch.hpp"

namespace octile {

Features features_of(const Problem& p, const GemmInstance& instance, const Settings& settings,
                     const Device& device) {
  const CostTerms terms = cost_terms(p, instance, settings, device);
  const tuned::Schedule s = tuned::make_schedule(p, instance, settings);
  const double scale = terms[kBottleneck] + terms[kLaunch];
  const double m = larger(p.rows_per_matrix(), 1), k = p.depth_per_matrix();
  const double down = std::ceil(m / s.tile_m), across = ceil_div(p.n, s.tile_n);
  const double waves = p.batch * down * across * s.cluster_k / settings.sm_count;
  const auto whole = [](int value) { return static_cast<double>(value); };
  const std::array<double, kFacts> facts = {m,
                                            whole(p.n),
                                            k,
                                            k / s.cluster_k,
                                            whole(p.n & -p.n),
                                            whole(s.tile_m),
                                            whole(s.tile_n),
                                            whole(s.cluster_m),
                                            whole(s.cluster_n),
                                            whole(instance.tuned->resident),
                                            whole(instance.tuned->scale_bytes),
                                            whole(settings.schedule),
                                            whole(settings.splits),
                                            whole(s.keeping_stages),
                                            down,
                                            across,
                                            waves,
                                            waves / instance.tuned->resident,
                                            m / (down * s.tile_m),
                                            whole(p.batch)};
  Features features;
  std::transform(terms.begin(), terms.end(), features.begin(),
                 [&](double term) { return term / scale; });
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
