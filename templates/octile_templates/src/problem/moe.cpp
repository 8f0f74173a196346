#include "problem/moe.hpp"

#include <cmath>

#include "host/error.hpp"
#include "host/tensor_map.hpp"
#include "problem/checks.hpp"
#include "problem/footprint.hpp"

namespace octile {
namespace {

constexpr int kMostTopK = 1024;
constexpr double kMostChunkElements = 0x1p34;  // kernels count runs of 16 in 32 bits

void check_limit(int64_t value, int64_t most, const char* name) {
  if (value > most) fail(OCTILE_UNSUPPORTED, name, " is ", value, "; the limit is ", most);
}

void check_sizes(const MoeProblem& p) {
  require(p.hidden % 16 == 0, "hidden is ", p.hidden,
          "; it must be a multiple of 16, so pad x and the weights");
  require(p.inner % 16 == 0 && p.inner > 0, "inner is ", p.inner,
          "; it must be a positive multiple of 16, so pad the weights");
  check_limit(p.inner, kMaxSize / 2, "inner");
  check_limit(p.top_k, kMostTopK, "top_k");
  check_limit(p.experts, OCTILE_MOST_EXPERTS, "experts");
  const double rows = 1.0 * smaller(p.tokens, OCTILE_MOE_CHUNK_TOKENS) * larger(p.top_k, 1);
  if (rows * round_up(larger(p.hidden, p.inner), 128) > kMostChunkElements) {
    fail(OCTILE_UNSUPPORTED,
         "tokens x top_k rows of hidden or inner are over 2^34 elements; pass fewer tokens at a "
         "time");
  }
}

void check_input(const octile_operand& x, const MoeProblem& p, bool planning) {
  require(x.dtype >= OCTILE_BFLOAT16 && x.dtype <= OCTILE_E5M2, "x.dtype is ", x.dtype,
          "; use OCTILE_BFLOAT16, OCTILE_FLOAT16, OCTILE_FLOAT32 or an FP8 type");
  if (p.is_cast()) {
    require(x.block_rows == 1, "x.block_rows is ", x.block_rows,
            "; an FP8 x needs a scale for each 1 x 128");
    return check_operand(x, "x", p.tokens, p.hidden, 1, planning);
  }
  if (p.is_empty()) return;
  check_address(x.data, 16, !planning, "x", ".data");
  check_stride(p.tokens, x.row_stride, 16 / element_bytes(x.dtype), "x", "row_stride");
}

void check_weights(const octile_operand& weights, const char* name, int rows, int k, int experts,
                   bool planning) {
  require(weights.dtype == OCTILE_E4M3, name, ".dtype is ", weights.dtype, "; use OCTILE_E4M3");
  check_operand(weights, name, rows, k, experts, planning);
}

// The stride of a dimension of one may be anything, so it must not count.
bool has_narrow_offsets(const octile_operand& operand, double rows, double k) {
  const double last_scale = (std::ceil(rows / operand.block_rows) - 1) * operand.scale_row_stride +
                            (std::ceil(k / 128) - 1) * operand.scale_k_stride;
  return rows * operand.row_stride + k < 0x1p31 && last_scale < 0x1p29;
}

Footprint data_of(const char* name, const octile_operand& operand, int matrices, int rows, int k) {
  return {name,
          operand.data,
          element_bytes(operand.dtype),
          {{matrices, operand.batch_stride}, {rows, operand.row_stride}, {k}}};
}

Footprint scales_of(const char* name, const octile_operand& operand, int matrices, int rows,
                    int k) {
  return {name,
          operand.scale,
          sizeof(float),
          {{matrices, operand.scale_batch_stride},
           {operand.block_rows == 1 ? rows : ceil_div(rows, 128), operand.scale_row_stride},
           {ceil_div(k, 128), operand.scale_k_stride}}};
}

Problem grouped_problem(const MoeProblem& layer, int n, int k, int b_block_rows) {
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
  p.b_block_rows = b_block_rows;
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
  p.top_k = checked_size(args.top_k, "top_k");
  p.experts = checked_size(args.experts, "experts");
  p.all_experts = args.expert_map ? checked_size(args.all_experts, "all_experts") : p.experts;
  p.hidden = checked_size(args.hidden, "hidden");
  p.inner = checked_size(args.inner, "inner");
  p.x_dtype = args.x.dtype;
  check_sizes(p);
  check_input(args.x, p, planning);
  const bool reads = !p.is_empty() && !p.gives_zeros();
  check_weights(args.gate_up, "gate_up", 2 * p.inner, p.hidden, reads ? p.experts : 0, planning);
  check_weights(args.down, "down", p.hidden, p.inner, reads ? p.experts : 0, planning);
  check_ids(args.expert_ids, args.ids_dtype, reads && !planning);
  check_floats(args.weights, args.weights_dtype, reads && !planning, "weights");
  check_address(args.expert_map, sizeof(int32_t), false, "", "expert_map");
  if (args.gate_up_bias)
    check_floats(args.gate_up_bias, args.gate_up_bias_dtype, false, "gate_up_bias");
  if (args.down_bias) check_floats(args.down_bias, args.down_bias_dtype, false, "down_bias");
  check_activation(args.activation);
  check_token_output(args.out, p.tokens, p.hidden, planning);
  p.gate_up_block_rows = args.gate_up.block_rows;
  p.down_block_rows = args.down.block_rows;
  p.weights_on_input = args.weights_on_input != 0;
  p.narrow_x =
      (p.is_cast() ? 1.0 * args.x.row_stride : p.hidden) * OCTILE_MOE_CHUNK_TOKENS < 0x1p31;
  p.narrow_weights = has_narrow_offsets(args.gate_up, 2 * p.inner, p.hidden) &&
                     has_narrow_offsets(args.down, p.hidden, p.inner);
  return p;
}

void check_overlaps(const octile_moe_args& a, const MoeProblem& p, int64_t workspace_bytes) {
  if (p.gives_zeros()) return;  // nothing is read
  const Footprint out("out", a.out.data, element_bytes(a.out.dtype),
                      {{p.tokens, a.out.row_stride}, {p.hidden}});
  const Footprint workspace("workspace", a.workspace, 1,
                            {{smaller(workspace_bytes, a.workspace_bytes)}});
  const Footprint x = data_of("x", a.x, 1, p.tokens, p.hidden);
  const bool in_place = a.out.data == a.x.data && a.out.dtype == a.x.dtype &&
                        (p.tokens == 1 || a.out.row_stride == a.x.row_stride);
  if (!in_place) out.check_apart_from(x);
  out.check_apart_from(workspace);
  workspace.check_apart_from(x);

  const int64_t choices = int64_t{p.tokens} * p.top_k, experts = p.experts;
  const Footprint others[] = {
      p.is_cast() ? scales_of("x.scale", a.x, 1, p.tokens, p.hidden)
                  : Footprint{"", nullptr, 1, {}},
      data_of("gate_up", a.gate_up, experts, 2 * p.inner, p.hidden),
      scales_of("gate_up.scale", a.gate_up, experts, 2 * p.inner, p.hidden),
      data_of("down", a.down, experts, p.hidden, p.inner),
      scales_of("down.scale", a.down, experts, p.hidden, p.inner),
      {"expert_ids", a.expert_ids, id_bytes(a.ids_dtype), {{choices}}},
      {"weights", a.weights, element_bytes(a.weights_dtype), {{choices}}},
      {"expert_map", a.expert_map, sizeof(int32_t), {{p.all_experts}}},
      {"gate_up_bias",
       a.gate_up_bias,
       element_bytes(a.gate_up_bias_dtype),
       {{experts * 2 * p.inner}}},
      {"down_bias", a.down_bias, element_bytes(a.down_bias_dtype), {{experts * p.hidden}}}};
  for (const Footprint& other : others) {
    out.check_apart_from(other);
    workspace.check_apart_from(other);
  }
}

Problem gate_up_problem(const MoeProblem& layer, bool gated, bool gathers) {
  Problem p = grouped_problem(layer, 2 * layer.inner, layer.hidden, layer.gate_up_block_rows);
  if (layer.is_cast()) p.a_dtype = layer.x_dtype;
  p.gated = gated;
  p.gathers = gathers;
  return p;
}

Problem down_problem(const MoeProblem& layer) {
  return grouped_problem(layer, layer.hidden, layer.inner, layer.down_block_rows);
}

}  // namespace octile
