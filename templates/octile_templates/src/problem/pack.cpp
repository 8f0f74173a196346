#include "problem/pack.hpp"

#include "host/error.hpp"
#include "problem/checks.hpp"
#include "problem/operand_footprint.hpp"

namespace octile {
namespace {

constexpr double kMostElements = 0x1p40;

PackedLayout lay_out(const octile_pack_args& args) {
  const WeightForm form = weight_form(args.weight, args.format, args.rows, args.k);
  const Packing packing = form.record().packing;
  const int64_t k_blocks = ceil_div(args.k, 128), pitch = round_up(args.rows, 4);
  PackedLayout layout = {args.weight, {}, 0, 0};
  octile_operand& to = layout.operand;
  const auto set_scale_strides = [&](int64_t row, int64_t k, int64_t batch) {
    to.scale_row_stride = row, to.scale_k_stride = k, to.scale_batch_stride = batch;
  };
  to.block_rows = form.block_rows;
  if (packing == Packing::kInterleave) {
    layout.format = {args.format.scale_type, args.format.block_cols, 4 * pitch};
    set_scale_strides(4, 1, 4 * pitch * k_blocks);
  } else if (form.per_channel || (packing == Packing::kFold && !args.keep_blocks)) {
    set_scale_strides(1, 0, args.rows);
  } else if (form.block_rows == 1) {
    set_scale_strides(1, pitch, pitch * k_blocks);
  } else {
    set_scale_strides(k_blocks, 1, ceil_div(args.rows, 128) * k_blocks);
  }
  layout.scale_bytes = args.batch * to.scale_batch_stride * scale_bytes(layout.format.scale_type);
  if (packing != Packing::kScales) {
    to.row_stride = data_bytes(to.dtype, args.k);
    to.batch_stride = args.rows * to.row_stride;
    layout.data_bytes = args.batch * to.batch_stride;
  }
  return layout;
}

}  // namespace

PackedLayout check_pack(const octile_pack_args& args, bool planning) {
  const int rows = checked_size(args.rows, "rows"), k = checked_size(args.k, "k"),
            batch = checked_size(args.batch, "batch");
  require(k % 16 == 0, "k is ", k, "; it must be a multiple of 16, so pad the weight");
  require(args.reserved == 0, "reserved is ", args.reserved, "; leave it 0");
  if (1.0 * round_up(rows, 32) * round_up(k, 4096) * batch > kMostElements) {
    fail(OCTILE_UNSUPPORTED,
         "the weight has over 2^40 elements, with its padding; pack it in parts");
  }
  check_weights(args.weight, args.format, "weight", rows, k, batch, planning);
  require(!is_packed(args.format), "weight is packed already; use it as it is");
  const PackedLayout layout = lay_out(args);
  check_address(args.data, 16, !planning && layout.data_bytes > 0, "", "data");
  check_address(args.scale, 16, !planning && layout.scale_bytes > 0, "", "scale");
  check_address(args.worst_error, sizeof(float), false, "", "worst_error");
  if (planning || rows == 0 || k == 0 || batch == 0) return layout;
  const Footprint data("data", args.data, 1, {{layout.data_bytes}}),
      scale("scale", args.scale, 1, {{layout.scale_bytes}});
  data.check_apart_from(scale);
  for (const Footprint& source :
       {data_of("weight", args.weight, batch, rows, k),
        scales_of("weight.scale", args.weight, args.format, batch, rows, k)}) {
    data.check_apart_from(source);
    scale.check_apart_from(source);
  }
  return layout;
}

}  // namespace octile
