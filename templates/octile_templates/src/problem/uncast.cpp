#include "problem/uncast.hpp"

#include "problem/checks.hpp"

namespace octile {
namespace {

const FormatRecord& record_of(const NamedWeight& weight) {
  return kFormats[format_of(weight.operand, weight.format)];
}

// Whether the kernels' offsets within one packed matrix fit 32 bits.
bool has_narrow_offsets(const NamedWeight& w) {
  const double rows = w.rows > 1 ? w.rows : 0, chunks = w.k / 128.0 + 1;
  const double global_scales =
      w.operand.global_scale ? rows * w.operand.global_scale_row_stride : 0;
  return rows * w.operand.row_stride < 0x1p32 && global_scales < 0x1p30 &&
         chunks * w.format.scale_block_stride < 0x1p30;
}

}  // namespace

InputPath input_path(const octile_operand& x, const char* x_name, int64_t rows,
                     std::initializer_list<NamedWeight> weights, int cast_input) {
  const NamedWeight* demanding = nullptr;  // a weight that must not run on cast input
  for (const NamedWeight& each : weights) {
    if (format_of(each.operand, each.format) < 0) return kCastInput;  // its own check tells why
    const FormatRecord& record = record_of(each);
    const bool demands = record.needs_packing ||
                         (record.packing == Packing::kInterleave && cast_input == OCTILE_OFF);
    if (demands && !demanding) demanding = &each;
  }
  const auto give_up = [&](const auto&... cause) {
    if (!demanding) return kCastInput;
    const FormatRecord& record = record_of(*demanding);
    fail(OCTILE_UNSUPPORTED, demanding->name, " is ", record.name,
         record.needs_packing ? "" : " and cast_input is off", ", but ", cause...,
         record.needs_packing ? "" : ", or leave cast_input at its default");
  };
  for (const NamedWeight& each : weights) {
    if (record_of(each).packing != Packing::kInterleave)
      return give_up(each.name, " is ", record_of(each).name, "; give both a 4-bit format");
  }
  if (!is_16_bit(x.dtype)) {
    return give_up(x_name, " is ", is_fp8(x.dtype) ? "in FP8" : "not of 16 bits",
                   "; pass it in bfloat16 or float16, to a linear or an expert layer");
  }
  for (const NamedWeight& each : weights) {
    if (!is_packed(each.format))
      return give_up(each.name, " is not packed; pack it once, with octile.pack or octile_pack");
    if (!has_narrow_offsets(each))
      return give_up("a matrix of ", each.name, " spans over 4 GB; split its rows");
  }
  if (!is_aligned(x.data, 16) || (rows > 1 && x.row_stride % 8))
    return give_up("the rows of ", x_name, " don't start on 16 bytes; copy it");
  if (rows > 1 && x.row_stride > INT32_MAX)
    return give_up("the rows of ", x_name, " lie over 4 GB apart; copy it");
  return demanding ? kUncastInput : kUncastIfLegal;
}

}  // namespace octile
