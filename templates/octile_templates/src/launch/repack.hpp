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
  return {ceil_div(p.n, p.b_block_rows), ceil_div(p.k, 128), p.b_matrices()};
}

// Launches the copy into `packed`, and points `operand` at it.
void repack_scales(octile_operand& operand, const ScaleShape& shape, ScaleOrder order, void* packed,
                   bool dependent, void* stream);

}  // namespace octile
