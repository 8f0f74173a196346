// The calls of octile.h that route and combine.
#include "launch/route.hpp"

#include "host/device.hpp"
#include "host/error.hpp"
#include "host/tensor_map.hpp"

namespace octile {
namespace {

route::Queue queue_of(void* stream) {
  const Device device = stream_device(stream);
  require_card(device);
  return {stream, device.sm_count};
}

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_route(const octile_route_args* given) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_route_args");
    const RouteProblem problem = check_route(args, false);
    route::launch_route(args, problem, queue_of(args.stream));
  });
}

octile_status octile_route_rows(const octile_route_args* given, int64_t* rows) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_route_args");
    require(rows, "rows is NULL; pass the address of an int64_t");
    *rows = check_route(args, true).padded_rows;
  });
}

octile_status octile_combine(const octile_combine_args* given) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_combine_args");
    check_combine(args);
    if (args.tokens == 0 || args.cols == 0) return;
    route::CombineParams p = {};
    p.y = static_cast<const char*>(args.y);
    p.y_row_stride = args.y_rows > 1 ? args.y_row_stride * element_bytes(args.y_dtype) : 0;
    p.y_rows = args.y_rows;
    p.top_k = args.top_k;
    p.cols = args.cols;
    p.rows = args.rows;
    p.wide_rows = true;
    p.weights = {args.weights, args.weights_dtype};
    p.out = args.out;
    route::launch_combine(p, args.y_dtype, args.tokens, queue_of(args.stream));
  });
}
