// The streaming kernel: a few rows of 16-bit tokens times a packed 4-bit weight, by mma.sync.
//
// A warp loads whole chunks of its rows straight into registers. Each lane of a quad takes one of a
// chunk's four blocks, of the weight and of the tokens alike, and so needs only that block's scale.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/epilogues/activations.cuh"
#include "octile/gemm/streaming/product.cuh"
#include "octile/moe/route/sort.cuh"

namespace octile::streaming {

// Adds up the warps' sums, and writes the tile's outputs.
template <class C>
OCTILE_DEVICE void finish(const Params& p, const Tile<C>& tile, const float* sums, int first_row,
                          int tokens) {
  constexpr int kPitch = Tile<C>::kRows + kSumsPadding;
  const auto total = [&](int token, int row) {
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
      sum += sums[(warp * tokens + token) * kPitch + row];
    return sum;
  };
  for (int index = threadIdx.x; index < tokens * Tile<C>::kRows; index += blockDim.x) {
    // Without a gate, the lower rows are columns of their own, in the output's second half.
    const bool is_ungated = Tile<C>::kGated && p.activation.ungated;
    const int half = is_ungated && index % Tile<C>::kRows >= Tile<C>::kRows / 2;
    const int token = index / Tile<C>::kRows;
    const int column = index % Tile<C>::kRows - half * (Tile<C>::kRows / 2);
    if (column >= tile.columns) continue;
    float value[1];
    if constexpr (Tile<C>::kGated) {
      const int gate = column / 8 * kStripRows + column % 8;
      float up[] = {is_ungated ? 0 : total(token, gate + 8)};
      value[0] = total(token, gate + 8 * half);
      activations::activate(p.activation, value, up);
    } else {
      value[0] = total(token, column);
    }
    store_output(p.out, first_row + token, tile.first + column + half * tile.lower_offset,
                 value[0]);
  }
}

template <class C>
__global__ void __launch_bounds__(32 * C::kWarps, 1) kernel(const __grid_constant__ Params p) {
  extern __shared__ float sums[];
  const Tile<C> tile(p);
  const int warp = uniform(threadIdx.x / 32);
  // The release follows the wait, since a layer's second launch reads the choices without waiting.
  WaitOnce wait;
  if (C::kStep == kGateUp || !p.reads_early) wait();

  const int row = blockIdx.y * (is_dense(C::kStep) ? kTileTokens : 1);  // the output's first
  const int tokens = is_dense(C::kStep) ? smaller(p.tokens - row, kTileTokens) : 1;
  float* const own_sums = sums + warp * tokens * (Tile<C>::kRows + kSumsPadding);
  bool has_sums = false;
  // `index` is the first token in a dense step, and otherwise the choice.
  const auto add_product = [&](int index, int part) {
    const int matrix = is_dense(C::kStep) ? 0 : uniform(route::expert_of(p.choices, index));
    if (matrix < 0) return;
    Product<C> product(p, tile, matrix, index, tokens, part);
    wait();
    product.multiply();
    product.add_to(own_sums, has_sums);
    has_sums = true;
  };
  if constexpr (C::kStep == kDown) {
    uint32_t slot = warp;
    const int part = p.slot_warps.take(slot), slots = p.choices.top_k.value;
    for (; slot < slots; slot += p.slot_warps.divide(blockDim.x / 32))
      add_product(row * slots + slot, part);
  } else {
    add_product(row, warp);
  }
  wait();
  if (!has_sums) {
    for (int column = lane_index(); column < Tile<C>::kRows; column += 32) own_sums[column] = 0;
  }
  __syncthreads();
  finish<C>(p, tile, sums, row, tokens);
}

}  // namespace octile::streaming
