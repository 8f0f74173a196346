// The memory that a checked operand takes.
#pragma once

#include "host/tensor_map.hpp"
#include "problem/footprint.hpp"
#include "problem/format.hpp"

namespace octile {

inline Footprint data_of(const char* name, const octile_operand& operand, int matrices, int rows,
                         int k) {
  return {name,
          operand.data,
          element_bytes(operand.dtype),
          {{matrices, operand.batch_stride},
           {rows, operand.row_stride},
           {k / elements_per_byte(operand.dtype)}}};
}

inline Footprint scales_of(const char* name, const octile_operand& operand,
                           const octile_format& format, int matrices, int rows, int k) {
  const bool tiled = is_packed(format);
  const int64_t scales = ceil_div(k, tiled ? 128 : block_cols_of(format));
  return {name,
          operand.scale,
          scale_bytes(format.scale_type),
          {{matrices, operand.scale_batch_stride},
           {ceil_div(rows, operand.block_rows), operand.scale_row_stride},
           {scales, tiled ? format.scale_block_stride : operand.scale_k_stride}}};
}

}  // namespace octile
