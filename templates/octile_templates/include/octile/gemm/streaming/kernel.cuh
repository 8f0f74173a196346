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

// Fetches this CTA's piece of an expert's tensor into L2.
OCTILE_DEVICE void prefetch_piece(const char* data, uint32_t bytes, uint32_t piece) {
  const uint32_t first = blockIdx.x * piece;
  if (first < bytes) prefetch_bytes(data + first, smaller(piece, bytes - first));
}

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
    const int token = index / Tile<C>::kRows, column = index % Tile<C>::kRows;
    if (column >= tile.columns) continue;
    float value[1];
    if (p.gated) {
      const int gate = column / 8 * kStripRows + column % 8;
      float up[] = {total(token, gate + 8)};
      value[0] = total(token, gate);
      activations::activate(p.activation, value, up);
    } else {
      value[0] = total(token, column);
    }
    store_output(p.out, first_row + token, tile.first + column, value[0]);
  }
}

template <class C>
__global__ void __launch_bounds__(32 * C::kWarps, 1) kernel(const __grid_constant__ Params p) {
  extern __shared__ float sums[];
  const Tile<C> tile(p);
  const int warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32;
  // The release follows the wait, since a layer's second launch reads the choices without waiting.
  bool has_waited = false;
  const auto wait = [&] {
    if (!has_waited) wait_for_previous_kernel(), release_next_kernel();
    has_waited = true;
  };
  if (p.step == kDense && p.prefetches && threadIdx.x == 0) tile.prefetch(p.weight, 0);
  if (!p.reads_early) wait();

  // The CTA writes the output's rows from `row` to `end`.
  int row = blockIdx.y, end = row + 1, matrix = 0;
  if (p.step == kDense) row *= C::kTokens, end = smaller(row + C::kTokens, p.tokens);
  if (p.step == kSorted)
    matrix = p.matrices[row], end = p.ends[row], row = row ? p.ends[row - 1] : 0;
  const int slots = p.step == kDown ? p.choices.top_k.value : 1;
  const int first_slot = p.slot_warps.divide(warp), part = warp - first_slot * p.slot_warps.value;
  for (; row < end; row += C::kTokens) {
    const int tokens = smaller(end - row, C::kTokens);
    float* const own_sums = sums + warp * tokens * (Tile<C>::kRows + kSumsPadding);
    bool has_sums = false;
    for (int slot = first_slot; slot < slots; slot += p.slot_warps.divide(warps)) {
      const int choice = row * slots + slot;
      if (p.step >= kGateUp) matrix = route::expert_of(p.choices, choice);
      if (matrix < 0) continue;
      Product<C> product(p, tile, uniform(matrix), choice, tokens, part);
      if (p.step != kDense && p.prefetches && part == 0 && lane_index() == 0)
        tile.prefetch(p.weight, matrix);
      wait();
      product.multiply();
      if (p.step == kGateUp && threadIdx.x == 0) {
        prefetch_piece(p.next.elements.of(matrix), p.next.element_bytes, p.next.element_piece);
        prefetch_piece(p.next.scales.of(matrix), p.next.scale_bytes, p.next.scale_piece);
      }
      product.add_to(own_sums, has_sums);
      has_sums = true;
    }
    wait();
    if (!has_sums) {
      for (int column = lane_index(); column < Tile<C>::kRows; column += 32) own_sums[column] = 0;
    }
    __syncthreads();
    finish<C>(p, tile, sums, row, tokens);
    if (row + C::kTokens < end) __syncthreads();
  }
  wait();
}

}  // namespace octile::streaming
