#include "dispatch/input_cast.hpp"

#include "host/error.hpp"
#include "host/tensor_map.hpp"
#include "octile/common/math.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

constexpr int kAlignment = 256;

}  // namespace

InputCast split_off_cast(octile_gemm_args& args, bool planning) {
  require(args.layout == OCTILE_DENSE && args.batch == 1, "layout is ", args.layout,
          " and batch is ", args.batch, "; a linear layer takes OCTILE_DENSE and 1");
  check_float_type(args.a.dtype, "a.dtype");
  const int64_t m = checked_size(args.m, "m"), k = checked_size(args.k, "k");
  check_address(args.a.data, element_bytes(args.a.dtype), !planning && m * k > 0, "a", ".data");
  check_stride(m, args.a.row_stride, 1, "a", "row_stride");
  const int64_t pitch = round_up(m, 4), data_bytes = round_up(m * k, kAlignment);
  const int64_t bytes = data_bytes + round_up(pitch * ceil_div(k, 128) * 4, kAlignment);
  const auto at = [&](int64_t offset) {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(args.workspace) + offset);
  };
  octile_cast_args cast = {};
  cast.size = sizeof cast;
  cast.rows = m;
  cast.cols = k;
  cast.batch = 1;
  cast.block_rows = 1;
  cast.block_cols = 128;
  cast.x = {
      const_cast<void*>(args.a.data), m > 1 ? args.a.row_stride : k, 1, 0, 0, args.a.dtype, 0};
  cast.data = {at(0), k, 1, 0, 0, OCTILE_E4M3, 0};
  cast.scale = {at(data_bytes), 1, pitch, 0, 0, OCTILE_FLOAT32, 0};
  cast.stream = args.stream;
  args.a = {at(0), static_cast<float*>(at(data_bytes)), k, 0, 1, pitch, 0, OCTILE_E4M3, 1};
  args.a_format = {};
  args.workspace_bytes = args.workspace ? larger(args.workspace_bytes, int64_t{0}) - bytes : 0;
  args.workspace = at(bytes);
  return {cast, bytes};
}

}  // namespace octile
