// A packed 4-bit weight as the kernels for uncast input take it.
#pragma once

#include "octile/formats/packed.hpp"
#include "problem/format.hpp"

namespace octile {

inline formats::PackedWeight describe_packed(const octile_operand& given,
                                             const octile_format& format, int rows, int k) {
  const octile_operand w = with_row_exponents(given, format, k);
  const WeightForm form = weight_form(w, format, rows, k);
  const int bytes = scale_bytes(format.scale_type);
  const auto tensor = [](const void* data, int64_t stride, int element_bytes) {
    // The stride of a single matrix may be anything.
    return formats::PackedTensor{static_cast<const char*>(data),
                                 int64_t(uint64_t(stride) * element_bytes)};
  };
  formats::PackedWeight weight = {};
  weight.elements = tensor(w.data, w.batch_stride, 1);
  weight.scales = tensor(w.scale, w.scale_batch_stride, bytes);
  weight.row_exponents = tensor(w.row_exponent, w.row_exponent_batch_stride, 1);
  weight.zero_points = tensor(w.zero_point, w.scale_batch_stride, 1);
  weight.global_scales = tensor(w.global_scale, w.global_scale_batch_stride, sizeof(float));
  weight.row_stride = rows > 1 ? w.row_stride : data_bytes(w.dtype, round_up(k, 32));
  weight.global_scale_row_stride = rows > 1 ? w.global_scale_row_stride * sizeof(float) : 0;
  weight.rows = rows, weight.k = k;
  if (format.block_cols != kWholeRow)
    weight.chunk_entries = format.scale_block_stride * bytes / form.entry_bytes;
  weight.entry_bytes = form.entry_bytes, weight.entry_shift = form.entry_shift;
  weight.scale_type = format.scale_type;
  return weight;
}

}  // namespace octile
