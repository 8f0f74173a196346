#include "families/norm.hpp"

#include "catalog/tables.hpp"
#include "host/error.hpp"
#include "host/tensor_map.hpp"

namespace octile::cast::norm {
namespace {

constexpr int kThreadsPerSm = 1024;     // what the instances' registers allow
constexpr int kSharedCtaThreads = 128;  // short rows share a CTA of this size
constexpr uint32_t kMantissa = 0x7fffff;

// The stride of an extent of 1 may be anything, so it is dropped.
View view_of(const octile_tensor& tensor, int64_t cols, int64_t rows = 1, int64_t batch = 1,
             int64_t outer = 1) {
  const int64_t bytes = element_bytes(tensor.dtype);
  const auto stride = [&](int64_t extent, int64_t given) { return extent > 1 ? given * bytes : 0; };
  return {static_cast<char*>(tensor.data), stride(rows, tensor.row_stride),
          stride(cols, tensor.col_stride), stride(batch, tensor.batch_stride),
          stride(outer, tensor.outer_stride)};
}

bool has_whole_runs(const View& view, int dtype) {
  const int64_t offsets = reinterpret_cast<intptr_t>(view.data) | view.line_stride |
                          view.batch_stride | view.outer_stride;
  return view.step == element_bytes(dtype) && offsets % 16 == 0;
}

bool fits_registers(const Params& p, int dtype) {
  return p.length <= kChunk && p.length % kRun == 0 && has_whole_runs(p.x, dtype) &&
         has_whole_runs(p.weight, p.weight_dtype) && has_whole_runs(p.data, OCTILE_E4M3) &&
         (!p.residual.data || (p.residual_dtype == dtype && has_whole_runs(p.residual, dtype)));
}

int threads_of_row(int length, int steps) {
  if (length <= kSegment / 2) return length <= kSegment / 4 ? 8 : 16;
  return 32 * ceil_div(smaller(length, kChunk), steps * kSegment);
}

// Within one wave, one run for each thread is fastest. Past it, more bytes in flight are faster.
Variant variant_for(const Params& p, int dtype, const Device& device) {
  if (!fits_registers(p, dtype)) return Variant::kAny;
  const int64_t threads = int64_t{p.all_rows} * threads_of_row(p.length, 1);
  const bool is_many = threads > int64_t{device.sm_count} * kThreadsPerSm;
  return is_many && p.length > kSegment && element_bytes(dtype) == 2 ? Variant::kMany
                                                                     : Variant::kFew;
}

const Instance& instance_of(Variant variant, int dtype) {
  for (const Instance& instance : instances()) {
    if (instance.variant == variant && instance.dtype == dtype) return instance;
  }
  constexpr const char* kVariants[] = {"few", "many", "any"};
  fail(OCTILE_UNSUPPORTED, "this build of the library lacks the instance cast_rows_rms_norm_",
       kVariants[static_cast<int>(variant)], "_", kDTypes[dtype].name,
       "; generate it again with the cast family, as --only 'cast*' does");
}

}  // namespace

Plan plan(const octile_rms_norm_args& a, int32_t rows, const Device& device) {
  const auto matrices = [&](const octile_tensor& tensor, int64_t cols) {
    return view_of(tensor, cols, a.rows, a.batch, a.outer);
  };
  Params p = {};
  p.rows = Divisor::of(a.rows);
  p.batch = Divisor::of(a.batch);
  p.all_rows = rows;
  p.length = a.cols;
  p.x = matrices(a.x, a.cols);
  p.weight = view_of(a.weight, a.cols);
  if (a.residual.data) p.residual = matrices(a.residual, a.cols);
  p.data = matrices(a.data, a.cols);
  p.scale = matrices(a.scale, ceil_div(a.cols, kLargestBlock));
  p.weight_dtype = a.weight.dtype;
  p.residual_dtype = a.residual.dtype;
  p.ratio_mask = a.scaling == OCTILE_POW2 ? ~kMantissa : ~0u;
  p.eps = a.eps;
  p.inverse_length = 1.0 / a.cols;

  const Instance& instance = instance_of(variant_for(p, a.x.dtype, device), a.x.dtype);
  const int row_threads = threads_of_row(a.cols, instance.steps);
  p.row_threads = Divisor::of(row_threads);
  p.cta_rows = larger(kSharedCtaThreads / row_threads, 1);
  Launch launch;
  launch.grid = dim3(ceil_div(p.all_rows, p.cta_rows));
  launch.threads = p.cta_rows * row_threads;
  launch.stream = a.stream;
  return {&instance, p, launch};
}

}  // namespace octile::cast::norm
