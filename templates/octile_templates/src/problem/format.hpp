// An operand's format, and the layout of its scales.
#pragma once

#include <iterator>

#include "catalog/tables.hpp"
#include "octile/common/scales.hpp"

namespace octile {

inline int block_cols_of(const octile_format& format) {
  return format.block_cols ? format.block_cols : kFormats[kDefaultFormat].block_cols;
}

// The index in kFormats, or -1 if there is none. An e5m2 operand counts as an e4m3 one.
inline int format_of(int dtype, int block_cols) {
  if (dtype == OCTILE_E5M2) dtype = OCTILE_E4M3;
  for (int index = 0; index < kFormatCount; ++index) {
    for (const int group : kFormats[index].groups) {
      if (kFormats[index].dtype == dtype && group && group == block_cols) return index;
    }
  }
  return -1;
}

inline int format_of(const octile_operand& operand, const octile_format& format) {
  return format_of(operand.dtype, block_cols_of(format));
}

// Whether the operand has a format that kernels must decode. It need not have been checked.
inline bool is_decoded(const octile_operand& operand, const octile_format& format) {
  const int index = format_of(operand, format);
  return index >= 0 && kFormats[index].decodes;
}

// Whether octile_pack has interleaved the operand.
inline bool is_packed(const octile_format& format) { return format.scale_block_stride != 0; }

constexpr int kWholeRow = -1;  // as block_cols

// The columns that share a scale.
inline int64_t group_size(const octile_format& format, int64_t k) {
  return format.block_cols == kWholeRow ? larger<int64_t>(k, 1) : block_cols_of(format);
}

// The scales of a packed matrix are [chunks, rows, per_chunk], where a chunk has 128 columns.
struct PackedShape {
  int chunks, rows, per_chunk;  // the rows include their padding

  int64_t chunk_scales() const { return int64_t{rows} * per_chunk; }
};

inline PackedShape packed_shape(const octile_format& format, int rows, int k) {
  if (format.block_cols == kWholeRow) return {1, round_up(rows, 16), 1};
  return {ceil_div(k, 128), round_up(rows, 16), 128 / block_cols_of(format)};
}

// A packed operand with its row exponents set. By default, those of MX follow its last scales.
octile_operand with_row_exponents(octile_operand operand, const octile_format& format, int k);

constexpr bool is_fp8(int dtype) { return dtype == OCTILE_E4M3 || dtype == OCTILE_E5M2; }
constexpr bool is_16_bit(int dtype) { return dtype == OCTILE_BFLOAT16 || dtype == OCTILE_FLOAT16; }

constexpr int element_bytes(int dtype) {
  return dtype == OCTILE_FLOAT32 ? 4 : is_16_bit(dtype) ? 2 : 1;
}

constexpr int id_bytes(int dtype) { return dtype == OCTILE_INT64 ? 8 : 4; }

constexpr int scale_bytes(int type) {
  return type == OCTILE_SCALES_FLOAT32 ? 4 : type >= OCTILE_SCALES_E8M0 ? 1 : 2;
}

// It is 1 for types of a byte or more, and for values that are no octile_dtype.
constexpr int elements_per_byte(int dtype) {
  const bool is_narrow = unsigned(dtype) < std::size(kDTypes) && kDTypes[dtype].bits < 8;
  return is_narrow ? 8 / kDTypes[dtype].bits : 1;
}

// The bytes that `k` quantized elements take.
constexpr int64_t data_bytes(int dtype, int64_t k) { return k * kDTypes[dtype].bits / 8; }

// What dispatch needs to know of b, or of a layer's weights. It holds no padding.
struct WeightForm {
  int32_t format;       // an index into kFormats
  int32_t block_rows;   // 1 if the format is decoded
  int32_t per_channel;  // each row has one scale, which an epilogue can apply
  // If it is packed: its entries of scales, as formats/packed.hpp describes them.
  int32_t entry_bytes = 0, entry_shift = 0, has_zero_points = 0;

  const FormatRecord& record() const { return kFormats[format]; }
  double bytes_per_element() const { return record().element_bits / 8.0; }
  // If it is packed: what a kernel reads for 128 columns of a row.
  int chunk_bytes() const { return 64 + (4 >> entry_shift) * (entry_bytes + has_zero_points); }
  // The scale block height used to look up rules.
  int rule_block_rows() const { return per_channel ? 128 : block_rows; }
};

WeightForm weight_form(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k);

// How an operand's scales lie in memory.
enum ScaleOrder : int32_t {
  kScattered = 0,  // in neither order, or not as whole 32-bit words
  kAlongRows = 1,  // each K block's scales are contiguous, and start on 16 bytes
  kAlongK = 2,
  kBothOrders = kAlongRows | kAlongK,
};

// The strides of dimensions of one, which may hold anything, become 0.
Scales describe_scales(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k, int64_t matrices);

ScaleOrder scale_order(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k, int64_t matrices);

}  // namespace octile
