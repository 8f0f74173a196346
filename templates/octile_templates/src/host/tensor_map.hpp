// TMA descriptors.
#pragma once

#include <cuda.h>

namespace octile {

// Matrices with contiguous rows. The address and strides must be multiples of 16 bytes.
struct Matrices {
  const void* data;
  int element_bytes;
  int64_t columns, rows, count;
  int64_t row_stride, matrix_stride;
};

// The box is swizzled over its whole width: 32, 64 or 128 bytes. If it `reads_ahead`, a miss in L2
// fetches 256 bytes of the row instead of 128.
CUtensorMap make_tensor_map(const Matrices& matrices, int box_columns, int box_rows,
                            bool reads_ahead);

}  // namespace octile
