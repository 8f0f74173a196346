// The collective family: CUTLASS's stock kernel. Settings and sizes that CUTLASS would alter
// silently or get wrong are refused here.
#include <algorithm>

#include "families/gemm.hpp"
#include "host/error.hpp"
#include "launch/convert.hpp"
#include "octile/gemm/collective/problem.hpp"

namespace octile::collective {
namespace {

constexpr int64_t kIndexLimit = int64_t{1} << 30;   // CUTLASS indexes and rounds up in int
constexpr int64_t kStrideLimit = int64_t{1} << 39;  // TMA takes 40 bits of bytes
constexpr unsigned kPerRowOfA = k1x1 | k1x128, kPerRowOfB = k1x1 | k128x1;

const Kernel& kernel_of(const GemmInstance& instance) {
  return *static_cast<const Kernel*>(instance.variant);
}

// The instance's own granularity counts, since an operand of one row may have either.
int block_rows_of(const GemmInstance& instance, unsigned per_row) {
  return instance.granularities & per_row ? 1 : 128;
}

// The only order in which the kernel reads an operand's scales.
ScaleOrder scale_order_of(const Kernel& kernel, int block_rows) {
  return block_rows == 1 && kernel.scale_alignment > 1 ? kAlongRows : kAlongK;
}

int narrow(double value, const char* what) {
  require_support(value >= 0 && value < kIndexLimit, "a collective kernel needs ", what,
                  " from 0 to 2^30; use a tuned instance");
  return static_cast<int>(value);
}

// A dimension of one element may have any stride, but TMA checks it all the same.
int64_t stride_or(int64_t packed, int64_t stride, int64_t extent) {
  if (extent == 1) return packed;
  require_support(stride >= 0 && stride < kStrideLimit,
                  "a collective kernel needs strides from 0 to 2^39; use a tuned instance");
  return stride;
}

Operand to_operand(const Kernel& kernel, const octile_operand& given, int block_rows, int64_t rows,
                   const octile_gemm_args& args) {
  const int64_t row_blocks = ceil_div(rows, block_rows), k_blocks = ceil_div(args.k, 128);
  const bool along_rows = scale_order_of(kernel, block_rows) == kAlongRows;
  const int64_t inner = along_rows ? row_blocks : k_blocks;
  const int64_t outer = along_rows ? k_blocks : row_blocks;
  const int64_t pitch = stride_or(
      round_up(inner, 4), along_rows ? given.scale_k_stride : given.scale_row_stride, outer);
  const int64_t batch_stride = stride_or(0, given.scale_batch_stride, args.batch);
  narrow(1.0 * pitch * outer + 1.0 * batch_stride * args.batch, "the span of the scales");
  return {given.data,
          stride_or(args.k, given.row_stride, rows),
          stride_or(0, given.batch_stride, args.batch),
          given.scale,
          static_cast<int>(pitch),
          static_cast<int>(batch_stride)};
}

void set_schedule(Problem& problem, const Kernel& kernel, const octile_options& options,
                  const Settings& settings) {
  require_support(settings.sm_count >= kernel.cluster_size,
                  "options.sm_limit is below this instance's ", "cluster of ", kernel.cluster_size,
                  "; raise it or use another instance");
  require_support(kernel.splits_k || settings.schedule == OCTILE_DATA_PARALLEL,
                  "a ping-pong kernel cannot split k; set options.schedule to data_parallel");
  // Given few SMs, CUTLASS would size a grid that is no whole number of clusters.
  problem.sm_count = settings.sm_count / kernel.cluster_size * kernel.cluster_size;
  problem.splits = 1;
  if (settings.schedule == OCTILE_SPLIT_K) {
    const int most = std::min(ceil_div(problem.k, 128), problem.sm_count);
    require_support(settings.splits >= 1 && settings.splits <= most, "options.splits is ",
                    settings.splits,
                    ", but a collective kernel takes at most one split for each SM and ",
                    "each 128 of k; use 1 to ", most);
    problem.splits = settings.splits;
    if (problem.splits > 1) problem.decomposition = Decomposition::kSplitK;
  } else if (settings.schedule == OCTILE_STREAM_K && options.splits != 1) {
    require_support(options.splits == 0,
                    "a collective kernel chooses its own splits under stream_k; ",
                    "leave options.splits unset, or use split_k");
    problem.decomposition = Decomposition::kStreamK;
  }
  problem.raster = settings.raster == OCTILE_ALONG_M   ? Raster::kAlongM
                   : settings.raster == OCTILE_ALONG_N ? Raster::kAlongN
                                                       : Raster::kHeuristic;
  problem.swizzle = settings.swizzle;
}

// Leaves out the operands, whose scales the dispatcher may yet repack.
Problem to_schedule(const Kernel& kernel, const octile_gemm_args& args, const Settings& settings) {
  Problem problem = {};
  problem.m = narrow(args.m, "m");
  problem.n = narrow(args.n, "n");
  problem.k = narrow(args.k, "k");
  problem.batch = narrow(args.batch, "batch");
  constexpr int kWidestBand = 16;  // clusters and the swizzle pad the grid of tiles
  narrow(1.0 * round_up(ceil_div(problem.m, kernel.tile_m), kWidestBand) *
             round_up(ceil_div(problem.n, kernel.tile_n), kWidestBand) * problem.batch,
         "a count of tiles");
  set_schedule(problem, kernel, args.options, settings);
  return problem;
}

class Family final : public GemmFamily {
  const char* unsupported_reason(const Request& r, const GemmInstance&) const override {
    const auto& p = r.problem;
    if (p.layout != OCTILE_DENSE) return "it runs only dense problems";
    if (p.has_bias) return "it adds no bias";
    if (p.out_dtype != OCTILE_BFLOAT16) return "it writes only bfloat16";
    if (!p.out_aligned) return "it needs rows of the output that start and end on 16 bytes";
    return p.k == 0 ? "it needs K above 0" : nullptr;
  }

