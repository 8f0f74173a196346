#include "problem/cast.hpp"

#include <iterator>
#include <utility>

#include "host/error.hpp"
#include "host/tensor_map.hpp"
#include "octile/common/math.hpp"
#include "problem/checks.hpp"
#include "problem/format.hpp"

namespace octile::cast {
namespace {

constexpr int64_t kLargestExtent = int64_t{1} << 40;
constexpr int64_t kLargestSpan = int64_t{1} << 56;

// One tensor of a call, with its extents.
struct Argument {
  const char* name;
  const octile_tensor& tensor;
  int64_t rows, cols;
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

// From a tensor's address to the end of its last element.
struct Span {
  uintptr_t start, end;
  bool gapless;

  // Outputs may interleave, so a span with gaps is sure to hold only its first address.
  bool holds(uintptr_t address) const {
    return address == start || (gapless && start < address && address < end);
  }
};

Span check_tensor(const octile_cast_args& a, const Argument& argument, bool written,
                  bool launching) {
  const auto& [name, tensor, rows, cols] = argument;
  const int bytes = element_bytes(tensor.dtype);
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  require(start || !launching, name, ".data is NULL; pass device memory");
  require(start % bytes == 0, name, ".data is not aligned to its ", bytes, "-byte elements");
  require(tensor.reserved == 0, name, ".reserved is ", tensor.reserved, "; leave it 0");
  const std::pair<int64_t, int64_t> dimensions[] = {{rows, tensor.row_stride},
                                                    {cols, tensor.col_stride},
                                                    {a.batch, tensor.batch_stride},
                                                    {a.outer, tensor.outer_stride}};
  int64_t last = 0;
  double elements = 1;
  for (const auto& [extent, stride] : dimensions) {
    if (extent <= 1) continue;
    require(stride >= 0 && stride <= kLargestSpan / extent, name, " has a stride of ", stride,
            " over ", extent, " elements; strides cannot be negative or reach past 2^56");
    require(stride > 0 || !written, name, " has a stride of 0 over ", extent,
            " elements; an output's elements cannot share memory");
    last += (extent - 1) * stride;
    elements *= extent;
  }
  return {start, start + (last + 1) * bytes, elements == last + 1};
}

void check_tensors(const octile_cast_args& a, bool launching) {
  const bool writes_x = a.op == OCTILE_DEQUANTIZE;
  const int64_t x_cols = a.op == OCTILE_SILU_MUL_QUANTIZE ? 2 * a.cols : a.cols;
  const Span x = check_tensor(a, {"x", a.x, a.rows, x_cols}, writes_x, launching);
  const int per_byte = elements_per_byte(a.data.dtype);
  const bool down = a.block_rows > 1;
  const Argument others[] = {
      {"data", a.data, down ? a.rows / per_byte : a.rows, down ? a.cols : a.cols / per_byte},
      {"scale", a.scale, ceil_div(a.rows, a.block_rows),
       a.block_cols == kWholeRow ? 1 : ceil_div(a.cols, a.block_cols)},
      {"second_data", a.second_data, a.rows, a.cols},
      {"second_scale", a.second_scale, ceil_div(a.rows, a.block_cols),
       ceil_div(a.cols, a.block_rows)}};
  Span spans[std::size(others)];
  for (int i = 0; i < (a.op == OCTILE_QUANTIZE_BOTH ? 4 : 2); ++i) {
    const Span& span = spans[i] = check_tensor(a, others[i], !writes_x, launching);
    if (!launching) continue;
    require(span.end <= x.start || x.end <= span.start, others[i].name,
            " overlaps x in memory; pass separate buffers");
    for (int j = 0; j < i && !writes_x; ++j) {
      require(!span.holds(spans[j].start) && !spans[j].holds(span.start), others[i].name,
              " overlaps ", others[j].name, " in memory; pass separate buffers");
    }
  }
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
    require(reinterpret_cast<uintptr_t>(a.counts) % 4 == 0, "counts is not aligned to 4 bytes");
  }
  if (!is_empty(a)) check_tensors(a, launching);
}

}  // namespace octile::cast
