#include "problem/cast.hpp"

#include <array>
#include <cmath>
#include <utility>

#include "octile/cast/params.hpp"
#include "problem/checks.hpp"

namespace octile::cast {
namespace {

constexpr int64_t kLargestExtent = int64_t{1} << 40;
constexpr int64_t kLargestSpan = int64_t{1} << 56;

struct Extents {
  int64_t rows, cols, batch = 1, outer = 1;
};

bool is_mx(const octile_cast_args& a) { return a.block_rows == 32 || a.block_cols == 32; }

void check_extents(const octile_cast_args& a) {
  const std::pair<const char*, int64_t> extents[] = {
      {"rows", a.rows}, {"cols", a.cols}, {"batch", a.batch}, {"outer", a.outer}};
  for (const auto& [name, extent] : extents) {
    require(extent >= 0 && extent <= kLargestExtent, name, " is ", extent,
            "; it must be from 0 to 2^40");
  }
}

void check_block(const octile_cast_args& a) {
  const int rows = a.block_rows, cols = a.block_cols;
  const auto either_way = [&](int size) {
    return (rows == 1 && cols == size) || (rows == size && cols == 1);
  };
  const auto expect = [&](bool holds, const char* choices) {
    require(holds, "the block is ", rows, "x", cols, "; set block_rows and block_cols to ",
            choices);
  };
  if (a.op == OCTILE_NORMALIZE) {
    expect(either_way(16) || either_way(32) || either_way(64) || either_way(128),
           "1 and one of 16, 32, 64 or 128, in either order");
  } else if (a.op == OCTILE_SILU_MUL_QUANTIZE) {
    expect(rows == 1 && cols == 128, "1x128");
  } else if (elements_per_byte(a.data.dtype) > 1) {
    expect(either_way(32), "1x32 or 32x1, as 4-bit data needs");
  } else {
    const bool one_way = a.op != OCTILE_QUANTIZE_BOTH, reads = a.op == OCTILE_DEQUANTIZE;
    expect(either_way(128) || either_way(32) || (rows == 128 && cols == 128) ||
               (one_way && rows == 1 && cols == kWholeRow) || (reads && rows == 32 && cols == 32),
           reads     ? "1x128, 128x1, 128x128, 1x32, 32x1 or 32x32, or 1 and -1 for whole rows"
           : one_way ? "1x128, 128x1, 128x128, 1x32 or 32x1, or 1 and -1 for whole rows"
                     : "1x128, 128x1, 128x128, 1x32 or 32x1");
  }
}

void check_scaling(const octile_cast_args& a) {
  if (a.scaling == OCTILE_SCALING_DEFAULT) return;
  require(a.op != OCTILE_NORMALIZE && a.op != OCTILE_DEQUANTIZE, "scaling is ", a.scaling,
          ", but this op has none; leave it 0");
  if (is_mx(a)) {
    require(a.scaling >= OCTILE_RCEIL && a.scaling <= OCTILE_EVEN, "scaling is ", a.scaling,
            "; MX blocks take OCTILE_RCEIL, OCTILE_FLOOR, OCTILE_CEIL or OCTILE_EVEN");
  } else {
    require(a.scaling == OCTILE_AMAX || a.scaling == OCTILE_POW2, "scaling is ", a.scaling,
            "; blocks of 128 and whole rows take OCTILE_AMAX or OCTILE_POW2");
  }
}

void check_dtypes(const octile_cast_args& a) {
  check_float_type(a.x.dtype, "x.dtype");
  if (a.op == OCTILE_NORMALIZE) {
    require(a.data.dtype == a.x.dtype && a.scale.dtype == a.x.dtype,
            "data.dtype or scale.dtype differs from x.dtype; OCTILE_NORMALIZE keeps the type");
    return;
  }
  if (elements_per_byte(a.data.dtype) > 1 && kDTypes[a.data.dtype].largest > 0) {
    const char* type = kDTypes[a.data.dtype].constant;
    require(a.op == OCTILE_QUANTIZE || a.op == OCTILE_DEQUANTIZE, "data.dtype is ", type,
            ", which only OCTILE_QUANTIZE and OCTILE_DEQUANTIZE take");
    const int64_t paired = a.block_rows > 1 ? a.rows : a.cols;
    require(paired % 2 == 0, a.block_rows > 1 ? "rows" : "cols", " is ", paired, ", but ", type,
            " holds a block's elements two to a byte; pad it to an even number");
  } else {
    require(a.data.dtype == OCTILE_E4M3 || a.data.dtype == OCTILE_E5M2, "data.dtype is ",
            a.data.dtype,
            "; use OCTILE_E4M3 or OCTILE_E5M2, or a 4-bit float type in blocks of 32");
  }
  if (a.op == OCTILE_DEQUANTIZE && !is_mx(a)) {
    require(a.scale.dtype == OCTILE_E8M0 ||
                (a.scale.dtype >= OCTILE_BFLOAT16 && a.scale.dtype <= OCTILE_FLOAT32),
            "scale.dtype is ", a.scale.dtype,
            "; use OCTILE_FLOAT32, OCTILE_BFLOAT16, OCTILE_FLOAT16 or OCTILE_E8M0");
  } else {
    require(a.scale.dtype == (is_mx(a) ? OCTILE_E8M0 : OCTILE_FLOAT32), "scale.dtype is ",
            a.scale.dtype, "; this block needs ", is_mx(a) ? "OCTILE_E8M0" : "OCTILE_FLOAT32");
  }
  require(a.op != OCTILE_QUANTIZE_BOTH ||
              (a.second_data.dtype == a.data.dtype && a.second_scale.dtype == a.scale.dtype),
          "second_data.dtype or second_scale.dtype differs from the first cast's; use the same");
}

Footprint check_tensor(const char* name, const octile_tensor& t, const Extents& e, bool written,
                       bool launching) {
  const int bytes = element_bytes(t.dtype);
  check_address(t.data, bytes, launching, name, ".data");
  require(t.reserved == 0, name, ".reserved is ", t.reserved, "; leave it 0");
  const Footprint::Dimension cols = {e.cols, t.col_stride}, rows = {e.rows, t.row_stride},
                             batch = {e.batch, t.batch_stride},
                             outer = {larger<int64_t>(e.outer, 1), t.outer_stride};
  std::array dimensions = {cols, rows, batch, outer};
  std::sort(dimensions.begin(), dimensions.end(),
            [](auto a, auto b) { return a.stride < b.stride; });
  int64_t span = 1;
  for (const auto& [extent, stride] : dimensions) {
    if (extent <= 1) continue;
    require(stride >= 0 && stride <= kLargestSpan / extent, name, " has a stride of ", stride,
            " over ", extent, " elements; strides cannot be negative or reach past 2^56");
    require(!written || stride >= span, name, " has a stride of ", stride, " over ", extent,
            " elements, so they share memory; make it at least ", span);
    span += (extent - 1) * stride;
  }
  return launching ? Footprint(name, t.data, bytes, {cols, rows, batch, outer}) : Footprint();
}

void check_tensors(const octile_cast_args& a, bool launching) {
  const bool writes_x = a.op == OCTILE_DEQUANTIZE, down = a.block_rows > 1;
  const auto check = [&](const char* name, const octile_tensor& t, int64_t rows, int64_t cols) {
    return check_tensor(name, t, {rows, cols, a.batch, a.outer}, !writes_x, launching);
  };
  const int per_byte = elements_per_byte(a.data.dtype);
  const int64_t x_cols =
      a.op == OCTILE_SILU_MUL_QUANTIZE && !a.activation.ungated ? 2 * a.cols : a.cols;
  const Footprint x =
      check_tensor("x", a.x, {a.rows, x_cols, a.batch, a.outer}, writes_x, launching);
  const Footprint data =
      check("data", a.data, down ? a.rows / per_byte : a.rows, down ? a.cols : a.cols / per_byte);
  const Footprint scale = check("scale", a.scale, ceil_div(a.rows, a.block_rows),
                                a.block_cols == kWholeRow ? 1 : ceil_div(a.cols, a.block_cols));
  if (writes_x) return check_apart({x}, {data, scale});
  if (a.op != OCTILE_QUANTIZE_BOTH) return check_apart({data, scale}, {x});
  check_apart({data, scale, check("second_data", a.second_data, a.rows, a.cols),
               check("second_scale", a.second_scale, ceil_div(a.rows, a.block_cols),
                     ceil_div(a.cols, a.block_rows))},
              {x});
}

void check_tensors(const octile_rms_norm_args& a, bool launching) {
  const Extents all = {a.rows, a.cols, a.batch, a.outer};
  const Extents blocks = {a.rows, ceil_div(a.cols, kLargestBlock), a.batch, a.outer};
  const Footprint x = check_tensor("x", a.x, all, false, launching);
  const Footprint weight = check_tensor("weight", a.weight, {1, a.cols}, false, launching);
  check_apart(
      {a.residual.data ? check_tensor("residual", a.residual, all, true, launching) : Footprint(),
       check_tensor("data", a.data, all, true, launching),
       check_tensor("scale", a.scale, blocks, true, launching)},
      {x, weight});
}

}  // namespace

void check(const octile_cast_args& a, bool launching) {
  require(a.op >= OCTILE_QUANTIZE && a.op <= OCTILE_NORMALIZE, "op is ", a.op,
          "; use an octile_cast_op");
  check_extents(a);
  check_block(a);
  check_scaling(a);
  check_dtypes(a);
  check_activation(a.activation);
  require(a.op == OCTILE_SILU_MUL_QUANTIZE || is_plain_silu(a.activation),
          "activation is set, but only OCTILE_SILU_MUL_QUANTIZE takes it; leave it 0");
  if (a.counts) {
    require(a.op == OCTILE_SILU_MUL_QUANTIZE && a.outer <= 1,
            "counts is set, but only OCTILE_SILU_MUL_QUANTIZE with no outer dimension takes it");
    check_address(a.counts, sizeof(int32_t), true, "", "counts");
  }
  if (!is_empty(a)) check_tensors(a, launching);
}

int32_t check(const octile_rms_norm_args& a, bool launching) {
  const double rows = checked_size(a.rows, "rows"), batch = checked_size(a.batch, "batch");
  const double outer = larger(checked_size(a.outer, "outer"), 1);
  const double all = checked_size(a.cols, "cols") > 0 ? rows * batch * outer : 0;
  require_support(all <= kMaxSize, "rows * batch * outer is ", all, ", but the limit is ", kMaxSize,
                  "; split it into several calls");
  require(a.scaling >= OCTILE_SCALING_DEFAULT && a.scaling <= OCTILE_POW2, "scaling is ", a.scaling,
          "; blocks of 128 take OCTILE_AMAX or OCTILE_POW2");
  require(std::isfinite(a.eps) && a.eps >= 0, "eps is ", a.eps,
          "; it must be finite and not negative, such as 1e-6");
  check_float_type(a.x.dtype, "x.dtype");
  check_float_type(a.weight.dtype, "weight.dtype");
  if (a.residual.data) check_float_type(a.residual.dtype, "residual.dtype");
  require(a.data.dtype == OCTILE_E4M3, "data.dtype is ", a.data.dtype, "; use OCTILE_E4M3");
  require(a.scale.dtype == OCTILE_FLOAT32, "scale.dtype is ", a.scale.dtype,
          "; use OCTILE_FLOAT32");
  if (all > 0) check_tensors(a, launching);
  return all;
}

}  // namespace octile::cast
