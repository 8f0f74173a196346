// Predicts a tuned instance's time from its waves, bytes and tensor-core work.
#pragma once

#include "octile/gemm/instance.hpp"
#include "octile/gemm/problem.hpp"

namespace octile {

double estimate_us(const Problem& problem, const GemmInstance& instance, const Settings& settings);

}  // namespace octile
