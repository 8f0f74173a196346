#include "dispatch/cost_model.hpp"

#include <numeric>

namespace octile {
double estimate_us(const Problem& p, const GemmInstance& instance, const Settings& settings,
                   const Device& device) {
  if (p.is_empty()) return 0;
  const CostTerms terms = instance.family->cost_terms(p, instance, settings, device);
  const CostTerms& weights = cost_weights()[&instance - gemm_instances().data()];
  return std::inner_product(terms.begin(), terms.end(), weights.begin(), 0.0);
}

}  // namespace octile
