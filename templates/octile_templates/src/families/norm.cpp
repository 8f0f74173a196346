// The host side of the RMS norm and its cast.
#include "families/cast.hpp"
#include "families/cast_instance.hpp"
#include "problem/checks.hpp"

namespace octile::cast::norm {
namespace {

constexpr int kThreadsPerSm = 1024;     // what the instances' registers allow
constexpr int kSharedCtaThreads = 128;  // short rows share a CTA of this size

bool fits_registers(const Params& p, int dtype) {
  return p.length <= kChunk && is_aligned(p.x, dtype, 1) && is_aligned(p.data, OCTILE_E4M3, 1) &&
         is_aligned(p.weight, p.weight_dtype, 1) &&
         (!p.residual.data || (p.residual_dtype == dtype && is_aligned(p.residual, dtype, 1)));
}

bool has_whole_runs(const Params& p, int dtype) {
  return p.length % kRun == 0 && is_aligned(p.x, dtype, kRun) &&
         is_aligned(p.weight, p.weight_dtype, kRun) && is_aligned(p.data, OCTILE_E4M3, kRun) &&
         (!p.residual.data || is_aligned(p.residual, dtype, kRun));
}

int threads_of_row(int length, int steps) {
  if (length <= kSegment / 2) return length <= kSegment / 4 ? 8 : 16;
  return 32 * ceil_div(smaller(length, kChunk), steps * kSegment);
}

// Within one wave, one run for each thread is fastest. Past it, more bytes in flight are faster.
Variant variant_for(const Params& p, int dtype, const Device& device) {
  if (!fits_registers(p, dtype)) return Variant::kAny;
  const int64_t threads = int64_t{p.all_rows} * threads_of_row(p.length, 1);
  const bool is_many = threads > int64_t{device.sm_count} * kThreadsPerSm && p.length > kSegment &&
                       element_bytes(dtype) == 2;
  if (has_whole_runs(p, dtype)) return is_many ? Variant::kMany : Variant::kFew;
  return is_many ? Variant::kManyShifted : Variant::kFewShifted;
}

const Instance& instance_of(Variant variant, int dtype) {
  for (const Instance& instance : instances()) {
    if (instance.variant == variant && instance.dtype == dtype) return instance;
  }
  constexpr const char* kVariants[] = {"few", "many", "few_shifted", "many_shifted", "any"};
  fail(OCTILE_UNSUPPORTED, "this build of the library lacks the instance cast_rows_rms_norm_",
       kVariants[static_cast<int>(variant)], "_", kDTypes[dtype].name, kMissingInstanceRemedy);
}

}  // namespace

Plan<Params> plan(const octile_rms_norm_args& a, int32_t all_rows, const Device& device) {
  const auto matrices = [&](const octile_tensor& tensor, int64_t cols) {
    return view_of(tensor, a.rows, cols, a.batch, a.outer);
  };
  Params p = {};
  p.rows = Divisor::of(a.rows);
  p.batch = Divisor::of(a.batch);
  p.all_rows = all_rows;
  p.length = a.cols;
  p.x = matrices(a.x, a.cols);
  p.weight = view_of(a.weight, 1, a.cols, 1, 1);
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
  const dim3 grid(ceil_div(p.all_rows, p.cta_rows));
  // A norm of a few rows takes less time than the set-up of the GEMM after it, and leaves SMs free.
  p.releases_early = int64_t{grid.x} <= device.sm_count;
  const int threads = p.cta_rows * row_threads;
  const bool shifts =
      instance.variant == Variant::kFewShifted || instance.variant == Variant::kManyShifted;
  const int slots = shifts * threads / kTeamLanes * instance.steps * (p.residual.data ? 2 : 1);
  const int shared_bytes = slots * slot_bytes(kRun * element_bytes(a.x.dtype));
  return {instance.name, instance.kernel, {grid, threads, shared_bytes, 1, true, a.stream}, p};
}

}  // namespace octile::cast::norm
