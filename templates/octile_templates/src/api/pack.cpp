// The calls of octile.h that pack weights, and the layout that packing gives each format.
#include "host/device.hpp"
#include "launch/convert.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

constexpr double kMostElements = 0x1p40;

struct PackedLayout {
  octile_operand operand;  // octile_pack sets the addresses of its data and scales
  octile_format format;
  int64_t data_bytes, scale_bytes;
  int64_t zero_point_bytes = 0, row_exponent_bytes = 0;  // in buffers of their own
};

// The layout of formats/packed.hpp.
PackedLayout lay_out_4_bits(const octile_pack_args& args) {
  const PackedShape shape = packed_shape(args.format, args.rows, args.k);
  const bool is_mx = args.format.scale_type == OCTILE_SCALES_E8M0;
  PackedLayout layout = {args.weight, args.format, 0, 0};
  layout.format.scale_block_stride = larger<int64_t>(shape.chunk_scales(), 16);
  octile_operand& to = layout.operand;
  to.block_rows = 1;
  to.row_stride = data_bytes(to.dtype, round_up(args.k, 32));
  to.batch_stride = args.rows * to.row_stride;
  to.scale = static_cast<const float*>(args.scale);
  to.scale_row_stride = shape.per_chunk;
  to.scale_k_stride = 1;
  to.scale_batch_stride = (shape.chunks + is_mx) * shape.chunk_scales();
  layout.data_bytes = args.batch * to.batch_stride;
  if (layout.data_bytes == 0) return layout;
  const int64_t scales = args.batch * to.scale_batch_stride;
  layout.scale_bytes = scales * scale_bytes(args.format.scale_type);
  if (is_mx) {
    to = with_row_exponents(to, layout.format, args.k);
    return layout;
  }
  // An array goes to the caller's buffer for it, or else follows the scales.
  const auto place = [&](void* own, int64_t& own_bytes, int64_t bytes) {
    const uintptr_t next = reinterpret_cast<uintptr_t>(args.scale) + layout.scale_bytes;
    (own ? own_bytes : layout.scale_bytes) += bytes;
    return static_cast<const uint8_t*>(own ? own : reinterpret_cast<void*>(next));
  };
  if (to.zero_point) to.zero_point = place(args.zero_point, layout.zero_point_bytes, scales);
  to.row_exponent = place(args.row_exponent, layout.row_exponent_bytes, args.batch * shape.rows);
  to.row_exponent_batch_stride = shape.rows;
  return layout;
}

PackedLayout lay_out(const octile_pack_args& args, bool folds_rows) {
  const WeightForm form = weight_form(args.weight, args.format, args.rows, args.k);
  const Packing packing = form.record().packing;
  if (packing == Packing::kInterleave) return lay_out_4_bits(args);
  const int64_t k_blocks = ceil_div(args.k, 128), pitch = round_up(args.rows, 4);
  PackedLayout layout = {args.weight, {}, 0, 0};
  octile_operand& to = layout.operand;
  const auto set_scale_strides = [&](int64_t row, int64_t k, int64_t batch) {
    to.scale_row_stride = row, to.scale_k_stride = k, to.scale_batch_stride = batch;
  };
  to.block_rows = form.block_rows;
  if (form.per_channel || (packing == Packing::kFold && folds_rows)) {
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

// Only planning accepts NULL pointers.
PackedLayout check_pack(const octile_pack_args& args, bool planning) {
  const int rows = checked_size(args.rows, "rows"), k = checked_size(args.k, "k"),
            batch = checked_size(args.batch, "batch");
  const int format = format_of(args.weight, args.format);
  const int multiple = format < 0 ? 1 : smaller(kFormats[format].k_multiple, 16);
  require(k % multiple == 0, "k is ", k, "; it must be a multiple of ", multiple,
          ", so pad the weight");
  require(args.reserved == 0, "reserved is ", args.reserved, "; leave it 0");
  require_support(1.0 * round_up(rows, 32) * round_up(k, 4096) * batch <= kMostElements,
                  "the weight has over 2^40 elements, with its padding; pack it in parts");
  check_weights(args.weight, args.format, "weight", rows, k, batch, planning);
  require(!is_packed(args.format), "weight is packed already; use it as it is");
  // One scale a row may change a weight, so only a caller who can check that gets it. Sizes are
  // those of the larger form, so that the same buffers serve for packing again.
  const PackedLayout layout = lay_out(args, !planning && args.worst_error && !args.keep_blocks);
  check_address(args.data, 16, !planning && layout.data_bytes > 0, "", "data");
  check_address(args.scale, 16, !planning && layout.scale_bytes > 0, "", "scale");
  check_address(args.zero_point, 16, false, "", "zero_point");
  check_address(args.row_exponent, 16, false, "", "row_exponent");
  check_address(args.worst_error, sizeof(float), false, "", "worst_error");
  if (planning || rows == 0 || k == 0 || batch == 0) return layout;
  check_apart_from_weight({{"data", args.data, 1, {{layout.data_bytes}}},
                           {"scale", args.scale, 1, {{layout.scale_bytes}}},
                           {"zero_point", args.zero_point, 1, {{layout.zero_point_bytes}}},
                           {"row_exponent", args.row_exponent, 1, {{layout.row_exponent_bytes}}}},
                          {"weight", "weight.scale"}, args.weight, args.format, batch, rows, k);
  return layout;
}

void pack_scales(const octile_pack_args& args, const octile_operand& to) {
  Scales from = describe_scales(args.weight, args.format, args.rows, args.k, args.batch);
  const int64_t k_blocks = ceil_div(args.k, 128);
  from.shift = 0;
  const int rows = ceil_div(args.rows, to.block_rows);
  copy_scales(from, {rows, to.scale_k_stride ? k_blocks : 1, args.batch},
              {args.scale, to.scale_row_stride, to.scale_k_stride, to.scale_batch_stride}, true,
              args.stream);
}

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_pack_bytes(const octile_pack_args* given, int64_t* data_bytes,
                                int64_t* scale_bytes) {
  return guarded([&] {
    const PackedLayout layout = check_pack(checked_struct(given, "octile_pack_args"), true);
    result_at(data_bytes, "data_bytes") = layout.data_bytes;
    result_at(scale_bytes, "scale_bytes") = layout.scale_bytes;
  });
}

octile_status octile_pack(const octile_pack_args* given, octile_operand* packed,
                          octile_format* format) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_pack_args");
    require(packed && format, "packed or format is NULL; pass the addresses of both structs");
    PackedLayout layout = check_pack(args, false);
    octile_operand& to = layout.operand;
    to.scale = static_cast<const float*>(args.scale);
    if (args.rows > 0 && args.k > 0 && args.batch > 0) {
      current_device();  // throws unless it is a Hopper card
      if (layout.data_bytes > 0) to.data = args.data;
      const Packing packing = kFormats[format_of(args.weight, args.format)].packing;
      if (packing == Packing::kInterleave) {
        launch_interleave(args, to, layout.format);
      } else if (packing == Packing::kFold) {
        launch_fold({args.weight, args.format, int(args.rows), int(args.k), int(args.batch), to,
                     args.worst_error},
                    true, args.stream);
      } else {
        pack_scales(args, to);
      }
    }
    *packed = to;
    *format = layout.format;
  });
}
