// The calls of octile.h that pack weights.
#include "problem/pack.hpp"

#include "host/device.hpp"
#include "host/error.hpp"
#include "launch/fold.hpp"
#include "launch/interleave.hpp"
#include "launch/repack.hpp"

namespace octile {
namespace {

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
    const auto args = read_struct(given, "octile_pack_args");
    require(data_bytes && scale_bytes,
            "data_bytes or scale_bytes is NULL; pass the addresses of two int64_t");
    const PackedLayout layout = check_pack(args, true);
    *data_bytes = layout.data_bytes;
    *scale_bytes = layout.scale_bytes;
  });
}

octile_status octile_pack(const octile_pack_args* given, octile_operand* packed,
                          octile_format* format) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_pack_args");
    require(packed && format, "packed or format is NULL; pass the addresses of both structs");
    PackedLayout layout = check_pack(args, false);
    octile_operand& to = layout.operand;
    to.scale = static_cast<const float*>(args.scale);
    if (args.rows > 0 && args.k > 0 && args.batch > 0) {
      current_device();  // throws unless it is a Hopper card
      if (layout.data_bytes > 0) to.data = args.data;
      const Packing packing = kFormats[format_of(args.weight, args.format)].packing;
      if (packing == Packing::kInterleave) {
        launch_interleave(args, to);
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
