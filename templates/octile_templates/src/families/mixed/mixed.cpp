#include "families/mixed/mixed.hpp"

namespace octile::mixed {
namespace {

constexpr int kSmBytes = 228 * 1024, kReservedBytes = 1024;  // the system takes some of each CTA's
constexpr int kFewestStages = 2;

}  // namespace

Memory memory_of(const GemmInstance& instance, const WeightForm& form) {
  formats::PackedWeight weight = {};
  weight.entry_bytes = form.entry_bytes, weight.entry_shift = form.entry_shift;
  if (form.has_zero_points) weight.zero_points.data = "";  // only its presence counts
  return Memory::plan(instance.tile_n, warpgroups_of(instance), instance.tile_m,
                      element_bytes(instance.a_dtype), variant_of(instance).carry_registers, weight,
                      kSmBytes / variant_of(instance).ctas_per_sm - kReservedBytes);
}

const char* Family::unsupported_reason(const Request& r, const GemmInstance& instance) const {
  return memory_of(instance, r.problem.b).stages < kFewestStages
             ? "with this weight's scales, fewer than 2 stages fit its shared memory"
             : nullptr;
}

const char* Family::unsupported_settings_reason(const Request& r, const GemmInstance& instance,
                                                const Settings& s) const {
  if (s.schedule != OCTILE_SPLIT_K) return nullptr;
  const Problem& p = r.problem;
  if (p.layout != OCTILE_DENSE) return "it doesn't split K in an expert layer";
  if (s.splits > smaller(r.max_cluster, ceil_div(p.k, formats::kChunk)))
    return "split_k takes at most one split for each 128 of K, and no more than a cluster's CTAs";
  if (r.batch_invariant && !r.kernel)
    return "its tiles add their splits in different orders, so batch_invariant must keep K whole";
  if (p.limits_sms) return "split_k has a cluster for each tile, so it can't keep to sm_limit";
  return memory_of(instance, p.b).fits_splits(instance.tile_n, instance.tile_m, s.splits)
             ? nullptr
             : "the sums of so many splits don't fit its shared memory";
}

const GemmFamily& family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::mixed
