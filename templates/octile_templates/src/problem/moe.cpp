#include "problem/moe.hpp"

#include <cmath>

#include "problem/checks.hpp"

namespace octile {
namespace {

constexpr double kMostChunkElements = 0x1p34;  // kernels count runs of 16 in 32 bits

void check_sizes(const MoeProblem& p) {
  require(p.hidden % 16 == 0, "hidden is ", p.hidden,
          "; it must be a multiple of 16, so pad x and the weights");
  require(p.inner % 16 == 0 && p.inner > 0, "inner is ", p.inner,
          "; it must be a positive multiple of 16, so pad the weights");
  const double rows = 1.0 * smaller(p.tokens, OCTILE_MOE_CHUNK_TOKENS) * larger(p.top_k, 1);
  require_support(
      rows * round_up(larger(p.hidden, p.inner), 128) <= kMostChunkElements,
      "tokens x top_k rows of hidden or inner are over 2^34 elements; pass fewer tokens at a time");
}

void check_input(const octile_operand& x, const MoeProblem& p, bool planning) {
  require(x.dtype >= OCTILE_BFLOAT16 && x.dtype <= OCTILE_E5M2, "x.dtype is ", x.dtype,
          "; use OCTILE_BFLOAT16, OCTILE_FLOAT16, OCTILE_FLOAT32 or an FP8 type");
  if (p.is_cast()) {
    require(x.block_rows == 1, "x.block_rows is ", x.block_rows,
            "; an FP8 x needs a scale for each 1 x 128");
    return check_operand(x, {}, "x", p.tokens, p.hidden, 1, planning);
  }
  if (p.is_empty()) return;
  check_address(x.data, 16, !planning, "x", ".data");
  check_stride(p.tokens, x.row_stride, 16 / element_bytes(x.dtype), "x", "row_stride");
}

bool has_narrow_offsets(const octile_operand& operand, const octile_format& format, int rows,
                        int k) {
  const Scales s = describe_scales(operand, format, rows, k, 1);
  const double last_scale = 1.0 * (rows >> s.shift) * s.row_stride + 1.0 * (k / 128) * s.k_stride;
  return 1.0 * rows * operand.row_stride + k < 0x1p31 && last_scale < 0x1p31;
}

Problem grouped_problem(const MoeProblem& layer, int n, int k, const WeightForm& b) {
  Problem p = {};
  p.layout = OCTILE_OFFSETS;
  p.m = layer.choices();
  p.n = n;
  p.k = k;
  p.batch = layer.experts;
  p.alignment = 1;
  p.expected_m =
      clamp<double>(std::round(layer.expected_rows() / layer.expected_experts()), 1, p.m);
  p.a_block_rows = 1;
  p.b = b;
  p.a_dtype = OCTILE_E4M3;
  p.out_dtype = OCTILE_BFLOAT16;
  p.out_aligned = true;
  return p;
}

}  // namespace

double MoeProblem::expected_rows() const {
  return choices() * smaller(1.0 * experts / all_experts, 1.0);
}

double MoeProblem::expected_experts() const {
  const double passed_over = std::pow(larger(1 - 1.0 * top_k / all_experts, 0.0), tokens);
  return smaller(experts, all_experts) * (1 - passed_over);
}

MoeProblem check_moe(const octile_moe_args& args, bool planning) {
  MoeProblem p = {};
  p.tokens = checked_size(args.tokens, "tokens");
  p.top_k = checked_size(args.top_k, "top_k", kMostTopK);
  p.experts = checked_size(args.experts, "experts", OCTILE_MOST_EXPERTS);
  p.all_experts = args.expert_map ? checked_size(args.all_experts, "all_experts") : p.experts;
  p.hidden = checked_size(args.hidden, "hidden");
  p.inner = checked_size(args.inner, "inner", kMaxSize / 2);
  p.x_dtype = args.x.dtype;
  p.ungated = args.activation.ungated != 0;
  check_sizes(p);
  check_input(args.x, p, planning);
  const bool reads = !p.is_empty() && !p.gives_zeros();
  check_weights(args.gate_up, args.gate_up_format, "gate_up", p.gate_up_rows(), p.hidden,
                reads ? p.experts : 0, planning);
  check_weights(args.down, args.down_format, "down", p.hidden, p.inner, reads ? p.experts : 0,
                planning);
  check_ids(args.expert_ids, args.ids_dtype, reads && !planning);
  check_floats(args.weights, args.weights_dtype, reads && !planning, "weights");
  check_address(args.expert_map, sizeof(int32_t), false, "", "expert_map");
  if (args.gate_up_bias)
    check_floats(args.gate_up_bias, args.gate_up_bias_dtype, false, "gate_up_bias");
  if (args.down_bias) check_floats(args.down_bias, args.down_bias_dtype, false, "down_bias");
  check_activation(args.activation);
  check_token_output(args.out, p.tokens, p.hidden, planning);
  p.gate_up = weight_form(args.gate_up, args.gate_up_format, p.gate_up_rows(), p.hidden);
  p.down = weight_form(args.down, args.down_format, p.hidden, p.inner);
  if (reads) {
    p.path = input_path(args.x, "x", p.tokens,
                        {{"gate_up", args.gate_up, args.gate_up_format, p.gate_up_rows(), p.hidden},
                         {"down", args.down, args.down_format, p.hidden, p.inner}},
                        args.options.cast_input);
  }
  p.weights_on_input = args.weights_on_input != 0;
  p.narrow_x =
      (p.is_cast() ? 1.0 * args.x.row_stride : p.hidden) * OCTILE_MOE_CHUNK_TOKENS < 0x1p31;
  p.narrow_weights =
      reads && has_narrow_offsets(args.gate_up, args.gate_up_format, p.gate_up_rows(), p.hidden) &&
      has_narrow_offsets(args.down, args.down_format, p.hidden, p.inner);
  return p;
}

void check_overlaps(const octile_moe_args& a, const MoeProblem& p, int64_t workspace_bytes) {
  if (p.gives_zeros()) return;  // nothing is read
  const Footprint out("out", a.out.data, element_bytes(a.out.dtype),
                      {{p.tokens, a.out.row_stride}, {p.hidden}});
  const Footprint workspace("workspace", a.workspace, 1,
                            {{smaller(workspace_bytes, a.workspace_bytes)}});
  const bool in_place = a.out.data == a.x.data && a.out.dtype == a.x.dtype &&
                        (p.tokens == 1 || a.out.row_stride == a.x.row_stride);
  const int64_t choices = int64_t{p.tokens} * p.top_k, experts = p.experts;
  check_apart_from_weight({workspace, out}, {"gate_up", "gate_up.scale"}, a.gate_up,
                          a.gate_up_format, experts, p.gate_up_rows(), p.hidden);
  check_apart_from_weight({workspace, out}, {"down", "down.scale"}, a.down, a.down_format, experts,
                          p.hidden, p.inner);
  check_apart(
      {workspace, out},
      {in_place ? Footprint() : data_of("x", a.x, 1, p.tokens, p.hidden),
       p.is_cast() ? scales_of("x.scale", a.x, {}, 1, p.tokens, p.hidden) : Footprint(),
       {"expert_ids", a.expert_ids, id_bytes(a.ids_dtype), {{choices}}},
       {"weights", a.weights, element_bytes(a.weights_dtype), {{choices}}},
       {"expert_map", a.expert_map, sizeof(int32_t), {{p.all_experts}}},
       {"gate_up_bias",
        a.gate_up_bias,
        element_bytes(a.gate_up_bias_dtype),
        {{experts * p.gate_up_rows()}}},
       {"down_bias", a.down_bias, element_bytes(a.down_bias_dtype), {{experts * p.hidden}}}});
}

int gated_epilogue() {
  int epilogue = 0;
  while (!MoeSteps{epilogue, true}.takes_gate_and_up()) ++epilogue;
  return epilogue;
}

Problem gate_up_problem(const MoeProblem& layer, const MoeSteps& steps) {
  Problem p = grouped_problem(layer, layer.gate_up_rows(), layer.hidden, layer.gate_up);
  if (layer.is_cast() || steps.uncast) p.a_dtype = layer.x_dtype;
  p.epilogue = steps.epilogue;
  p.gathers = steps.gathers;
  return p;
}

Problem down_problem(const MoeProblem& layer, const MoeSteps& steps) {
  Problem p = grouped_problem(layer, layer.hidden, layer.inner, layer.down);
  if (steps.uncast) p.a_dtype = OCTILE_BFLOAT16;
  return p;
}

}  // namespace octile
