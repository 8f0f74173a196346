#include "problem/format.hpp"

#include "problem/checks.hpp"

namespace octile {
namespace {

bool has_mx_scales(const octile_format& format) {
  return format.block_cols == kMxBlock && format.scale_type == OCTILE_SCALES_E8M0;
}

bool lie_along_rows(const Scales& s, int64_t scale_rows) {
  return s.as_words && (scale_rows <= 1 || s.row_stride == 4) &&
         (s.k_stride | s.batch_stride) % 16 == 0 && is_aligned(s.data, 16);
}

}  // namespace

WeightForm weight_form(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k) {
  const int index = format_of(operand, format);
  if (is_packed(format)) {
    // The four MX scales of a chunk are one word. Other entries serve at least 32 columns.
    const int scales = packed_shape(format, rows, k).per_chunk;
    const int entries = has_mx_scales(format) ? 1 : smaller(scales, 4);
    return {index,
            1,
            false,
            scales / entries * scale_bytes(format.scale_type),
            __builtin_ctz(4 / entries),
            operand.zero_point != nullptr};
  }
  if (kFormats[index].decodes) return {index, 1, false};
  return {index, operand.block_rows,
          operand.block_rows == 1 && rows > 1 && k > 128 && operand.scale_k_stride == 0};
}

octile_operand with_row_exponents(octile_operand operand, const octile_format& format, int k) {
  if (operand.row_exponent) return operand;
  const int64_t offset = packed_shape(format, 0, k).chunks * format.scale_block_stride;
  operand.row_exponent =
      reinterpret_cast<const uint8_t*>(reinterpret_cast<uintptr_t>(operand.scale) + offset);
  operand.row_exponent_batch_stride = operand.scale_batch_stride;
  return operand;
}

Scales describe_scales(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k, int64_t matrices) {
  const int bytes = scale_bytes(format.scale_type);
  Scales s = {};
  s.data = reinterpret_cast<const char*>(operand.scale);
  s.type = is_packed(format) ? kPackedScales : format.scale_type;
  s.shift = __builtin_ctz(operand.block_rows);
  s.as_words = format.scale_type == OCTILE_SCALES_FLOAT32;
  if (k == 0 || rows == 0 || matrices == 0) return s;
  if (rows > operand.block_rows) s.row_stride = operand.scale_row_stride * bytes;
  if (matrices > 1) s.batch_stride = operand.scale_batch_stride * bytes;
  if (has_mx_scales(format)) {
    s.mx_stride = k > kMxBlock || is_packed(format) ? operand.scale_k_stride : 1;
    if (k > 128)
      s.k_stride = format.scale_block_stride ? format.scale_block_stride : int64_t{4} * s.mx_stride;
    const bool whole = is_packed(format) || ceil_div(k, kMxBlock) % 4 == 0;
    s.as_words = whole && s.mx_stride == 1 &&
                 (s.row_stride | s.k_stride | s.batch_stride) % 4 == 0 && is_aligned(s.data, 4);
  } else if (k > larger<int64_t>(128, group_size(format, k))) {
    // A packed operand with one scale in each chunk may have any scale_k_stride.
    s.k_stride = (is_packed(format) ? 1 : operand.scale_k_stride) * bytes;
  }
  s.bulk = operand.block_rows == 1 && lie_along_rows(s, rows);
  return s;
}

ScaleOrder scale_order(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k, int64_t matrices) {
  const Scales s = describe_scales(operand, format, rows, k, matrices);
  const bool along_k = s.as_words && (k <= 128 || s.k_stride == 4);
  return ScaleOrder((lie_along_rows(s, ceil_div(rows, operand.block_rows)) ? kAlongRows : 0) |
                    (along_k ? kAlongK : 0));
}

}  // namespace octile
