// The streaming family's GEMM: a linear's few rows, or those of each of a layer's sorted experts.
#include "families/gemm.hpp"

#include "families/streaming/grid.hpp"
#include "launch/packed_weight.hpp"

namespace octile::streaming {
namespace {

constexpr int kMostTokenTiles = 2;

Grid grid_of(const Problem& p, const GemmInstance& instance, int token_tiles, int tokens) {
  return {*static_cast<const Variant*>(instance.variant), p.n, p.k, token_tiles,
          smaller(tokens, instance.tile_m)};
}

class Family final : public GemmFamily {
  const char* unsupported_reason(const Request& r, const GemmInstance& instance) const override {
    const Problem& p = r.problem;
    // An expert may get any number of rows, so a forced instance takes them all.
    if (p.rows_per_matrix() > kMostTokenTiles * instance.tile_m && !(r.kernel && p.groups_rows()))
      return "it takes at most twice its tile's rows";
    if ((r.schedule || r.splits) && !r.kernel && !r.batch_invariant)
      return "its warps share K, whatever the schedule and the splits";
    return options_reason(r.batch_invariant, p.limits_sms);
  }

  bool is_modelled(const Request&) const override { return true; }

  std::optional<double> own_estimate_us(const Problem& p, const GemmInstance& instance,
                                        const Settings& settings,
                                        const Device& device) const override {
    return layer_costs(p.b.format).streaming_launch_us +
           grid_of(p, instance, ceil_div(p.m, instance.tile_m), p.m)
               .estimate_us(p.b, 1, 1, settings.sm_count, device);
  }

  double layer_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                  const Settings& settings, const Device& device) const override {
    double passes = 0;
    for (const int rows : likely_rows(p, layer.tokens))
      passes += 1.0 * ceil_div(rows, instance.tile_m) / kLikelyRows;
    return layer_costs(p.b.format).streaming_sorted_us +
           grid_of(p, instance, p.batch, p.expected_m)
               .estimate_us(p.b, passes, p.batch, settings.sm_count, device);
  }

  void launch(const GemmLaunch& call) const override {
    const auto& [args, problem, instance, settings, fusion, routing] = call;
    Params p = {};
    p.weight = describe_packed(args.b, args.b_format, problem.n, problem.k);
    p.x = static_cast<const char*>(args.a.data);
    const int x_rows = problem.gathers ? routing->tokens : problem.m;
    p.x_row_stride = x_rows > 1 ? args.a.row_stride * sizeof(uint16_t) : 0;
    p.step = routing ? kSorted : kDense;
    p.tokens = problem.m;
    p.reads_early = routing ? routing->is_ready : args.options.constant_b;
    p.gated = kEpilogues[problem.epilogue].activates;
    p.out = args.out;
    p.bias = p.gated ? fusion.gate.bias : Floats{args.bias, args.bias_dtype};
    p.activation = fusion.gate.activation;
    if (routing) {
      p.ends = args.groups, p.matrices = routing->group_experts;
      p.row_tokens = fusion.gather.row_tokens;
      p.input_weights = {routing->row_weights, OCTILE_FLOAT32};
    }
    grid_of(problem, instance, routing ? routing->groups : ceil_div(problem.m, instance.tile_m),
            problem.m)
        .launch(p, problem.a_dtype, args.options.pdl != OCTILE_OFF, args.stream);
  }
};

}  // namespace

const GemmFamily& family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::streaming
