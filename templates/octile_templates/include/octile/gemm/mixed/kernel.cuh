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

// While the loaders make their way to the first copy, the math warps fetch the first line of each
// of a dense tile's rows into L2. Fetching more delays that copy.
OCTILE_DEVICE void prefetch_first_tile(const Params& p) {
  const int row = TileFinder::find_dense(p, p.splits.divide(blockIdx.x)).first_row + threadIdx.x;
  if (threadIdx.x >= p.tile_rows || row >= p.weight.rows) return;
  prefetch_line(p.weight.elements.data + uint64_t{p.weight.row_stride} * row +
                ChunkRange(p).begin * formats::kChunkBytes);
}

// A warp initializes one barrier at a time, however many lanes ask, so the warps share the work.
template <class C>
OCTILE_DEVICE void init_barriers(const Params& p, int warp) {
  if (!cute::elect_one_sync()) return;
#pragma unroll 1
  for (int stage = warp; stage < p.memory.stages; stage += blockDim.x / 32) {
    const uint32_t full = memory_start() + p.memory.barriers + 16 * stage;
    init_barrier(full, 1 + (p.row_tokens ? 32 * token_warps<C>(p) : 1));
    init_barrier(full + 8, 4 * p.warpgroups);
  }
  if (p.splits.value > 1 && warp % 4 == 3) init_barrier(sums_barrier(p, warp / 4), 1);
  cutlass::arch::fence_barrier_init();
}

template <class C>
__global__ void __maxnreg__(C::kRegisters) kernel(const __grid_constant__ Params p) {
  const int warp = uniform(threadIdx.x / 32), loader = warp - 4 * p.warpgroups;
  if (loader >= 0 && loader < 2 && lane_index() == 0 && !(loader && p.row_tokens))
    cute::prefetch_tma_descriptor(loader ? &p.token_map : &p.weight_map);
  init_barriers<C>(p, warp);
  __syncthreads();
  if (loader >= 0) {
    if constexpr (C::kMathRegisters > C::kRegisters)
      cutlass::arch::warpgroup_reg_dealloc<C::kLoaderRegisters>();
    loader == 0 ? load_weight<C>(p) : load_tokens<C>(p, loader - 1);
  } else {
    if constexpr (C::kMathRegisters > C::kRegisters)
      cutlass::arch::warpgroup_reg_alloc<C::kMathRegisters>();
    if (!p.groups.ends) prefetch_first_tile(p);
    multiply_tiles<C>(p, warp / 4);
  }
}

}  // namespace octile::mixed
