// The mixed-input kernel: 16-bit or e4m3 tokens times a packed 4-bit weight, by WGMMA. It is
// persistent, and serves dense problems and an expert layer's sorted rows.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "octile/gemm/mixed/loaders.cuh"
#include "octile/gemm/mixed/reduction.cuh"
#include "octile/gemm/mixed/store.cuh"

namespace octile::mixed {

// `Spec` gives Format, Operand and the constants of one compiled kernel.
template <class Spec>
struct Config : Spec {
  using Operand = typename Spec::Operand;
  static constexpr bool kIsFp8 = sizeof(Operand) == 1;
  static constexpr int kLines = sizeof(Operand);  // of a token in one chunk
  static constexpr int kThreads = 128 * Spec::kWarpgroups + 32 * Spec::kLoaderWarps;
  using CuteOperand = std::conditional_t<
      kIsFp8, cute::float_e4m3_t,
      std::conditional_t<std::is_same_v<Operand, __half>, cute::half_t, cute::bfloat16_t>>;
};

// Takes the narrowest WGMMA that covers the tile's tokens. Each width has its own copy of the
// store, since ptxas spills sums that it must merge.
template <class C, int kWidth = C::kFirstWidth>
OCTILE_DEVICE void multiply_tile(const Params& p, const Work& work, int warpgroup,
                                 Mainloop<C>& mainloop) {
  if constexpr (kWidth < C::kTokens) {
    if (work.tokens > kWidth)
      return multiply_tile<C, kWidth + smaller(kWidth, C::kWidthStep)>(p, work, warpgroup,
                                                                       mainloop);
  }
  Sums<C::kStrips, kWidth> sums;
  mainloop.multiply(sums);
  const uint32_t strips = p.splits.value > 1 ? add_across_cluster(p, warpgroup, sums) : ~0u;
  if (strips) TileStore<C>(p, work, warpgroup).store(sums, strips);
}

template <class C>
OCTILE_DEVICE void multiply_tiles(const Params& p, int warpgroup) {
  Mainloop<C> mainloop(p);
  do {
    const Work work = mainloop.next_tile();
    if (work.tokens == 0) return;
    TileStore<C>(p, work, warpgroup).prefetch();
    multiply_tile(p, work, warpgroup, mainloop);
  } while (p.splits.value == 1);
}

template <class C>
__global__ void __maxnreg__(C::kRegisters) kernel(const __grid_constant__ Params p) {
  const int warp = uniform(threadIdx.x / 32), loader = warp - 4 * p.warpgroups;
  if (loader >= 0 && loader < 2 && lane_index() == 0 && !(loader && p.row_tokens))
    cute::prefetch_tma_descriptor(loader ? &p.token_map : &p.weight_map);
  if (threadIdx.x < kMostStages) {
    const uint32_t full = memory_start() + p.memory.barriers + 16 * threadIdx.x;
    init_barrier(full, 1 + (p.row_tokens ? 32 * token_warps<C>(p) : 1));
    init_barrier(full + 8, 4 * p.warpgroups);
    if (threadIdx.x < C::kWarpgroups) init_barrier(sums_barrier(p, threadIdx.x), 1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (loader >= 0) {
    if constexpr (C::kMathRegisters > C::kRegisters)
      cutlass::arch::warpgroup_reg_dealloc<C::kLoaderRegisters>();
    loader == 0 ? load_weight<C>(p) : load_tokens<C>(p, loader - 1);
  } else {
    if constexpr (C::kMathRegisters > C::kRegisters)
      cutlass::arch::warpgroup_reg_alloc<C::kMathRegisters>();
    multiply_tiles<C>(p, warp / 4);
  }
}

}  // namespace octile::mixed
