// A dense GEMM for a few rows, with no pipeline to set up: weights go straight into registers.
//
// A CTA takes a few rows of b over all of K. Its warps take batches of K blocks in turn, so that
// together they read long runs of each row, and add their sums through shared memory at the end.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/gemv/batch.cuh"

namespace octile::gemv {

// Adds the warps' sums in a fixed order. Each thread stores one row of b, for some of the tokens.
template <class C>
OCTILE_DEVICE void store_tile(const Params& p, const Sums<C>& sums) {
  constexpr int kPitch = C::kRows + kSumsPadding;
  extern __shared__ float partials[];
  float* own = partials + threadIdx.x / 32 * C::kTokens * kPitch;
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) {
#pragma unroll
    for (int group = 0; group < C::kTokenGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        own[summed_token(2 * group + i % 2) * kPitch + own_row(2 * strip + i / 2)] =
            sums[strip][group][i];
      }
    }
  }
  const int row = threadIdx.x % C::kRows, n = blockIdx.x * C::kRows + row;
  const float bias = p.bias.data && n < p.n ? value_at(p.bias, n) : 0;
  __syncthreads();
  if (n >= p.n) return;
#pragma unroll 1
  for (int token = threadIdx.x / C::kRows; token < p.m; token += blockDim.x / C::kRows) {
    float sum = bias;
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      if (32 * warp < blockDim.x) sum += partials[(warp * C::kTokens + token) * kPitch + row];
    }
    store_output(p.out, token, n, sum);
  }
}

template <class C, bool kPlain>
__global__ void __launch_bounds__(32 * kMostWarps) kernel(const __grid_constant__ Params p) {
  Batch<C, kPlain> batch(p, threadIdx.x / 32 * C::kBatchBlocks);
  const int step = blockDim.x / 32 * C::kBatchBlocks;
  if (!p.constant_b) {
    batch.prefetch_weights();
    wait_for_previous_kernel();
  }
  Sums<C> sums = {};
#pragma unroll 1
  do {
    batch.load_weights();
    // Only the first round has to wait, but one loop keeps the code short.
    if (p.constant_b) wait_for_previous_kernel();
    release_next_kernel();
    batch.load_tokens();
    // This condition is always true. Without the branch, ptxas moves the loads between the MMAs,
    // which then wait for each load in turn.
    if (__any_sync(kAllLanes, batch.has_columns())) batch.multiply(sums);
    batch.advance(step);
  } while (__any_sync(kAllLanes, batch.has_columns()));
  store_tile<C>(p, sums);
}

// `Spec` is a struct of named constants that the generator emits (stubs/gemv.cu.j2).
template <class Spec>
Variant make_variant(int warps) {
  using C = Config<Spec>;
  return {reinterpret_cast<const void*>(&kernel<C, false>),
          reinterpret_cast<const void*>(&kernel<C, true>), C::kBatchBlocks, warps};
}

}  // namespace octile::gemv
