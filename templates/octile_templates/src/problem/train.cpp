#include "problem/train.hpp"

#include <vector>

#include "host/tensor_map.hpp"
#include "octile/moe/train/params.hpp"
#include "problem/checks.hpp"
#include "problem/footprint.hpp"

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

void check_apart(const Footprints& written, const Footprints& read) {
  for (auto each = written.begin(); each != written.end(); ++each) {
    for (auto other = written.begin(); other != each; ++other) each->check_apart_from(*other);
    for (const Footprint& other : read) each->check_apart_from(other);
  }
}

Footprint check_row_choices(const int64_t* row_choices, int64_t rows, int64_t cols) {
  checked_size(rows / kTile * ceil_div(cols, kTile), "the number of 128x128 tiles");
  check_address(row_choices, sizeof(int64_t), true, "", "row_choices");
  return {"row_choices", row_choices, sizeof(int64_t), {{rows}}};
}

}  // namespace

bool check(const octile_gather_args& args) {
  const int64_t rows = checked_multiple(args.rows, kTile, "rows");
  const int64_t cols = checked_multiple(args.cols, 16, "cols");
  const int64_t tokens = checked_size(args.tokens, "tokens");
  const int64_t choices =
      checked_size(tokens * checked_size(args.top_k, "top_k"), "tokens * top_k");
  check_float_type(args.x_dtype, "x_dtype");
  if (rows == 0 || cols == 0 || choices == 0) return false;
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
  return !written.empty();
}

bool check(const octile_activation_gradient_args& args) {
  const int64_t rows = checked_multiple(args.rows, kTile, "rows");
  const int64_t inner = checked_multiple(args.inner, kTile, "inner");
  const int64_t choices = checked_size(args.choices, "choices");
  check_activation(args.activation);
  check_float_type(args.weights_dtype, "weights_dtype");
  if (rows == 0 || inner == 0 || choices == 0) return false;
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
  return true;
}

}  // namespace octile::train
