// The streaming family's expert layer, for a few tokens. One launch multiplies and activates each
// choice, and another sums each token's experts.
#include "families/layer.hpp"

#include "families/streaming/grid.hpp"
#include "launch/packed_weight.hpp"

namespace octile::streaming {
namespace {

constexpr int kMostChoices = 1024;

const LayerVariant& variant_of(const LayerInstance& instance) {
  return *static_cast<const LayerVariant*>(instance.variant);
}

Grid gate_up_grid(const MoeProblem& p, const LayerInstance& instance) {
  return {variant_of(instance).gate_up, p.gate_up_rows(), p.hidden, p.choices()};
}

Grid down_grid(const MoeProblem& p, const LayerInstance& instance) {
  return {variant_of(instance).down, p.hidden, p.inner, p.tokens, 1, p.top_k};
}

class Family final : public LayerFamily {
  const char* unsupported_reason(const MoeRequest& r,
                                 const LayerInstance& instance) const override {
    const MoeProblem& p = r.problem;
    const int format = variant_of(instance).format;
    if (p.gate_up.format != format || p.down.format != format)
      return "it was built for another format of the weights";
    if (r.steers_gemms()) return "it runs both GEMMs itself, and splits neither";
    if (p.choices() > kMostChoices) return "it takes at most 1,024 choices, tokens times top_k";
    return options_reason(r.gate_up.batch_invariant, r.gate_up.problem.limits_sms);
  }

  double estimate_us(const MoeProblem& p, const LayerInstance& instance,
                     const Device& device) const override {
    const auto step_us = [&](const Grid& grid, const WeightForm& weight) {
      return grid.estimate_us(weight, p.expected_rows() / p.choices(), p.expected_experts(),
                              device.sm_count, device);
    };
    return layer_costs(p.gate_up.format).streaming_layer_us +
           step_us(gate_up_grid(p, instance), p.gate_up) + step_us(down_grid(p, instance), p.down);
  }

  // The activations, in bfloat16.
  int64_t workspace_bytes(const MoeProblem& p) const override {
    return int64_t{smaller(p.choices(), kMostChoices)} * p.inner * sizeof(uint16_t);
  }

  int launch_count() const override { return 2; }

  void launch(const MoeCall& call, const LayerInstance& instance) const override {
    const octile_moe_args& args = call.args;
    const MoeProblem& p = call.problem;
    Params first = {}, second = {};
    first.choices = second.choices = call.choices();

    first.weight = describe_packed(args.gate_up, args.gate_up_format, p.gate_up_rows(), p.hidden);
    first.x = call.input().data;
    first.x_row_stride = call.input().row_stride;
    first.choice_weights = call.weights(true);
    first.bias = {args.gate_up_bias, args.gate_up_bias_dtype};
    first.activation = with_defaults(args.activation);
    first.out = {args.workspace, p.inner, 0, OCTILE_BFLOAT16, 0};

    second.weight = describe_packed(args.down, args.down_format, p.hidden, p.inner);
    second.x = static_cast<const char*>(args.workspace);
    second.x_row_stride = p.inner * sizeof(uint16_t);
    second.reads_early = true;  // the first launch releases it only after its own wait
    second.choice_weights = call.weights(false);
    second.bias = {args.down_bias, args.down_bias_dtype};
    second.out = args.out;

    gate_up_grid(p, instance).launch(first, p.x_dtype, call.queue.dependent, args.stream);
    down_grid(p, instance).launch(second, OCTILE_BFLOAT16, call.queue.dependent, args.stream);
  }
};

}  // namespace

const LayerFamily& layer_family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::streaming
