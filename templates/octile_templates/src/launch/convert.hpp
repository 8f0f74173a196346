// The small kernels that prepare memory for a GEMM: they fold, widen, interleave, copy scales and
// clear.
#pragma once

#include "problem/gemm.hpp"

namespace octile {

// Folds MX scales into the elements, which gives FP8 with power-of-two scales over longer runs.
struct Fold {
  octile_operand from;
  octile_format format;
  int rows, k, matrices;
  // Packed rows of `from`'s FP8 type, or of e4m3. A scale_k_stride of 0 asks for one scale a row.
  octile_operand to;
  float* worst_error;  // of a row with one scale; may be null
  // Groups along K share no scale: that of group g in K block b goes where block b + g's would.
  // Each further part of a row raises b or g, so no two parts meet there.
  const int32_t* ends = nullptr;
  int groups = 0;
};

void launch_fold(const Fold& fold, bool dependent, void* stream);

// Rounds a packed 4-bit matrix to e4m3 with one float scale a row, as the mixed-input kernel does.
struct Widening {
  octile_operand from;
  octile_format format;
  int rows, k;    // K is a multiple of 16
  int slab_rows;  // those that `to` holds at a time; a multiple of 16, unless it is all of them
  octile_operand to;
};

// Writes the slab that starts at `first_row`. It may read the weight before the previous kernel
// ends.
void launch_widening(const Widening& widening, int first_row, bool dependent, void* stream);

// Brings a 4-bit weight into the packed layout, at the addresses and with the strides of `to`.
void launch_interleave(const octile_pack_args& args, const octile_operand& to,
                       const octile_format& format);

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

// Zeroes words. Unlike cudaMemsetAsync, a dependent launch lets the next kernel set up meanwhile.
void launch_clear(uint32_t* words, int count, bool dependent, void* stream);

}  // namespace octile
