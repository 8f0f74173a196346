// The gemv family: dense GEMMs of a few rows. It reads any scales in place, and needs no workspace.
#include "families/gemm.hpp"
#include "octile/gemm/gemv/params.hpp"

namespace octile::gemv {
namespace {

constexpr int kLongestK = 1 << 30;  // its warps count columns past the end

const Variant& variant_of(const GemmInstance& instance) {
  return *static_cast<const Variant*>(instance.variant);
}

// The fewest warps that take K in as few rounds as all of the variant's would.
int warps_for(const Problem& problem, const Variant& variant) {
  const int batches = ceil_div(problem.k, kBlockK * variant.batch_blocks);
  return ceil_div(batches, ceil_div(batches, variant.warps));
}

class Family final : public GemmFamily {
  const char* unsupported_reason(const Request& r, const GemmInstance& instance) const override {
    const Problem& p = r.problem;
    if (p.layout != OCTILE_DENSE || p.batch > 1) return "it runs only dense problems of one matrix";
    if (p.m > instance.tile_m) return "it takes no more rows than its tile has";
    if (r.batch_invariant)
      return "it adds in another order than the tuned instances, so it can't be batch_invariant";
    if ((r.schedule || r.splits) && !r.kernel)
      return "its warps share K, whatever the schedule and the splits";
    if (p.limits_sms) return "it has a CTA for each tile, so it can't keep to sm_limit";
    return p.k == 0 || p.k > kLongestK ? "it needs K above 0, and at most 2^30" : nullptr;
  }

  // On large weights it streams more slowly than its estimate says.
  bool is_modelled(const Request& r) const override {
    const Problem& p = r.problem;
    return r.kernel || p.b.bytes_per_element() * p.n * p.k <= kMostGemvBytes;
  }

  // A warp waits for each batch that it loads, and an SM has only so many warps to hide that.
  CostTerms cost_terms(const Problem& p, const GemmInstance& instance, const Settings& settings,
                       const Device& device) const override {
    const Variant& variant = variant_of(instance);
    const int warps = warps_for(p, variant);
    const double sms = settings.sm_count, tiles = ceil_div(p.n, instance.tile_n);
    const double rounds = ceil_div(p.k, kBlockK * variant.batch_blocks * warps);
    const double waves = larger(tiles * warps / (sms * kGemvWarpsPerSm), 1.0);
    const double row_us = p.k / kBytesPerCycle / kCyclesPerUs;
    CostTerms t = {};
    t[kLaunch] = 1;
    t[kMemory] =
        p.n * p.b.bytes_per_element() * p.k / (kStreamedShare * device.memory_bytes_per_us);
    t[kBusiestSm] = std::ceil(tiles / sms) * instance.tile_n * row_us;
    t[kAverageSm] = tiles / sms * instance.tile_n * row_us;
    // Taller tiles are sampled only where they are needed, so fewer rows earn them nothing.
    t[kLoads] = std::ceil(tiles / sms) * (instance.tile_m > 8 ? instance.tile_m : p.m) * row_us;
    t[kLongestChain] = waves * rounds * kGemvBatchUs;
    t[kTileStores] = waves;
    t[kFirstBlocks] = rounds * kGemvBatchUs;
    t[kCrowding] = std::ceil(tiles / sms) * warps / kMostWarps;
    t[kBottleneck] = soft_maximum(t[kLongestChain], t[kMemory]);
    return t;
  }

  void launch(const GemmLaunch& call) const override {
    const octile_gemm_args& args = call.args;
    const Problem& problem = call.problem;
    const GemmInstance& instance = call.instance;
    const auto describe = [&](const octile_operand& operand, const octile_format& format,
                              int rows) {
      return Operand{static_cast<const char*>(operand.data), operand.row_stride,
                     describe_scales(operand, format, rows, problem.k, 1)};
    };
    const Params p = {describe(args.a, args.a_format, problem.m),
                      describe(args.b, args.b_format, problem.n),
                      problem.m,
                      problem.n,
                      problem.k,
                      bool(args.options.constant_b),
                      args.out,
                      {args.bias, args.bias_dtype}};
    const Variant& variant = variant_of(instance);
    const bool plain = p.a.scales.as_words && p.b.scales.as_words &&
                       (!problem.b.record().decodes || p.b.scales.are_packed());
    const int warps = warps_for(problem, variant);
    const int sums = warps * instance.tile_m * (instance.tile_n + kSumsPadding);
    launch_kernel(plain ? variant.plain_kernel : variant.kernel,
                  {dim3(ceil_div(problem.n, instance.tile_n)), 32 * warps,
                   int(sums * sizeof(float)), 1, args.options.pdl != OCTILE_OFF, args.stream},
                  p);
  }
};

}  // namespace

const GemmFamily& family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::gemv
