// Predicts what an expert layer takes beside its GEMMs.
#pragma once

#include "host/device.hpp"
#include "launch/moe_workspace.hpp"

namespace octile {

// For direct steps, which have no GEMMs, that is the whole layer.
double estimate_steps_us(const MoeProblem& problem, const MoeSteps& steps, const Device& device);

}  // namespace octile
