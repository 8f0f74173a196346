#include "problem/route.hpp"

#include <climits>

#include "host/error.hpp"
#include "host/tensor_map.hpp"
#include "octile/common/math.hpp"
#include "problem/checks.hpp"
#include "problem/footprint.hpp"

namespace octile {
namespace {

int checked_count(int64_t count, const char* what) {
  if (count > INT_MAX)
    fail(OCTILE_UNSUPPORTED, "there would be ", count, " ", what,
         ", over the limit of 2^31; pass fewer tokens at a time");
  return count;
}

void check_overlaps(const octile_route_args& args, const RouteProblem& p) {
  const int64_t groups = args.layout == OCTILE_INDICES ? p.padded_rows : args.experts;
  const Footprint arrays[] = {
      {"expert_ids", args.expert_ids, id_bytes(args.ids_dtype), {{p.choices}}},
      {"groups", args.groups, sizeof(int32_t), {{groups}}},
      {"rows", args.rows, sizeof(int64_t), {{p.choices}}},
      {"row_tokens", args.row_tokens, sizeof(int64_t), {{p.padded_rows}}}};
  for (const Footprint& array : arrays) {
    for (const Footprint* earlier = arrays; earlier != &array; ++earlier) {
      array.check_apart_from(*earlier);
    }
  }
}

void check_overlaps(const octile_combine_args& a) {
  const int64_t choices = a.tokens * a.top_k;
  const Footprint out("out", a.out.data, element_bytes(a.out.dtype),
                      {{a.tokens, a.out.row_stride}, {a.cols}});
  out.check_apart_from(
      {"y", a.y, element_bytes(a.y_dtype), {{a.y_rows, a.y_row_stride}, {a.cols}}});
  out.check_apart_from({"rows", a.rows, sizeof(int64_t), {{choices}}});
  out.check_apart_from({"weights", a.weights, element_bytes(a.weights_dtype), {{choices}}});
}

}  // namespace

RouteProblem check_route(const octile_route_args& args, bool planning) {
  const int64_t tokens = checked_size(args.tokens, "tokens"),
                top_k = checked_size(args.top_k, "top_k");
  require(args.experts >= 1, "experts is ", args.experts, "; it must be positive");
  if (args.experts > OCTILE_MOST_EXPERTS)
    fail(OCTILE_UNSUPPORTED, "experts is ", args.experts, "; the limit is ", OCTILE_MOST_EXPERTS);
  require(args.layout >= OCTILE_OFFSETS && args.layout <= OCTILE_MASKED, "layout is ", args.layout,
          "; use OCTILE_OFFSETS, OCTILE_INDICES or OCTILE_MASKED");
  const bool masked = args.layout == OCTILE_MASKED;
  require(masked || args.capacity == 0, "capacity is ", args.capacity,
          ", but only OCTILE_MASKED has one; leave it 0");
  RouteProblem p;
  p.choices = checked_count(tokens * top_k, "choices");
  p.alignment = checked_alignment(args.layout, args.alignment);
  p.capacity = args.capacity ? checked_size(args.capacity, "capacity") : tokens;
  const int64_t most_padding = smaller<int64_t>(p.choices, args.experts) * (p.alignment - 1);
  p.padded_rows = checked_count(
      masked ? args.experts * p.capacity : (p.choices + most_padding) / p.alignment * p.alignment,
      "rows");
  const bool has_groups = args.layout != OCTILE_INDICES || p.padded_rows > 0;
  check_ids(args.expert_ids, args.ids_dtype, !planning && p.choices > 0);
  check_address(args.groups, sizeof(int32_t), !planning && has_groups, "", "groups");
  check_address(args.rows, sizeof(int64_t), !planning && p.choices > 0, "", "rows");
  check_address(args.row_tokens, sizeof(int64_t), !planning && p.padded_rows > 0, "", "row_tokens");
  if (!planning) check_overlaps(args, p);
  return p;
}

void check_combine(const octile_combine_args& args) {
  const int64_t tokens = checked_size(args.tokens, "tokens"),
                cols = checked_size(args.cols, "cols");
  const bool reads = checked_size(args.top_k, "top_k") > 0 && tokens > 0 && cols > 0;
  check_floats(args.y, args.y_dtype, checked_size(args.y_rows, "y_rows") > 0 && reads, "y");
  require(args.y_rows <= 1 || (args.y_row_stride >= 0 && args.y_row_stride <= kMaxSize),
          "y_row_stride is ", args.y_row_stride, "; it must lie between 0 and ", kMaxSize);
  check_address(args.rows, sizeof(int64_t), reads, "", "rows");
  check_floats(args.weights, args.weights_dtype, reads, "weights");
  check_token_output(args.out, tokens, cols, false);
  checked_count(tokens * ceil_div(cols, 256), "runs of 256 columns");
  if (reads) check_overlaps(args);
}

}  // namespace octile
