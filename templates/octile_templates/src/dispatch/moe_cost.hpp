// Predicts an expert layer's time from plain terms: bytes, products and the last tile.
//
// The GEMMs have their own estimate, apart from cost_model.hpp: in a layer they draw their tiles
// from a counter, start behind the sort, and meet the uneven groups of a real router.
#pragma once

#include "dispatch/moe_workspace.hpp"
#include "families/gemm.hpp"
#include "host/device.hpp"

namespace octile {

// All but the GEMMs. For direct steps that is the whole layer.
double estimate_steps_us(const MoeProblem& problem, const MoeSteps& steps, const Device& device);

// `gemm` has the expected rows as its m, and the experts that get any as its batch.
double estimate_layer_gemm_us(const MoeProblem& layer, const Problem& gemm,
                              const GemmInstance& instance, const Settings& settings,
                              const Device& device);

// What it costs to run the second GEMM on other code than the first, which is still in the caches.
double switching_us(const GemmInstance& first, const GemmInstance& second);

}  // namespace octile
