// What an operand and its octile_format come to.
#pragma once

#include "octile/common/scales.hpp"

namespace octile {

inline bool is_mx(const octile_format& format) { return format.block_cols == kMxBlock; }

// MXFP4 from octile_pack.
inline bool is_packed(const octile_format& format) { return format.scale_block_stride != 0; }

constexpr int scale_bytes(int type) {
  return type == OCTILE_SCALES_FLOAT32 ? 4 : type == OCTILE_SCALES_E8M0 ? 1 : 2;
}

// Of `k` elements.
constexpr int64_t data_bytes(int dtype, int64_t k) { return dtype == OCTILE_E2M1 ? k / 2 : k; }

constexpr double bytes_per_weight(int format) { return format == kMxfp4 ? 0.5 : 1; }

// What dispatch needs to know of b, or of a layer's weights. It holds no padding.
struct WeightForm {
  int32_t format;
  int32_t block_rows;   // 1 in MX
  int32_t per_channel;  // one scale for a whole row, which tuned instances apply in their epilogue

  // Whose rules and instances serve it.
  int tuned_block_rows() const { return per_channel ? 128 : block_rows; }
};

WeightForm weight_form(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k);

// How an operand's scales lie in memory.
enum ScaleOrder : int32_t {
  kScattered = 0,  // or not as words
  kAlongRows = 1,  // and each K block's start on 16 bytes
  kAlongK = 2,
  kBothOrders = kAlongRows | kAlongK,
};

// The strides of dimensions of one, which may hold anything, become 0.
Scales describe_scales(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k, int64_t matrices);

ScaleOrder scale_order(const octile_operand& operand, const octile_format& format, int64_t rows,
                       int64_t k, int64_t matrices);

}  // namespace octile
