#include "problem/router.hpp"

#include <cmath>

#include "problem/checks.hpp"

namespace octile::router {
namespace {

using Args = octile_select_experts_args;

constexpr double kMostElements = 0x1p36;  // keeps the grids in 31 bits

void check_sizes(const Args& a) {
  checked_size(a.tokens, "tokens");
  if (!only_normalizes(a)) {
    require(a.experts > 0, "experts is ", a.experts, "; it must be positive");
    checked_size(a.experts, "experts", OCTILE_MOST_EXPERTS);
    require(checked_size(a.top_k, "top_k", kMostTopK) > 0 && a.top_k <= a.experts, "top_k is ",
            a.top_k, "; it must lie between 1 and the ", a.experts, " experts");
  }
  require(checked_size(a.hidden, "hidden") > 0 && a.hidden % 8 == 0, "hidden is ", a.hidden,
          "; it must be a positive multiple of 8, so pad x and the router");
  require_support(1.0 * a.tokens * larger(a.experts, a.hidden) <= kMostElements,
                  "x or its logits have over 2^36 elements; pass fewer tokens at a time");
}

void check_groups(const Args& a) {
  if (a.groups == 0 && a.top_groups == 0) return;
  require(a.groups > 0 && a.experts % a.groups == 0, "groups is ", a.groups,
          "; it must divide the ", a.experts, " experts, or be 0 together with top_groups");
  require(a.top_groups > 0 && a.top_groups <= a.groups, "top_groups is ", a.top_groups,
          "; it must lie between 1 and the ", a.groups, " groups");
  const int64_t eligible = a.experts / a.groups * a.top_groups;
  require(a.top_k <= eligible, "top_k is ", a.top_k, ", but the top_groups hold only ", eligible,
          " experts; lower top_k or raise top_groups");
}

void check_rows(const Args& a, const char* name, const void* data, int64_t rows, int64_t stride,
                int dtype, bool required) {
  check_address(data, 16, required, "", name);
  const int multiple = 16 / element_bytes(dtype);
  require(rows <= 1 || (stride >= a.hidden && stride <= kMaxSize && stride % multiple == 0), name,
          "_row_stride is ", stride, "; it must be a multiple of ", multiple, " from hidden up to ",
          kMaxSize, ", so copy the tensor");
}

void check_norm(const Args& a, bool runs) {
  if (!a.norm_weight) {
    return require(!a.residual && !a.normed,
                   "residual or normed is set, but norm_weight is NULL; pass it, or neither");
  }
  check_float_type(a.norm_weight_dtype, "norm_weight_dtype");
  check_address(a.norm_weight, 16, true, "", "norm_weight");
  require(a.eps >= 0 && std::isfinite(a.eps), "eps is ", a.eps,
          "; it must be finite and not negative, so pass the model's, such as 1e-6");
  check_rows(a, "normed", a.normed, a.tokens, a.normed_row_stride, a.x_dtype, runs);
  if (a.residual)
    check_rows(a, "residual", a.residual, a.tokens, a.residual_row_stride, a.x_dtype, runs);
}

}  // namespace

void check(const Args& a, bool planning) {
  check_sizes(a);
  check_groups(a);
  require(a.scoring >= OCTILE_SOFTMAX && a.scoring <= OCTILE_SQRTSOFTPLUS, "scoring is ", a.scoring,
          "; use an octile_scoring");
  require(std::isfinite(a.scale), "scale is ", a.scale, "; it must be finite");
  const bool runs = !planning && a.tokens > 0;
  check_float_type(a.x_dtype, "x_dtype");
  check_float_type(a.router_dtype, "router_dtype");
  check_rows(a, "x", a.x, a.tokens, a.x_row_stride, a.x_dtype, runs);
  check_norm(a, runs);
  if (only_normalizes(a)) return;
  check_rows(a, "router", a.router, a.experts, a.router_row_stride, a.router_dtype, runs);
  if (a.bias) check_floats(a.bias, a.bias_dtype, true, "bias");
  if (a.selection_bias)
    check_floats(a.selection_bias, a.selection_bias_dtype, true, "selection_bias");
  check_address(a.expert_ids, sizeof(int32_t), runs, "", "expert_ids");
  check_address(a.weights, sizeof(float), runs, "", "weights");
}

void check_overlaps(const Args& a, int shared_experts, int64_t workspace_bytes) {
  const int64_t choices = a.tokens * (a.top_k + shared_experts);
  // An absent array's type may be anything.
  const auto matrix = [](const char* name, const void* data, int dtype, Footprint::Dimension rows,
                         int64_t columns) {
    return data ? Footprint(name, data, element_bytes(dtype), {rows, {columns}}) : Footprint();
  };
  check_apart(
      {{"workspace", a.workspace, 1, {{workspace_bytes}}},
       matrix("expert_ids", a.expert_ids, OCTILE_INT32, {}, choices),
       matrix("weights", a.weights, OCTILE_FLOAT32, {}, choices),
       matrix("normed", a.normed, a.x_dtype, {a.tokens, a.normed_row_stride}, a.hidden),
       matrix("residual", a.residual, a.x_dtype, {a.tokens, a.residual_row_stride}, a.hidden)},
      {matrix("x", a.x, a.x_dtype, {a.tokens, a.x_row_stride}, a.hidden),
       matrix("router", a.router, a.router_dtype, {a.experts, a.router_row_stride}, a.hidden),
       {"is_padding", a.is_padding, 1, {{a.tokens}}},
       matrix("bias", a.bias, a.bias_dtype, {}, a.experts),
       matrix("selection_bias", a.selection_bias, a.selection_bias_dtype, {}, a.experts),
       matrix("norm_weight", a.norm_weight, a.norm_weight_dtype, {}, a.hidden)});
}

}  // namespace octile::router
