#include "families/tuned/tuned.hpp"

#include "launch/convert.hpp"

namespace octile::tuned {
namespace {

// Scattered scales slow a wide tile's K loop by a share of its time, and a repack costs a launch.
constexpr double kRepackFromUs = 12;
constexpr int kRepackFromRows = 48;
constexpr int kRepackFromDepth = 4096;  // even in a short GEMM, if each stage takes over 64 scales
constexpr int64_t kRepackLimit = 12'000'000;  // leaves stream-K a 256x128 tile for each SM

}  // namespace

const char* Family::unsupported_settings_reason(const Request& r, const GemmInstance&,
                                                const Settings& s) const {
  if (s.schedule != OCTILE_SPLIT_K) return nullptr;
  if (s.splits > kMaxSplits) {
    return "split_k takes at most 8 splits, the size of a cluster, though stream_k takes more";
  }
  if (s.splits > r.max_cluster) {
    return "its splits form a larger cluster than this green context or MIG slice can run";
  }
  return s.splits > r.sm_count ? "there are more splits than sm_limit allows" : nullptr;
}

GemmWorkspace Family::workspace(const octile_gemm_args&, const Request& r,
                                const GemmInstance& instance, const Settings& settings,
                                double estimated_us) const {
  const Problem& p = r.problem;
  const Variant& variant = variant_of(instance);
  // Instances with several CTAs on an SM leave room for the next kernel to start early, and a
  // repack's CTAs would take that room.
  const bool may_repack =
      p.layout == OCTILE_DENSE && variant.ctas_per_sm == 1 && !p.limits_sms && !r.avoids_workspace;
  const auto repack_bytes = [&](const ScaleShape& shape, int block_rows, int order) {
    const bool is_scattered = block_rows == 1 && !(order & kAlongRows);
    const bool is_long =
        estimated_us >= kRepackFromUs || (p.k >= kRepackFromDepth && shape.rows > 64);
    const bool pays = may_repack && is_scattered && is_long && shape.rows >= kRepackFromRows;
    return pays ? shape.packed_bytes() : 0;
  };
  GemmWorkspace w;
  w.a_scales.bytes = repack_bytes(a_scale_shape(p), p.a_block_rows, p.a_scale_order);
  if (!p.b.per_channel && !p.b.record().decodes) {
    w.b_scales.bytes = repack_bytes(b_scale_shape(p), p.b.block_rows, p.b_scale_order);
  }
  if (w.bytes() > kRepackLimit) w = {};
  // Stream-K hands over each partial tile's sums, with a flag for each warp.
  const Schedule s = make_schedule(p, instance, settings);
  w.kernel_bytes = int64_t{partial_tiles(s)} * cluster_size(s) *
                   (s.tile_m * s.tile_n * sizeof(float) + variant.math_warps * sizeof(uint32_t));
  return w;
}

const GemmFamily& family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::tuned
