// The direct family: an expert layer for a few tokens, as two matrix-vector kernels.
#include "families/direct.hpp"

#include "families/cost_terms.hpp"
#include "families/layer.hpp"
#include "octile/moe/direct/params.hpp"

namespace octile::direct {
namespace {

constexpr int kMostSharedBytes = 200 * 1024;
// About what memory delivers between the end of the first kernel and the start of the second.
constexpr int kHandOverPrefetchBytes = 6'000'000;

const Variant& variant_of(const LayerInstance& instance) {
  return *static_cast<const Variant*>(instance.variant);
}

// Multiplies `vectors` rows of `depth` elements by the chosen experts of `m`.
void launch_product(const MoeCall& call, const Variant& variant, const void* kernel, Params params,
                    const octile_operand& m, const octile_format& format, int rows, int depth,
                    int vectors) {
  const Scales s = describe_scales(m, format, rows, depth, call.problem.experts);
  params.matrices = {static_cast<const char*>(m.data),
                     s.data,
                     m.batch_stride,
                     s.batch_stride,
                     uint32_t(m.row_stride),
                     uint32_t(s.row_stride),
                     uint32_t(s.k_stride),
                     s.type,
                     s.shift,
                     s.mx_stride,
                     s.as_words};
  params.depth = depth;
  params.pairs = Divisor::of(rows / 2);
  params.blocks = Divisor::of(MoeCall::blocks_of(depth));
  const int ctas = call.queue.sm_count * (call.limits_sms ? 1 : variant.ctas_per_sm);
  const int busy_warps =
      smaller<int64_t>(int64_t{call.problem.tokens} * (rows / 2), ctas * variant.threads / 32);
  params.prefetch_blocks = ceil_div(kHandOverPrefetchBytes, 2 * route::kBlock * busy_warps);
  const int shared_bytes = vectors * params.blocks.value * kBlockBytes;
  call.queue.launch(kernel, ctas, variant.threads, shared_bytes, params);
}

class Family final : public LayerFamily {
  const char* unsupported_reason(const MoeRequest& r,
                                 const LayerInstance& instance) const override {
    const MoeProblem& p = r.problem;
    if (r.gate_up.batch_invariant)
      return "it adds in another order than the GEMMs, so it can't be batch_invariant";
    for (const WeightForm& form : {p.gate_up, p.down}) {
      if (variant_of(instance).kernels[form.format].gate_up) continue;
      return form.record().packing == Packing::kFold
                 ? "it takes weights of this format only from octile.pack"
                 : "it was built for other formats of the weights";
    }
    if (r.steers_gemms()) return "it runs both GEMMs itself, and splits neither";
    if (p.choices() > kMostChoices) return "it takes at most 64 choices, tokens times top_k";
    const int64_t blocks = larger(int64_t{p.tokens} * MoeCall::blocks_of(p.hidden),
                                  int64_t{p.choices()} * MoeCall::blocks_of(p.inner));
    if (blocks * kBlockBytes > kMostSharedBytes)
      return "the tokens or their activations don't fit its shared memory";
    return p.narrow_weights ? nullptr : "an expert's weights span over 2 GB";
  }

  double estimate_us(const MoeProblem& p, const LayerInstance&,
                     const Device& device) const override {
    const auto weights_us = [&](const WeightForm& form, int matrices) {
      const double bytes =
          form.bytes_per_element() * p.expected_rows() * matrices * p.inner * p.hidden;
      const LayerCosts& own = layer_costs(form.format);
      return own.direct_slowdown * streaming_us(own, bytes, device);
    };
    const LayerCosts& c = layer_costs(p.gate_up.format);
    // Every CTA casts all tokens and all activations for itself.
    return c.direct_us + weights_us(p.gate_up, p.parts()) + weights_us(p.down, 1) +
           c.direct_us_per_activation * p.choices() * p.inner +
           c.direct_us_per_input * p.tokens * p.hidden;
  }

  // The first kernel's result, in bfloat16.
  int64_t workspace_bytes(const MoeProblem& p) const override {
    return int64_t{p.choices()} * p.gate_up_rows() * sizeof(uint16_t);
  }

  int launch_count() const override { return 2; }

  void launch(const MoeCall& call, const LayerInstance& instance) const override {
    const octile_moe_args& args = call.args;
    const MoeProblem& p = call.problem;
    const Variant& variant = variant_of(instance);
    Params params = {};
    params.choices = call.choices();
    params.x = call.input();
    params.gate_up = call.gate_up_at(args.workspace);
    params.input_weights = call.weights(true);
    params.output_weights = call.weights(false);
    params.down_bias = {args.down_bias, args.down_bias_dtype};
    params.out = args.out;
    params.tokens = p.tokens;
    launch_product(call, variant, variant.kernels[p.gate_up.format].gate_up, params, args.gate_up,
                   args.gate_up_format, p.gate_up_rows(), p.hidden, p.tokens);
    launch_product(call, variant, variant.kernels[p.down.format].down, params, args.down,
                   args.down_format, p.hidden, p.inner, p.choices());
  }
};

}  // namespace

const LayerFamily& layer_family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::direct
