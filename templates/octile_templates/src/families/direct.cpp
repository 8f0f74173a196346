// The direct family: an expert layer for a few tokens, as two matrix-vector kernels.
#include "families/direct.hpp"

#include "families/cost_terms.hpp"
#include "families/layer.hpp"
#include "octile/moe/direct/params.hpp"

namespace octile::direct {
namespace {

constexpr int kMostChoices = 64;
// A warp's set-up takes about as long as this many K blocks.
constexpr int kFewestWarpBlocks = 3;
// Past one wave, larger CTAs stream a long K faster. They keep this many blocks for each warp.
constexpr int kStreamingWarps = 8, kStreamingWarpBlocks = 4;

const Variant& variant_of(const LayerInstance& instance) {
  return *static_cast<const Variant*>(instance.variant);
}

Matrices matrices_of(const octile_operand& m, const octile_format& format, int rows, int k,
                     int experts) {
  const Scales s = describe_scales(m, format, rows, k, experts);
  return {static_cast<const char*>(m.data),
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
}

// The warps that share a tile's K blocks: enough that the CTAs on an SM fill its `sm_warps`.
int warps_for(int blocks, int ctas_per_sm, int most_warps, int sm_warps) {
  const int wanted =
      larger(sm_warps / ctas_per_sm, clamp(blocks / kStreamingWarpBlocks, 1, kStreamingWarps));
  const int share = ceil_div(blocks, smaller(wanted, most_warps));
  return smaller(ceil_div(blocks, clamp(share, kFewestWarpBlocks, kRunBlocks)), most_warps);
}

// Writes `vectors` rows of the output, each of which adds up the products of `slots` matrices.
void launch_product(const MoeCall& call, const Variant& variant, const Kernels& kernels,
                    int plain_input, Params p, int vectors, int slots, bool is_gated) {
  p.choices = call.choices();
  p.tile_step = is_gated ? kTileRows / 2 : kTileRows;
  p.lower_offset = is_gated ? p.rows / 2 : kTileRows / 2;
  p.row_tiles = Divisor::of(p.rows / kTileRows);
  p.blocks = Divisor::of(MoeCall::blocks_of(p.x.length));
  p.tiles = vectors * p.row_tiles.value;
  p.tile_blocks = slots * p.blocks.value;
  const int ctas = call.limits_sms ? smaller(p.tiles, call.queue.sm_count) : p.tiles;
  const int type = p.matrices.scale_type, plain_warps = variant.threads / 32;
  const bool is_plain = (type == OCTILE_SCALES_FLOAT32 || type == kPackedScales) &&
                        p.x.dtype == plain_input && !call.limits_sms &&
                        p.tile_blocks <= kRunBlocks * plain_warps;
  const int most_warps = most_threads(variant.threads, is_plain) / 32;
  const int sm_warps = most_threads(variant.threads * variant.ctas_per_sm, is_plain) / 32;
  const int warps =
      warps_for(p.tile_blocks, ceil_div(ctas, call.queue.sm_count), most_warps, sm_warps);
  call.queue.launch(is_plain ? kernels.plain : kernels.general, ctas, 32 * warps, 0, p);
}

class Family final : public LayerFamily {
  const char* unsupported_reason(const MoeRequest& r,
                                 const LayerInstance& instance) const override {
    const MoeProblem& p = r.problem;
    if (r.gate_up.batch_invariant)
      return "it adds in another order than the GEMMs, so it can't be batch_invariant";
    for (const WeightForm& form : {p.gate_up, p.down}) {
      if (variant_of(instance).kernels[form.format].gate_up.plain) continue;
      return form.record().packing == Packing::kFold
                 ? "it takes weights of this format only from octile.pack"
                 : "it was built for other formats of the weights";
    }
    if (r.steers_gemms()) return "it runs both GEMMs itself, and splits neither";
    if (p.choices() > kMostChoices) return "it takes at most 64 choices, tokens times top_k";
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
    // Each CTA casts its token, or that token's activations, for itself.
    return c.direct_us + weights_us(p.gate_up, p.parts()) + weights_us(p.down, 1) +
           c.direct_us_per_activation * p.choices() * p.inner +
           c.direct_us_per_input * p.tokens * p.hidden;
  }

  // The activations, in float32.
  int64_t workspace_bytes(const MoeProblem& p) const override {
    return int64_t{p.choices()} * p.inner * sizeof(float);
  }

  int launch_count() const override { return 2; }

  void launch(const MoeCall& call, const LayerInstance& instance) const override {
    const octile_moe_args& args = call.args;
    const MoeProblem& p = call.problem;
    const Variant& variant = variant_of(instance);
    Params first = {}, second = {};

    first.x = call.input();
    first.rows = p.gate_up_rows();
    first.matrices =
        matrices_of(args.gate_up, args.gate_up_format, first.rows, p.hidden, p.experts);
    first.choice_weights = call.weights(true);
    first.bias = {args.gate_up_bias, args.gate_up_bias_dtype};
    first.activation = with_defaults(args.activation);
    first.out = {args.workspace, p.inner, 0, OCTILE_FLOAT32, 0};

    second.x.data = static_cast<const char*>(args.workspace);
    second.x.row_stride = p.inner * sizeof(float);
    second.x.dtype = OCTILE_FLOAT32;
    second.x.length = p.inner;
    second.rows = p.hidden;
    second.matrices = matrices_of(args.down, args.down_format, second.rows, p.inner, p.experts);
    second.choice_weights = call.weights(false);
    second.bias = {args.down_bias, args.down_bias_dtype};
    second.out = args.out;

    launch_product(call, variant, variant.kernels[p.gate_up.format].gate_up, OCTILE_BFLOAT16, first,
                   p.choices(), 1, !args.activation.ungated);
    launch_product(call, variant, variant.kernels[p.down.format].down, OCTILE_FLOAT32, second,
                   p.tokens, p.top_k, false);
  }
};

}  // namespace

const LayerFamily& layer_family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::direct
