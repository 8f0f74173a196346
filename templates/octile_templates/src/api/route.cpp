// The calls of octile.h that route and combine.
#include "launch/route.hpp"

#include <climits>

#include "problem/checks.hpp"

namespace octile::route {
namespace {

int checked_count(int64_t count, const char* what) {
  require_support(count <= INT_MAX, "there would be ", count, " ", what,
                  ", over the limit of 2^31; pass fewer tokens at a time");
  return count;
}

// Only planning accepts NULL pointers.
RouteParams check_route(const octile_route_args& args, bool planning) {
  const int64_t tokens = checked_size(args.tokens, "tokens"),
                top_k = checked_size(args.top_k, "top_k");
  require(args.experts >= 1, "experts is ", args.experts, "; it must be positive");
  const int experts = checked_size(args.experts, "experts", OCTILE_MOST_EXPERTS);
  require(args.layout >= OCTILE_OFFSETS && args.layout <= OCTILE_MASKED, "layout is ", args.layout,
          "; use OCTILE_OFFSETS, OCTILE_INDICES or OCTILE_MASKED");
  const bool masked = args.layout == OCTILE_MASKED;
  require(masked || args.capacity == 0, "capacity is ", args.capacity,
          ", but only OCTILE_MASKED has one; leave it 0");
  const int choices = checked_count(tokens * top_k, "choices");
  RouteParams p = {};
  p.choices = {args.expert_ids, nullptr,           args.ids_dtype == OCTILE_INT64, experts, experts,
               choices,         Divisor::of(top_k)};
  p.layout = args.layout;
  p.shares_repeats = masked && args.capacity == 0;
  p.groups = args.groups;
  p.rows = args.rows;
  p.row_tokens = args.row_tokens;
  p.alignment = checked_alignment(args.layout, args.alignment);
  p.capacity = args.capacity ? checked_size(args.capacity, "capacity") : tokens;
  const int64_t most_padding = smaller<int64_t>(choices, args.experts) * (p.alignment - 1);
  p.padded_rows = checked_count(
      masked ? args.experts * p.capacity : (choices + most_padding) / p.alignment * p.alignment,
      "rows");
  const int groups = args.layout == OCTILE_INDICES ? p.padded_rows : experts;
  check_ids(args.expert_ids, args.ids_dtype, !planning && choices > 0);
  check_address(args.groups, sizeof(int32_t), !planning && groups > 0, "", "groups");
  check_address(args.rows, sizeof(int64_t), !planning && choices > 0, "", "rows");
  check_address(args.row_tokens, sizeof(int64_t), !planning && p.padded_rows > 0, "", "row_tokens");
  if (planning) return p;
  check_apart({{"groups", args.groups, sizeof(int32_t), {{groups}}},
               {"rows", args.rows, sizeof(int64_t), {{choices}}},
               {"row_tokens", args.row_tokens, sizeof(int64_t), {{p.padded_rows}}}},
              {{"expert_ids", args.expert_ids, id_bytes(args.ids_dtype), {{choices}}}});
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
  if (!reads) return;
  const Footprint out("out", args.out.data, element_bytes(args.out.dtype),
                      {{tokens, args.out.row_stride}, {cols}});
  check_apart(
      {out},
      {{"y", args.y, element_bytes(args.y_dtype), {{args.y_rows, args.y_row_stride}, {cols}}},
       {"rows", args.rows, sizeof(int64_t), {{tokens * args.top_k}}},
       {"weights", args.weights, element_bytes(args.weights_dtype), {{tokens * args.top_k}}}});
}

Queue queue_of(void* stream) { return {stream, require_card(stream_device(stream)).sm_count}; }

}  // namespace
}  // namespace octile::route

using namespace octile;
using namespace octile::route;

octile_status octile_route(const octile_route_args* given) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_route_args");
    const RouteParams params = check_route(args, false);
    launch_route(params, args.tokens, queue_of(args.stream));
  });
}

octile_status octile_route_rows(const octile_route_args* given, int64_t* rows) {
  return guarded([&] {
    result_at(rows, "rows") =
        check_route(checked_struct(given, "octile_route_args"), true).padded_rows;
  });
}

octile_status octile_combine(const octile_combine_args* given) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_combine_args");
    check_combine(args);
    if (args.tokens == 0 || args.cols == 0) return;
    CombineParams p = {};
    p.y = static_cast<const char*>(args.y);
    p.y_row_stride = args.y_rows > 1 ? args.y_row_stride * element_bytes(args.y_dtype) : 0;
    p.y_rows = args.y_rows;
    p.top_k = args.top_k;
    p.cols = args.cols;
    p.rows = args.rows;
    p.wide_rows = true;
    p.weights = {args.weights, args.weights_dtype};
    p.out = args.out;
    launch_combine(p, args.y_dtype, args.tokens, queue_of(args.stream));
  });
}
