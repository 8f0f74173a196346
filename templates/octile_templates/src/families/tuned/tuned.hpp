// The host side of the tuned kernels.
#pragma once

#include "families/gemm.hpp"
#include "octile/gemm/tuned/params.hpp"

namespace octile::tuned {

inline const Variant& variant_of(const GemmInstance& instance) {
  return *static_cast<const Variant*>(instance.variant);
}

// The tiling, the grid and the split of K. The routing's address is left for the launch to fill in.
Schedule make_schedule(const Problem& problem, const GemmInstance& instance,
                       const Settings& settings);

// The workspace that stream-K needs.
int64_t partials_bytes(const Schedule& schedule, const Variant& variant);

// These are the family's answers of the same names.
CostTerms cost_terms(const Problem& problem, const GemmInstance& instance, const Settings& settings,
                     const Device& device);
Facts facts(const Problem& problem, const GemmInstance& instance, const Settings& settings);
double layer_us(const MoeProblem& layer, const Problem& problem, const GemmInstance& instance,
                const Settings& settings, const Device& device);
void launch(const GemmLaunch& call);

}  // namespace octile::tuned
