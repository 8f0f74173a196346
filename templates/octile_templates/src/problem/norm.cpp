#include "problem/norm.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "host/error.hpp"
#include "host/tensor_map.hpp"
#include "octile/cast/params.hpp"
#include "problem/checks.hpp"
#include "problem/footprint.hpp"

namespace octile::cast::norm {
namespace {

constexpr int64_t kLargestSpan = int64_t{1} << 56;

struct Extents {
  int64_t cols, rows = 1, batch = 1, outer = 1;
};

int32_t checked_rows(const octile_rms_norm_args& a) {
  const double rows = checked_size(a.rows, "rows"), batch = checked_size(a.batch, "batch");
  const double all = rows * batch * larger(checked_size(a.outer, "outer"), 1);
  if (checked_size(a.cols, "cols") == 0) return 0;
  if (all > kMaxSize) {
    fail(OCTILE_UNSUPPORTED, "rows * batch * outer is ", all, ", but the limit is ", kMaxSize,
         "; split it into several calls");
  }
  return static_cast<int32_t>(all);
}

void check_settings(const octile_rms_norm_args& a) {
  require(a.scaling >= OCTILE_SCALING_DEFAULT && a.scaling <= OCTILE_POW2, "scaling is ", a.scaling,
          "; blocks of 128 take OCTILE_AMAX or OCTILE_POW2");
  require(std::isfinite(a.eps) && a.eps >= 0, "eps is ", a.eps,
          "; it must be finite and not negative, such as 1e-6");
  check_float_type(a.x.dtype, "x.dtype");
  check_float_type(a.weight.dtype, "weight.dtype");
  if (a.residual.data) check_float_type(a.residual.dtype, "residual.dtype");
  require(a.data.dtype == OCTILE_E4M3, "data.dtype is ", a.data.dtype, "; use OCTILE_E4M3");
  require(a.scale.dtype == OCTILE_FLOAT32, "scale.dtype is ", a.scale.dtype,
          "; use OCTILE_FLOAT32");
}

Footprint check_tensor(const char* name, const octile_tensor& t, const Extents& e, bool written,
                       bool launching) {
  const int bytes = element_bytes(t.dtype);
  check_address(t.data, bytes, launching, name, ".data");
  require(t.reserved == 0, name, ".reserved is ", t.reserved, "; leave it 0");
  std::pair<int64_t, int64_t> dimensions[] = {{t.col_stride, e.cols},
                                              {t.row_stride, e.rows},
                                              {t.batch_stride, e.batch},
                                              {t.outer_stride, e.outer}};
  std::sort(std::begin(dimensions), std::end(dimensions));
  int64_t span = 1;
  for (const auto& [stride, extent] : dimensions) {
    if (extent <= 1) continue;
    require(stride >= 0 && stride <= kLargestSpan / extent, name, " has a stride of ", stride,
            " over ", extent, " elements; strides cannot be negative or reach past 2^56");
    require(!written || stride >= span, name, " has a stride of ", stride, " over ", extent,
            " elements, so they share memory; make it at least ", span);
    span += (extent - 1) * stride;
  }
  return {name,
          t.data,
          bytes,
          {{e.cols, t.col_stride},
           {e.rows, t.row_stride},
           {e.batch, t.batch_stride},
           {e.outer, t.outer_stride}}};
}

void check_tensors(const octile_rms_norm_args& a, bool launching) {
  const Extents all = {a.cols, a.rows, a.batch, larger<int64_t>(a.outer, 1)};
  const Extents blocks = {ceil_div(a.cols, kLargestBlock), all.rows, all.batch, all.outer};
  constexpr int kInputs = 2;
  const Footprint tensors[] = {check_tensor("x", a.x, all, false, launching),
                               check_tensor("weight", a.weight, {a.cols}, false, launching),
                               a.residual.data
                                   ? check_tensor("residual", a.residual, all, true, launching)
                                   : Footprint("residual", nullptr, 1, {}),
                               check_tensor("data", a.data, all, true, launching),
                               check_tensor("scale", a.scale, blocks, true, launching)};
  if (!launching) return;
  for (size_t i = kInputs; i < std::size(tensors); ++i) {
    for (size_t j = 0; j < i; ++j) tensors[i].check_apart_from(tensors[j]);
  }
}

}  // namespace

int32_t check(const octile_rms_norm_args& a, bool launching) {
  const int32_t rows = checked_rows(a);
  check_settings(a);
  if (rows > 0) check_tensors(a, launching);
  return rows;
}

}  // namespace octile::cast::norm
