// CUTLASS's blockwise FP8 GEMM, as its CollectiveBuilder assembles it.
#pragma once

// These are only Hopper's parts of the builder, which compile faster. Their order matters.
// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>
#include <cutlass/gemm/collective/fp8_accumulation.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized_fp8_blockwise_scaling.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>
// clang-format on

#include <type_traits>

#include "octile/gemm/collective/problem.hpp"

namespace octile::collective {

constexpr int kBlockK = 128;

template <class Config>
struct Assembly {
  using Input = cutlass::float_e4m3_t;
  using Output = cutlass::bfloat16_t;
  using RowMajor = cutlass::layout::RowMajor;
  using Sm90 = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;
  using Tile =
      cute::Shape<cute::Int<Config::kTileM>, cute::Int<Config::kTileN>, cute::Int<kBlockK>>;
  using Cluster = cute::Shape<cute::Int<Config::kClusterM>, cute::Int<Config::kClusterN>, cute::_1>;

  static constexpr cute::GMMA::Major scale_major(int block_rows) {
    return block_rows == 1 && Config::kScaleAlignment > 1 ? cute::GMMA::Major::MN
                                                          : cute::GMMA::Major::K;
  }
  using Scales = cutlass::detail::Sm90BlockwiseScaleConfig<Config::kBlockM, Config::kBlockN,
                                                           kBlockK, scale_major(Config::kBlockM),
                                                           scale_major(Config::kBlockN)>;

  using TmaStore = std::conditional_t<Config::kPingpong, cutlass::epilogue::TmaWarpSpecialized,
                                      cutlass::epilogue::TmaWarpSpecializedCooperative>;
  using Store = std::conditional_t<Config::kOutAlignment * sizeof(Output) == 16, TmaStore,
                                   cutlass::epilogue::NoSmemWarpSpecialized>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Sm90, TensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float,
      Output, RowMajor, Config::kOutAlignment, Output, RowMajor, Config::kOutAlignment,
      Store>::CollectiveOp;

  using Schedule =
      std::conditional_t<Config::kPingpong,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
      sizeof(typename Epilogue::SharedStorage))>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Sm90, TensorOp, Input, cute::tuple<RowMajor, typename Scales::LayoutSFA>, 16, Input,
      cute::tuple<cutlass::layout::ColumnMajor, typename Scales::LayoutSFB>, 16, float, Tile,
      Cluster, Stages, Schedule>::CollectiveOp;

  // The stream-K scheduler serves all three decompositions, but not the ping-pong kernel.
  using Scheduler = std::conditional_t<Config::kPingpong, cutlass::gemm::PersistentScheduler,
                                       cutlass::gemm::StreamKScheduler>;
  using Gemm = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                    Epilogue, Scheduler>;
};

// CUTLASS's own helper assumes packed scales.
template <class Layout>
Layout scale_layout(const Operand& operand, int rows, const Problem& problem) {
  using namespace cute;
  constexpr auto block_rows = shape<0, 0>(Layout{});
  const auto extents =
      make_shape(make_shape(block_rows, cute::ceil_div(rows, block_rows)),
                 make_shape(Int<kBlockK>{}, cute::ceil_div(problem.k, kBlockK)), problem.batch);
  const auto unit = make_stride(_0{}, _1{});
  const auto pitched = make_stride(_0{}, operand.scale_pitch);
  if constexpr (is_static_v<decltype(stride<0>(Layout{}))>) {
    return make_layout(extents, make_stride(unit, pitched, operand.scale_batch_stride));
  } else {
    return make_layout(extents, make_stride(pitched, unit, operand.scale_batch_stride));
  }
}

