// The mixed family, whose host code fills this folder: uncast input times a packed 4-bit weight, at
// any size, in a linear or in an expert layer.
#pragma once

#include "families/gemm.hpp"
#include "families/mixed/variant.hpp"
#include "octile/gemm/mixed/params.hpp"

namespace octile::mixed {

inline const Variant& variant_of(const GemmInstance& instance) {
  return *static_cast<const Variant*>(instance.variant);
}

inline int warpgroups_of(const GemmInstance& instance) {
  return instance.tile_n / (kStripRows * variant_of(instance).strips);
}

// Gathering slows every tile of e4m3 products down. So where many tiles read a token, the cast
// writes it once for each of its rows.
inline bool gathers_in_cast(const Problem& p, const GemmInstance& instance) {
  constexpr int kRowsToGatherInCast = 2048;  // of the weight
  return p.gathers && instance.casts() && p.n >= kRowsToGatherInCast;
}

// A CTA's shared memory, with as many stages as fit.
Memory memory_of(const GemmInstance& instance, const WeightForm& weight);

class Family final : public GemmFamily {
  Traits traits() const override {
    return {.runs_every_size = true, .is_batch_invariant = true, .searches_schedules = true};
  }
  const char* unsupported_reason(const Request&, const GemmInstance&) const override;
  const char* unsupported_settings_reason(const Request&, const GemmInstance&,
                                          const Settings&) const override;
  bool is_modelled(const Request&) const override { return true; }
  std::optional<double> own_estimate_us(const Problem&, const GemmInstance&, const Settings&,
                                        const Device&) const override;
  double layer_us(const MoeProblem&, const Problem&, const GemmInstance&, const Settings&,
                  const Device&) const override;
  int64_t cast_bytes(const GemmInstance&, const Problem&, int64_t rows) const override;
  void launch(const GemmLaunch&) const override;
};

}  // namespace octile::mixed
