// The tuned family, whose host code fills this folder.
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

inline int cluster_size(const Schedule& s) { return s.cluster_m * s.cluster_n * s.cluster_k; }

// Sets how a launch uses L2, and overlaps with its neighbours in the stream. None of it changes a
// result.
void shape_traffic(Params& params, const GemmLaunch& call);

// Whether a miss in L2 should also fetch the next K block.
bool reads_ahead(const Problem& problem, const Schedule& schedule);

class Family final : public GemmFamily {
  Traits traits() const override {
    return {.runs_every_size = true,
            .is_batch_invariant = true,
            .searches_schedules = true,
            .scales_channels = true};
  }
  const char* unsupported_settings_reason(const Request&, const GemmInstance&,
                                          const Settings&) const override;
  bool is_modelled(const Request&) const override { return true; }
  CostTerms cost_terms(const Problem&, const GemmInstance&, const Settings&,
                       const Device&) const override;
  std::optional<Facts> facts(const Problem&, const GemmInstance&, const Settings&) const override;
  double layer_us(const MoeProblem&, const Problem&, const GemmInstance&, const Settings&,
                  const Device&) const override;
  double switching_us(const GemmInstance&, const GemmInstance&) const override;
  GemmWorkspace workspace(const octile_gemm_args&, const Request&, const GemmInstance&,
                          const Settings&, double estimated_us) const override;
  void launch(const GemmLaunch&) const override;
};

}  // namespace octile::tuned
