#include "dispatch/moe_cost.hpp"

#include "families/cost_terms.hpp"

namespace octile {
double estimate_steps_us(const MoeProblem& p, const MoeSteps& steps, const Device& device) {
  const LayerCosts& c = layer_costs(p.gate_up.format);
  const double rows = p.expected_rows(), token_elements = 1.0 * p.tokens * p.hidden;
  const double cast = steps.gathers ? token_elements : c.scatter_slowdown * rows * p.hidden;
  const double permute =
      steps.gathers && p.is_cast() ? 0 : token_elements * element_bytes(p.x_dtype) + cast;
  const double activate = steps.fuses_activation() ? 0 : 5 * rows * p.inner;
  const double combine = 2 * (rows * p.hidden + token_elements);
  return streaming_us(c, permute + activate + combine, device);
}

}  // namespace octile
