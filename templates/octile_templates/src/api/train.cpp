// The calls of octile.h that cast for training experts.
#include "problem/train.hpp"

#include "host/device.hpp"
#include "host/error.hpp"
#include "host/tensor_map.hpp"
#include "octile/moe/train/params.hpp"
#include "problem/checks.hpp"

namespace octile::train {
namespace {

SortedChoices sorted_choices(const int64_t* row_choices, int rows, int choices, int cols) {
  return {row_choices, rows, choices, Divisor::of(ceil_div(cols, kTile))};
}

template <class Params>
void launch(const void* kernel, const Params& p, int threads, int shared_bytes, void* stream) {
  require_card(stream_device(stream));
  const dim3 grid(p.sorted.rows / kTile * p.sorted.column_tiles.value);
  launch_kernel(kernel, {grid, threads, shared_bytes, 1, true, stream}, p);
}

}  // namespace
}  // namespace octile::train

using namespace octile;
using namespace octile::train;

octile_status octile_gather_quantize(const octile_gather_args* given) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_gather_args");
    if (!check(args)) return;
    const int bytes = element_bytes(args.x_dtype);
    GatherParams p = {};
    p.sorted = sorted_choices(args.row_choices, args.rows, args.tokens * args.top_k, args.cols);
    p.top_k = Divisor::of(args.top_k);
    p.x = static_cast<const char*>(args.x);
    p.x_row_stride = args.tokens > 1 ? args.x_row_stride * bytes : 0;
    p.cols = args.cols;
    p.out = args.out;
    launch(kGatherKernels[args.x_dtype], p, kGatherThreads, tile_bytes(bytes), args.stream);
  });
}

octile_status octile_activation_gradient(const octile_activation_gradient_args* given) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_activation_gradient_args");
    if (!check(args)) return;
    GradientParams p = {};
    p.sorted = sorted_choices(args.row_choices, args.rows, args.choices, args.inner);
    p.gate_up = args.gate_up;
    p.gradient = args.gradient;
    p.weights = {args.weights, args.weights_dtype};
    p.inner = args.inner;
    p.activation = with_defaults(args.activation);
    p.gate_up_gradient = args.gate_up_gradient;
    p.weighted = args.weighted;
    p.weight_gradients = args.weight_gradients;
    launch(kGradientKernel, p, kGradientThreads, kGradientTiles * tile_bytes(2), args.stream);
  });
}
