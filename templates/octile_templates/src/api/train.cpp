// The calls of octile.h that cast for training experts, and add their biases.
#include <vector>

#include "host/device.hpp"
#include "octile/moe/train/params.hpp"
#include "problem/checks.hpp"

namespace octile::train {
namespace {

// A token is read once for each of its choices. Where the tokens don't fit L2, the gathering cast
// goes through bands of columns that do, so that memory delivers each token only once.
constexpr int64_t kBandBytes = 16 << 20;

using Footprints = std::vector<Footprint>;

int64_t checked_multiple(int64_t size, int multiple, const char* name) {
  require(checked_size(size, name) % multiple == 0, name, " is ", size,
          "; it must be a multiple of ", multiple, ", so pad it");
  return size;
}

// Adds the outputs that are asked for to `written`. The first cast has `plain_rows` rows.
void check_casts(const octile_both_casts& out, const char* name, int64_t rows, int64_t plain_rows,
                 int64_t cols, Footprints& written) {
  check_address(out.data, 16, false, name, ".data");
  check_address(out.scale, sizeof(float), out.data, name, ".scale");
  check_address(out.transposed_data, 16, false, name, ".transposed_data");
  check_address(out.transposed_scale, sizeof(float), out.transposed_data, name,
                ".transposed_scale");
  if (out.data) {
    const Footprint::Dimension blocks = {ceil_div(cols, kTile), round_up(plain_rows, 4)};
    written.push_back({name, out.data, 1, {{plain_rows * cols}}});
    written.push_back({name, out.scale, sizeof(float), {blocks, {plain_rows}}});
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

Footprint check_column_sums(const float* sums, int64_t rows, int64_t cols) {
  check_address(sums, sizeof(float), false, "", "column_sums");
  return {"column_sums", sums, sizeof(float), {{rows / kTile * cols}}};
}

template <class Params>
void launch(const void* kernel, const Params& p, int cols, int threads, int shared_bytes,
            void* stream) {
  require_card(stream_device(stream));
  const int column_tiles = round_up(ceil_div(cols, kTile), int(p.sorted.band.value));
  const dim3 grid(p.sorted.row_tiles.value * column_tiles);
  launch_kernel(kernel, {grid, threads, shared_bytes, 1, true, stream}, p);
}

// The column tiles in a band.
int band_of(const octile_gather_args& args) {
  const int64_t tiles = ceil_div(args.cols, kTile);
  if (args.top_k == 1) return tiles;
  const int64_t most = kBandBytes / (args.tokens * kTile * element_bytes(args.x_dtype));
  return most == 0 ? tiles : ceil_div(tiles, ceil_div(tiles, most));
}

void gather(const octile_gather_args& args) {
  const int64_t rows = checked_multiple(args.rows, kTile, "rows");
  const int64_t cols = checked_multiple(args.cols, 16, "cols");
  const int64_t tokens = checked_size(args.tokens, "tokens");
  const int64_t choices =
      checked_size(tokens * checked_size(args.top_k, "top_k"), "tokens * top_k");
  check_float_type(args.x_dtype, "x_dtype");
  require(args.reserved == 0, "reserved is ", args.reserved, "; leave it 0");
  if (rows == 0 || cols == 0 || choices == 0) return;
  const int bytes = element_bytes(args.x_dtype);
  check_address(args.x, 16, true, "", "x");
  require(tokens == 1 || (args.x_row_stride >= 0 && args.x_row_stride <= kMaxSize &&
                          args.x_row_stride * bytes % 16 == 0),
          "x_row_stride is ", args.x_row_stride, "; rows must start on 16 bytes, at most ",
          kMaxSize, " elements apart");
  Footprints written;
  const Footprint row_choices = check_row_choices(args.row_choices, rows, cols);
  check_casts(args.out, "out", rows, args.by_choice ? choices : rows, cols, written);
  if (args.column_sums) written.push_back(check_column_sums(args.column_sums, rows, cols));
  if (args.weights) check_floats(args.weights, args.weights_dtype, false, "weights");
  check_apart(written, {row_choices,
                        {"x", args.x, bytes, {{tokens, args.x_row_stride}, {cols}}},
                        {"weights", args.weights, element_bytes(args.weights_dtype), {{choices}}}});
  if (written.empty()) return;

  GatherParams p = {};
  p.sorted = {args.row_choices, int(rows), int(choices), Divisor::of(band_of(args)),
              Divisor::of(rows / kTile)};
  p.top_k = Divisor::of(args.top_k);
  p.x = static_cast<const char*>(args.x);
  p.x_row_stride = args.tokens > 1 ? args.x_row_stride * bytes : 0;
  p.cols = args.cols;
  p.by_choice = args.by_choice;
  p.out = args.out;
  p.weights = {args.weights, args.weights_dtype};
  p.column_sums = args.column_sums;
  launch(kGatherKernels[args.x_dtype], p, cols, kCastThreads, tile_bytes(bytes), args.stream);
}

void differentiate(const octile_activation_gradient_args& args) {
  const int64_t rows = checked_multiple(args.rows, kTile, "rows");
  const int64_t inner = checked_multiple(args.inner, 16, "inner");
  const int64_t choices = checked_size(args.choices, "choices");
  check_activation(args.activation);
  check_float_type(args.weights_dtype, "weights_dtype");
  if (rows == 0 || inner == 0 || choices == 0) return;
  const int64_t width = args.activation.ungated ? inner : checked_size(2 * inner, "2 * inner");
  const Footprint row_choices = check_row_choices(args.row_choices, rows, width);
  check_address(args.gate_up, 16, true, "", "gate_up");
  check_address(args.gradient, 16, true, "", "gradient");
  check_floats(args.weights, args.weights_dtype, true, "weights");
  check_address(args.weight_gradients, sizeof(float), false, "", "weight_gradients");
  Footprints written = {{"weight_gradients",
                         args.weight_gradients,
                         sizeof(float),
                         {{ceil_div(inner, kTile) * choices}}},
                        check_column_sums(args.column_sums, rows, width)};
  check_casts(args.gate_up_gradient, "gate_up_gradient", rows, rows, width, written);
  check_casts(args.weighted, "weighted", rows, rows, inner, written);
  check_apart(written, {row_choices,
                        {"gate_up", args.gate_up, 2, {{rows * width}}},
                        {"gradient", args.gradient, 2, {{rows * inner}}},
                        {"weights", args.weights, element_bytes(args.weights_dtype), {{choices}}}});

  GradientParams p = {};
  p.takes_both = width > inner && inner % kTile == 0;
  const int cols = p.takes_both ? inner : width;
  p.sorted = {args.row_choices, int(rows), int(choices), Divisor::of(ceil_div(cols, kTile)),
              Divisor::of(rows / kTile)};
  p.gate_up = args.gate_up;
  p.gradient = args.gradient;
  p.weights = {args.weights, args.weights_dtype};
  p.inner = inner, p.width = width;
  p.activation = with_defaults(args.activation);
  p.gate_up_gradient = args.gate_up_gradient;
  p.weighted = args.weighted;
  p.weight_gradients = args.weight_gradients;
  p.column_sums = args.column_sums;
  launch(kGradientKernel, p, cols, kGradientThreads, kGradientTiles * tile_bytes(2), args.stream);
}

void add_bias(const octile_group_bias_args& args) {
  constexpr int kMostCtasAlongRows = 64;
  const int64_t rows = checked_size(args.rows, "rows"),
                groups = checked_size(args.groups, "groups");
  const int64_t cols = checked_multiple(args.cols, 16, "cols");
  check_float_type(args.y_dtype, "y_dtype");
  require(args.reserved == 0, "reserved is ", args.reserved, "; leave it 0");
  if (rows == 0 || cols == 0) return;
  check_address(args.row_groups, sizeof(int32_t), true, "", "row_groups");
  check_address(args.bias, 16, false, "", "bias");
  check_address(args.y, 16, true, "", "y");
  check_apart({{"y", args.y, element_bytes(args.y_dtype), {{rows * cols}}}},
              {{"row_groups", args.row_groups, sizeof(int32_t), {{rows}}},
               {"bias", args.bias, sizeof(float), {{groups * cols}}}});
  require_card(stream_device(args.stream));
  const BiasParams p = {args.row_groups, args.bias, static_cast<char*>(args.y),
                        int(rows),       int(cols), int(groups)};
  // Without a bias, most CTAs find nothing to do.
  const int along = args.bias ? smaller(ceil_div(p.cols, kBiasColumns), kMostCtasAlongRows) : 1;
  launch_kernel(kBiasKernels[args.y_dtype],
                {dim3(ceil_div(p.rows, kBiasRows), along), kBiasThreads, 0, 1, true, args.stream},
                p);
}

}  // namespace
}  // namespace octile::train

using namespace octile;

octile_status octile_gather_quantize(const octile_gather_args* given) {
  return guarded([&] { train::gather(checked_struct(given, "octile_gather_args")); });
}

octile_status octile_add_group_bias(const octile_group_bias_args* given) {
  return guarded([&] { train::add_bias(checked_struct(given, "octile_group_bias_args")); });
}

octile_status octile_activation_gradient(const octile_activation_gradient_args* given) {
  return guarded(
      [&] { train::differentiate(checked_struct(given, "octile_activation_gradient_args")); });
}
