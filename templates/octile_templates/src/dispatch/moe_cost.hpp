// Predicts the time of the kernels around an expert layer's GEMMs, from the bytes that they move.
#pragma once

#include "host/device.hpp"
#include "problem/moe.hpp"

namespace octile {

double estimate_steps_us(const MoeProblem& problem, const MoeSteps& steps, const Device& device);

}  // namespace octile
