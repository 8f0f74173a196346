// The streaming family's GEMM: a linear's few rows.
#include "families/gemm.hpp"

#include "families/streaming/grid.hpp"
#include "launch/packed_weight.hpp"

namespace octile::streaming {
namespace {

constexpr int kMostTokenTiles = 2;

Grid grid_of(const Problem& p, const GemmInstance& instance) {
  const auto& [plain, activating] = *static_cast<const LinearVariant*>(instance.variant);
  return {kEpilogues[p.epilogue].activates ? activating : plain, p.n, p.k,
          ceil_div(p.m, kTileTokens), smaller(p.m, kTileTokens)};
}

class Family final : public GemmFamily {
  const char* unsupported_reason(const Request& r, const GemmInstance&) const override {
    const Problem& p = r.problem;
    if (p.layout != OCTILE_DENSE) return "it runs linears; streaming_moe instances run layers";
    if (p.m > kMostTokenTiles * kTileTokens) return "it takes at most twice its tile's rows";
    if ((r.schedule || r.splits) && !r.kernel && !r.batch_invariant)
      return "its warps share K, whatever the schedule and the splits";
    return options_reason(r.batch_invariant, p.limits_sms);
  }

  bool is_modelled(const Request&) const override { return true; }

  std::optional<double> own_estimate_us(const Problem& p, const GemmInstance& instance,
                                        const Settings& settings,
                                        const Device& device) const override {
    return layer_costs(p.b.format).streaming_launch_us +
           grid_of(p, instance).estimate_us(p.b, 1, 1, settings.sm_count, device);
  }

  void launch(const GemmLaunch& call) const override {
    const octile_gemm_args& args = call.args;
    const Problem& problem = call.problem;
    Params p = {};
    p.weight = describe_packed(args.b, args.b_format, problem.n, problem.k);
    p.x = static_cast<const char*>(args.a.data);
    p.x_row_stride = problem.m > 1 ? args.a.row_stride * sizeof(uint16_t) : 0;
    p.tokens = problem.m;
    p.reads_early = args.options.constant_b;
    p.out = args.out;
    p.bias = {args.bias, args.bias_dtype};
    p.activation = call.fusion.gate.activation;
    grid_of(problem, call.instance)
        .launch(p, problem.a_dtype, args.options.pdl != OCTILE_OFF, args.stream);
  }
};

}  // namespace

const GemmFamily& family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::streaming
