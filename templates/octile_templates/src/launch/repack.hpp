// Copies scales into the order that a kernel loads.
#pragma once

#include "problem/gemm.hpp"

namespace octile {

struct ScaleShape {
  int64_t rows, k_blocks, matrices;

  // In either order: a multiple of 16, held below overflow for shapes far too large to repack.
  int64_t packed_bytes() const {
    return smaller(round_up(rows, 4) * k_blocks, int64_t{1} << 28) * matrices * sizeof(float);
  }
};

inline ScaleShape a_scale_shape(const Problem& p) {
  return {ceil_div(p.m, p.a_block_rows), ceil_div(p.k, 128), p.a_matrices()};
}

inline ScaleShape b_scale_shape(const Problem& p) {
  return {ceil_div(p.n, p.b.block_rows), ceil_div(p.k, 128), p.b_matrices()};
}

// Where a copy of the scales goes. Strides count words.
struct ScaleTarget {
  void* data;
  int64_t row_stride, k_stride, batch_stride;
};

// Copies a float for each of `shape`.
void copy_scales(const Scales& from, const ScaleShape& shape, const ScaleTarget& to, bool dependent,
                 void* stream);

// Launches the copy into `packed`, and points `operand` and its `format` at it.
void repack_scales(octile_operand& operand, octile_format& format, const ScaleShape& shape,
                   ScaleOrder order, void* packed, bool dependent, void* stream);

}  // namespace octile