template <class Config>
auto arguments(const Problem& problem) {
  using Parts = Assembly<Config>;
  using cutlass::gemm::kernel::detail::DecompositionMode;
  using cutlass::gemm::kernel::detail::RasterOrderOptions;
  const Operand &a = problem.a, &b = problem.b;

  typename Parts::Gemm::Arguments result;
  result.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  result.problem_shape = {problem.m, problem.n, problem.k, problem.batch};
  result.mainloop = {static_cast<const typename Parts::Input*>(a.data),
                     {a.row_stride, {}, a.batch_stride},
                     static_cast<const typename Parts::Input*>(b.data),
                     {b.row_stride, {}, b.batch_stride},
                     a.scale,
                     scale_layout<typename Parts::Scales::LayoutSFA>(a, problem.m, problem),
                     b.scale,
                     scale_layout<typename Parts::Scales::LayoutSFB>(b, problem.n, problem)};

  auto& epilogue = result.epilogue;
  epilogue.thread.alpha = 1;
  epilogue.thread.beta = problem.accumulate ? 1 : 0;
  epilogue.ptr_C = epilogue.ptr_D = static_cast<typename Parts::Output*>(problem.out);
  epilogue.dC = epilogue.dD = {problem.out_row_stride, {}, problem.out_batch_stride};

  result.hw_info.sm_count = problem.sm_count;
  auto& scheduler = result.scheduler;
  scheduler.max_swizzle_size = problem.swizzle;
  scheduler.raster_order = problem.raster == Raster::kAlongM   ? RasterOrderOptions::AlongM
                           : problem.raster == Raster::kAlongN ? RasterOrderOptions::AlongN
                                                               : RasterOrderOptions::Heuristic;
  if constexpr (!Config::kPingpong) {
    scheduler.splits = problem.splits;
    scheduler.reduction_mode = cutlass::gemm::kernel::detail::ReductionMode::Deterministic;
    scheduler.decomposition_mode =
        problem.decomposition == Decomposition::kSplitK    ? DecompositionMode::SplitK
        : problem.decomposition == Decomposition::kStreamK ? DecompositionMode::StreamK
                                                           : DecompositionMode::DataParallel;
  }
  return result;
}

template <class Config>
int64_t workspace_bytes(const Problem& problem) {
  return Assembly<Config>::Gemm::get_workspace_size(arguments<Config>(problem));
}

// This is no dependent launch, since the warp that loads the scales doesn't wait for the previous
// kernel.
template <class Config>
cudaError_t launch(const Problem& problem) {
  using Gemm = typename Assembly<Config>::Gemm;
  const auto* kernel = reinterpret_cast<const void*>(cutlass::device_kernel<Gemm>);
  // This also binds the context to a new thread, which encoding the tensor maps needs.
  const cudaError_t raised = cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Gemm::SharedStorageSize);
  if (raised != cudaSuccess) return raised;

  const auto given = arguments<Config>(problem);
  auto params = Gemm::to_underlying_arguments(given, problem.workspace);
  // This zeroes the workspace's locks, which the kernel never resets.
  if (Gemm::initialize_workspace(given, problem.workspace, problem.stream) !=
      cutlass::Status::kSuccess) {
    return cudaErrorInvalidValue;
  }

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {Gemm::get_grid_shape(params),
                               Gemm::get_block_shape(),
                               Gemm::SharedStorageSize,
                               problem.stream,
                               attributes,
                               0};
  if (Config::kClusterM * Config::kClusterN > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {Config::kClusterM, Config::kClusterN, 1};
  }
  if constexpr (!Config::kPingpong) {
    // Past one wave of splits a CTA waits for later ones too, so all must be resident at once.
    const uint64_t units = params.scheduler.units_per_problem_ * problem.splits;
    if (problem.splits > 1 && units > config.gridDim.x * config.gridDim.y) {
      attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
      attributes[config.numAttrs++].val.cooperative = 1;
    }
  }
  void* parameters[] = {&params};
  return cudaLaunchKernelExC(&config, kernel, parameters);
}

template <class Config>
constexpr Kernel describe() {
  return {Config::kTileM,          Config::kTileN,     Config::kClusterM * Config::kClusterN,
          Config::kScaleAlignment, !Config::kPingpong, workspace_bytes<Config>,
          launch<Config>};
}

}  // namespace octile::collective