  // It keeps stream_k with one split, since CUTLASS then chooses the splits itself.
  Settings normalized(Settings settings) const override {
    settings.swizzle = larger(settings.swizzle, 1);
    return settings;
  }

  GemmWorkspace workspace(const octile_gemm_args& args, const Request& r,
                          const GemmInstance& instance, const Settings& settings,
                          double) const override {
    const Kernel& kernel = kernel_of(instance);
    const auto copy = [&](const ScaleShape& shape, int given_order, unsigned per_row) {
      const ScaleOrder order = scale_order_of(kernel, block_rows_of(instance, per_row));
      return GemmWorkspace::ScaleCopy{given_order & order ? 0 : shape.packed_bytes(), order};
    };
    const int64_t bytes = kernel.workspace_bytes(to_schedule(kernel, args, settings));
    require_support(bytes <= kWorkspaceLimit, "this schedule needs ", bytes,
                    " bytes of workspace on a collective kernel, over the limit of ",
                    kWorkspaceLimit, "; use data_parallel");
    return {copy(a_scale_shape(r.problem), r.problem.a_scale_order, kPerRowOfA),
            copy(b_scale_shape(r.problem), r.problem.b_scale_order, kPerRowOfB), bytes};
  }

  void launch(const GemmLaunch& call) const override {
    const octile_gemm_args& args = call.args;
    const Kernel& kernel = kernel_of(call.instance);
    Problem problem = to_schedule(kernel, args, call.settings);
    problem.a = to_operand(kernel, args.a, block_rows_of(call.instance, kPerRowOfA), args.m, args);
    problem.b = to_operand(kernel, args.b, block_rows_of(call.instance, kPerRowOfB), args.n, args);
    problem.out = args.out.data;
    problem.out_row_stride = stride_or(args.n, args.out.row_stride, args.m);
    problem.out_batch_stride = stride_or(0, args.out.batch_stride, args.batch);
    problem.accumulate = args.out.accumulate != 0;
    problem.workspace = args.workspace;
    problem.stream = static_cast<cudaStream_t>(args.stream);
    check_cuda(kernel.launch(problem), "launch a collective kernel");
  }
};

}  // namespace

const GemmFamily& family() {
  static constexpr Family kFamily;
  return kFamily;
}

}  // namespace octile::collective
