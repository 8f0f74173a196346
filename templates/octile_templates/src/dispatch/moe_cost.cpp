// The constants were measured on an H100 SXM.
#include "dispatch/moe_cost.hpp"

#include "host/tensor_map.hpp"

namespace octile {
namespace {

constexpr double kLaunchUs = 2, kDirectUs = 3.5;
constexpr double kStreamedShare = 0.9;  // of the memory's peak rate

}  // namespace

double estimate_steps_us(const MoeProblem& p, const MoeSteps& steps, const Device& device) {
  const double bytes_per_us = kStreamedShare * device.memory_bytes_per_us;
  const double rows = p.expected_rows(), token_elements = 1.0 * p.tokens * p.hidden;
  if (steps.direct) return kDirectUs + rows * 3 * p.inner * p.hidden / bytes_per_us;
  const double cast = steps.gathers ? token_elements : rows * p.hidden;
  const double permute =
      steps.gathers && p.is_cast() ? 0 : token_elements * element_bytes(p.x_dtype) + cast;
  const double activate = steps.gated ? 0 : rows * p.inner * 5;
  const double combine = 2 * (rows * p.hidden + token_elements);
  return (steps.gated ? 2 : 3) * kLaunchUs + (permute + activate + combine) / bytes_per_us;
}

}  // namespace octile
