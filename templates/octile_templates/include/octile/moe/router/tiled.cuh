// The router's product for many tokens, by TMA and WGMMA. A CTA takes one tile over one part of K.
// Each warpgroup multiplies 64 tokens, and one more warp loads.
//
// A box has only the rows that exist, so a stage's other rows hold anything. Their sums are
// dropped.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/async.cuh"
#include "octile/common/wgmma.cuh"
#include "octile/moe/router/runs.cuh"

namespace octile::router {

template <class T, size_t... I>
OCTILE_DEVICE void multiply_block(float (&sums)[kTileExperts / 2], uint32_t stage,
                                  std::index_sequence<I...>) {
  using Type = std::conditional_t<std::is_same_v<T, float16>, cute::half_t, cute::bfloat16_t>;
  using Shape = cute::tuple<cute::Int<kWarpgroupTokens>, cute::Int<kTileExperts>, cute::Int<16>>;
  using Atom = decltype(gmma::ss_op_selector<Type, Type, float, Shape>());
  const uint32_t tokens =
      stage + (kTileExperts + uniform(threadIdx.x / 128) * kWarpgroupTokens) * kTileRowBytes;
  cute::warpgroup_arrive();
#pragma unroll
  for (int bytes = 0; bytes < kTileRowBytes; bytes += 32) {
    Atom::fma(descriptor((tokens + bytes) / 16), descriptor((stage + bytes) / 16), sums[I]...,
              gmma::ScaleOut::One);
  }
  cute::warpgroup_commit_batch();
}

template <class T>
__global__ void __launch_bounds__(kMostWarpgroups * 128 + 32, 1)
    tiled_kernel(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap router,
                 const __grid_constant__ TiledParams p) {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  extern __shared__ char memory[];
  __shared__ uint64_t full[kMostStages], empty[kMostStages];
  char* const stages = memory + -shared_address(memory) % kStageAlignment;
  const int warp = uniform(threadIdx.x / 32), math_warps = blockDim.x / 32 - 1;
  if (threadIdx.x < kMostStages) {
    Barrier::init(full + threadIdx.x, 1);
    Barrier::init(empty + threadIdx.x, math_warps);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  uint32_t token_tile = blockIdx.x;
  const int first_expert = p.expert_tiles.take(token_tile) * p.tile_experts;
  const int first_token = token_tile * p.tile_tokens;
  // The last tile moves back over the one before it, since TMA is slow past a tensor's last row.
  const int loaded_token = smaller(first_token, p.out.tokens - p.tile_tokens);
  const int first_step = blockIdx.y * p.split_steps;
  const int steps = smaller(p.split_steps, p.steps - first_step);

  if (warp == math_warps) {
    if (!cute::elect_one_sync()) return;
    cute::prefetch_tma_descriptor(&x);
    cute::prefetch_tma_descriptor(&router);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0, stage = 0, phase = 0; step < steps; ++step) {
      uint32_t pair = first_step + step;
      const int column = p.blocks.take(pair) * kTileK, terms = p.term_pairs >> 4 * pair;
      char* const to = stages + stage * p.stage_bytes;
      Barrier::wait(empty + stage, phase ^ 1);
      Barrier::arrive_and_expect_tx(full + stage, p.loaded_bytes);
      cute::SM90_TMA_LOAD_3D::copy(&x, full + stage, kEvictNormal,
                                   to + kTileExperts * kTileRowBytes, column, loaded_token,
                                   terms & 3);
      cute::SM90_TMA_LOAD_3D::copy(&router, full + stage, kEvictNormal, to, column, first_expert,
                                   terms >> 2 & 3);
      if (++stage == p.stages) stage = 0, phase ^= 1;
    }
    return;
  }

  wait_for_previous_kernel();
  release_next_kernel();
  float sums[kTileExperts / 2] = {};
  pin(sums);
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0, stage = 0, phase = 0, previous = 0; step < steps; ++step) {
    Barrier::wait(full + stage, phase);
    multiply_block<T>(sums, shared_address(stages) + stage * p.stage_bytes,
                      std::make_index_sequence<kTileExperts / 2>());
    cute::warpgroup_wait<1>();
    if (step > 0 && lane_index() == 0) Barrier::arrive(empty + previous);
    previous = stage;
    if (++stage == p.stages) stage = 0, phase ^= 1;
  }
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int i = 0; i < kTileExperts / 2; ++i) cute::warpgroup_fence_operand(sums[i]);

  const int columns = smaller(p.tile_experts, p.out.pitch - first_expert);
  const int token = loaded_token + 16 * warp + lane_index() / 4;
  const auto store_pair = [&](int token, int column, float2 pair) {
    if (token < first_token || token >= loaded_token + p.tile_tokens || column >= columns) return;
    float* to = p.out.logit(token, first_expert + column, blockIdx.y);
    reinterpret_cast<float2*>(to)[lane_index() % 4] = pair;
  };
#pragma unroll
  for (int i = 0; i < kTileExperts / 2; i += 4) {
    store_pair(token, 2 * i, {sums[i], sums[i + 1]});
    store_pair(token + 8, 2 * i, {sums[i + 2], sums[i + 3]});
  }
}

}  // namespace octile::router
