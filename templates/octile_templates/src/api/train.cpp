// The calls of octile.h that cast for training experts.
#include <vector>

#include "host/device.hpp"
#include "octile/moe/train/params.hpp"
#include "problem/checks.hpp"

namespace octile::train {
namespace {

using Footprints = std::vector<Footprint>;

int64_t checked_multiple(int64_t size, int multiple, const char* name) {
  require(checked_size(size, name) % multiple == 0, name, " is ", size,
          "; it must be a multiple of ", multiple, ", so pad it");
  return size;
}

// Adds the outputs that are asked for to `written`.
void check_casts(const octile_both_casts& out, const char* name, int64_t rows, int64_t cols,
                 Footprints& written) {
  check_address(out.data, 16, false, name, ".data");
  check_address(out.scale, sizeof(float), out.data, name, ".scale");
  check_address(out.transposed_data, 16, false, name, ".transposed_data");
  check_address(out.transposed_scale, sizeof(float), out.transposed_data, name,
                ".transposed_scale");
  if (out.data) {
    written.push_back({name, out.data, 1, {{rows * cols}}});
    written.push_back({name, out.scale, sizeof(float), {{rows * ceil_div(cols, kTile)}}});
  }
  if (out.transposed_data) {
    written.push_back({name, out.transposed_data, 1, {{rows * cols}}});
    written.push_back({name, out.transposed_scale, sizeof(float), {{rows / kTile * cols}}});
  }
}

Footprint check_row_choices(const int64_t* row_choices, int64_t rows, int64_t cols) {
  checked_size(rows / kTile * ceil_div(cols, kTile), "the number of 128x128 tiles");
  check_address(row_choices, sizeof(int64_t), true, "", "row_choices");
  return {"row_choices", row_choices, sizeof(int64_t), {{rows}}};
}

template <class Params>
void launch(const void* kernel, const Params& p, int threads, int shared_bytes, void* stream) {
  require_card(stream_device(stream));
  const dim3 grid(p.sorted.rows / kTile * p.sorted.column_tiles.value);
  launch_kernel(kernel, {grid, threads, shared_bytes, 1, true, stream}, p);
}

void gather(const octile_gather_args& args) {
  const int64_t rows = checked_multiple(args.rows, kTile, "rows");
  const int64_t cols = checked_multiple(args.cols, 16, "cols");
  const int64_t tokens = checked_size(args.tokens, "tokens");
  const int64_t choices =
      checked_size(tokens * checked_size(args.top_k, "top_k"), "tokens * top_k");
  check_float_type(args.x_dtype, "x_dtype");
  if (rows == 0 || cols == 0 || choices == 0) return;
  const int bytes = element_bytes(args.x_dtype);
  check_address(args.x, 16, true, "", "x");
  require(tokens == 1 || (args.x_row_stride >= 0 && args.x_row_stride <= kMaxSize &&
                          args.x_row_stride * bytes % 16 == 0),
          "x_row_stride is ", args.x_row_stride, "; rows must start on 16 bytes, at most ",
          kMaxSize, " elements apart");
  Footprints written;
  const Footprint row_choices = check_row_choices(args.row_choices, rows, cols);
  check_casts(args.out, "out", rows, cols, written);
  check_apart(written, {row_choices, {"x", args.x, bytes, {{tokens, args.x_row_stride}, {cols}}}});
  if (written.empty()) return;

  GatherParams p = {};
  p.sorted = {args.row_choices, int(rows), int(choices), Divisor::of(ceil_div(cols, kTile))};
  p.top_k = Divisor::of(args.top_k);
  p.x = static_cast<const char*>(args.x);
  p.x_row_stride = args.tokens > 1 ? args.x_row_stride * bytes : 0;
  p.cols = args.cols;
  p.out = args.out;
  launch(kGatherKernels[args.x_dtype], p, kGatherThreads, tile_bytes(bytes), args.stream);
}

void differentiate(const octile_activation_gradient_args& args) {
  const int64_t rows = checked_multiple(args.rows, kTile, "rows");
  const int64_t inner = checked_multiple(args.inner, kTile, "inner");
  const int64_t choices = checked_size(args.choices, "choices");
  check_activation(args.activation);
  require_support(!args.activation.ungated, "activation is ungated, which has no gradient kernel");
  check_float_type(args.weights_dtype, "weights_dtype");
  if (rows == 0 || inner == 0 || choices == 0) return;
  const Footprint row_choices =
      check_row_choices(args.row_choices, rows, checked_size(2 * inner, "2 * inner"));
  check_address(args.gate_up, 16, true, "", "gate_up");
  check_address(args.gradient, 16, true, "", "gradient");
  check_floats(args.weights, args.weights_dtype, true, "weights");
  check_address(args.weight_gradients, sizeof(float), false, "", "weight_gradients");
  Footprints written = {
      {"weight_gradients", args.weight_gradients, sizeof(float), {{inner / kTile * choices}}}};
  check_casts(args.gate_up_gradient, "gate_up_gradient", rows, 2 * inner, written);
  check_casts(args.weighted, "weighted", rows, inner, written);
  check_apart(written, {row_choices,
                        {"gate_up", args.gate_up, 2, {{rows * 2 * inner}}},
                        {"gradient", args.gradient, 2, {{rows * inner}}},
                        {"weights", args.weights, element_bytes(args.weights_dtype), {{choices}}}});

  GradientParams p = {};
  p.sorted = {args.row_choices, int(rows), int(choices), Divisor::of(inner / kTile)};
  p.gate_up = args.gate_up;
  p.gradient = args.gradient;
  p.weights = {args.weights, args.weights_dtype};
  p.inner = args.inner;
  p.activation = with_defaults(args.activation);
  p.gate_up_gradient = args.gate_up_gradient;
  p.weighted = args.weighted;
  p.weight_gradients = args.weight_gradients;
  launch(kGradientKernel, p, kGradientThreads, kGradientTiles * tile_bytes(2), args.stream);
}

}  // namespace
}  // namespace octile::train

using namespace octile;

octile_status octile_gather_quantize(const octile_gather_args* given) {
  return guarded([&] { train::gather(checked_struct(given, "octile_gather_args")); });
}

octile_status octile_activation_gradient(const octile_activation_gradient_args* given) {
  return guarded(
      [&] { train::differentiate(checked_struct(given, "octile_activation_gradient_args")); });
}
