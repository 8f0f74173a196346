// The calls of octile.h that convert a frozen weight for the backward pass.
#include "launch/frozen.hpp"

#include "host/device.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

constexpr double kMostElements = 0x1p40;

// Returns whether there are any elements.
bool check_sizes(int64_t batch, int64_t rows, int64_t cols, const char* cols_name) {
  const double elements = 1.0 * checked_size(batch, "batch") * checked_size(rows, "rows") *
                          checked_size(cols, cols_name);
  require_support(elements <= kMostElements,
                  "the weight has over 2^40 elements; convert it in parts");
  return elements > 0;
}

void dequantize_packed(const octile_dequantize_packed_args& a) {
  check_float_type(a.out_dtype, "out_dtype");
  require(a.reserved == 0, "reserved is ", a.reserved, "; leave it 0");
  if (!check_sizes(a.batch, a.rows, a.k, "k")) return;
  require(is_packed(a.format),
          "weight is not packed; pass what octile_pack gave for a 4-bit weight");
  require(a.k % 8 == 0, "k is ", a.k, "; it must be a multiple of 8, as the weight's is");
  check_weights(a.weight, a.format, "weight", a.rows, a.k, a.batch, false);
  check_address(a.out, 16, true, "", "out");
  check_apart_from_weight({{"out", a.out, element_bytes(a.out_dtype), {{a.batch * a.rows * a.k}}}},
                          {"weight", "weight.scale"}, a.weight, a.format, a.batch, a.rows, a.k);
  require_card(stream_device(a.stream));
  launch_dequantize_packed(a);
}

void transpose(const octile_transpose_args& a) {
  if (!check_sizes(a.batch, a.rows, a.cols, "cols")) return;
  require(a.cols % 16 == 0, "cols is ", a.cols, "; it must be a multiple of 16, so pad it");
  check_address(a.data, 16, true, "", "data");
  check_stride(a.rows, a.row_stride, 16, "args", "row_stride");
  check_stride(a.batch, a.batch_stride, 16, "args", "batch_stride");
  check_address(a.out, 16, true, "", "out");
  check_apart({{"out", a.out, 1, {{a.batch * a.cols * round_up(a.rows, 16)}}}},
              {{"data", a.data, 1, {{a.batch, a.batch_stride}, {a.rows, a.row_stride}, {a.cols}}}});
  require_card(stream_device(a.stream));
  launch_transpose(a);
}

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_dequantize_packed(const octile_dequantize_packed_args* given) {
  return guarded(
      [&] { dequantize_packed(checked_struct(given, "octile_dequantize_packed_args")); });
}

octile_status octile_transpose(const octile_transpose_args* given) {
  return guarded([&] { transpose(checked_struct(given, "octile_transpose_args")); });
}
