#include "families/collective.hpp"

#include <algorithm>

#include "host/error.hpp"
#include "octile/common/math.hpp"

namespace octile::collective {
namespace {

constexpr int64_t kIndexLimit = int64_t{1} << 30;   // CUTLASS indexes and rounds up in int
constexpr int64_t kStrideLimit = int64_t{1} << 39;  // TMA takes 40 bits of bytes
constexpr int64_t kWorkspaceLimit = 31'000'000;

template <class... Parts>
void supported(bool holds, const Parts&... parts) {
  if (!holds) fail(OCTILE_UNSUPPORTED, parts...);
}

int narrow(double value, const char* what) {
  supported(value >= 0 && value < kIndexLimit, "a collective kernel needs ", what,
            " from 0 to 2^30; use a tuned instance");
  return static_cast<int>(value);
}

// A dimension of one element may have any stride, but TMA checks it all the same.
int64_t stride_or(int64_t packed, int64_t stride, int64_t extent) {
  if (extent == 1) return packed;
  supported(stride >= 0 && stride < kStrideLimit,
            "a collective kernel needs strides from 0 to 2^39; use a tuned instance");
  return stride;
}

Operand to_operand(const Kernel& kernel, const octile_operand& given, int64_t rows,
                   const octile_gemm_args& args) {
  const int64_t row_blocks = ceil_div(rows, given.block_rows), k_blocks = ceil_div(args.k, 128);
  const bool along_rows = given.block_rows == 1 && kernel.scale_alignment > 1;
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
  supported(settings.sm_count >= kernel.cluster_size, "options.sm_limit is below this instance's ",
            "cluster of ", kernel.cluster_size, "; raise it or use another instance");
  supported(kernel.splits_k || settings.schedule == OCTILE_DATA_PARALLEL,
            "a ping-pong kernel cannot split k; set options.schedule to data_parallel");
  // Given few SMs, CUTLASS would size a grid that is no whole number of clusters.
  problem.sm_count = settings.sm_count / kernel.cluster_size * kernel.cluster_size;
  problem.splits = 1;
  if (settings.schedule == OCTILE_SPLIT_K) {
    const int most = std::min(ceil_div(problem.k, 128), problem.sm_count);
    supported(settings.splits >= 1 && settings.splits <= most, "options.splits is ",
              settings.splits, ", but a collective kernel takes at most one split for each SM and ",
              "each 128 of k; use 1 to ", most);
    problem.splits = settings.splits;
    if (problem.splits > 1) problem.decomposition = Decomposition::kSplitK;
  } else if (settings.schedule == OCTILE_STREAM_K && options.splits != 1) {
    supported(options.splits == 0, "a collective kernel chooses its own splits under stream_k; ",
              "leave options.splits unset, or use split_k");
    problem.decomposition = Decomposition::kStreamK;
  }
  problem.raster = settings.raster == OCTILE_ALONG_M   ? Raster::kAlongM
                   : settings.raster == OCTILE_ALONG_N ? Raster::kAlongN
                                                       : Raster::kHeuristic;
  problem.swizzle = settings.swizzle;
}

// All but the operands, which the dispatcher may yet repack.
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

}  // namespace

int64_t checked_workspace_bytes(const Kernel& kernel, const octile_gemm_args& args,
                                const Settings& settings) {
  const int64_t bytes = kernel.workspace_bytes(to_schedule(kernel, args, settings));
  supported(bytes <= kWorkspaceLimit, "this schedule needs ", bytes, " bytes of workspace on a ",
            "collective kernel, over the limit of ", kWorkspaceLimit, "; use data_parallel");
  return bytes;
}

void checked_launch(const Kernel& kernel, const octile_gemm_args& args, const Settings& settings) {
  const int64_t needed = checked_workspace_bytes(kernel, args, settings);
  require(needed == 0 || (args.workspace && args.workspace_bytes >= needed),
          "the workspace is too small; ask octile_gemm_plan for its size");
  Problem problem = to_schedule(kernel, args, settings);
  problem.a = to_operand(kernel, args.a, args.m, args);
  problem.b = to_operand(kernel, args.b, args.n, args);
  problem.out = args.out.data;
  problem.out_row_stride = stride_or(args.n, args.out.row_stride, args.m);
  problem.out_batch_stride = stride_or(0, args.out.batch_stride, args.batch);
  problem.accumulate = args.out.accumulate != 0;
  problem.workspace = args.workspace;
  problem.stream = static_cast<cudaStream_t>(args.stream);
  check_cuda(kernel.launch(problem), "launch a collective kernel");
}

}  // namespace octile::collective
