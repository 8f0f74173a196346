// Predicts an instance's time as a weighted sum of the terms that its family gives.
#pragma once

#include "families/gemm.hpp"

namespace octile {

// The weights of each instance in gemm_instances(), which the generator renders.
const std::vector<CostTerms>& cost_weights();

double estimate_us(const Problem& problem, const GemmInstance& instance, const Settings& settings,
                   const Device& device);

}  // namespace octile
