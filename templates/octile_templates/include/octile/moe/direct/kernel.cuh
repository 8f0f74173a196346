// The expert layer for a few tokens, as two launches of matrix-vector products. There is no sort,
// no pipeline and no combine: a CTA takes 16 rows of weights, which go straight into registers. Its
// warps take the K blocks in turn, and cast the vector's blocks as they need them.
//
// The first launch multiplies x by each chosen expert's gate_up, and activates. The second treats a
// token's experts as one matrix with their K side by side, so its sums are the layer's result.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/epilogues/activations.cuh"
#include "octile/moe/direct/product.cuh"

namespace octile::direct {

// Rounds and activates as the sorted layer's kernels do. A lane has one of the tile's rows.
OCTILE_DEVICE void store_activation(const Params& p, int first_row, int choice, float sum) {
  const int place = lane_index() % kTileRows;
  const int row = first_row + place % 8 + place / 8 * p.lower_offset;
  if (p.choice_weights.data) sum *= value_at(p.choice_weights, choice);
  float gate[] = {static_cast<float>(cast::bfloat16(sum))};
  if (const int64_t expert = p.bias.data ? route::expert_of(p.choices, choice) : -1; expert >= 0)
    gate[0] += value_at(p.bias, expert * p.rows + row);
  const float lower = __shfl_down_sync(kAllLanes, gate[0], 8);
  float up[] = {p.activation.ungated ? 0 : lower};
  activations::activate(p.activation, gate, up);
  if (lane_index() < p.tile_step)
    static_cast<float*>(p.out.data)[choice * p.out.row_stride + row] = gate[0];
}

template <bool kDown, class Format, bool kPlain, int kThreads, int kCtasPerSm>
__global__ void __launch_bounds__(most_threads(kThreads, kPlain), kPlain ? kCtasPerSm : 1)
    kernel(const __grid_constant__ Params p) {
  __shared__ float warp_sums[kThreads / 32][kTileRows];
  const uint32_t warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32;
  // The release follows the wait, since the second launch reads the choices without waiting.
  if constexpr (!kDown) wait_for_previous_kernel(), release_next_kernel();
#pragma unroll 1
  for (uint32_t tile = blockIdx.x;; tile += gridDim.x) {
    uint32_t vector = tile;
    const int first_row = p.row_tiles.take(vector) * p.tile_step;
    Product<kDown, Format, kPlain> product(p, first_row, vector);
    uint32_t block = warp;
#pragma unroll 1
    do {
      product.start(block, warps);
      if constexpr (kDown) wait_for_previous_kernel(), release_next_kernel();
      product.finish();
    } while (!kPlain && (block += kRunBlocks * warps) < p.tile_blocks);
    product.write(warp_sums[warp]);
    __syncthreads();
    if (warp == 0) {
      float sum = 0;
#pragma unroll 4
      for (int other = lane_index() / kTileRows; other < warps; other += 2)
        sum += warp_sums[other][lane_index() % kTileRows];
      sum += __shfl_xor_sync(kAllLanes, sum, kTileRows);
      if constexpr (!kDown) store_activation(p, first_row, vector, sum);
      if (kDown && lane_index() < kTileRows)
        store_output(p.out, vector, first_row + lane_index(), sum);
    }
    if (kPlain || tile + gridDim.x >= p.tiles) return;
    __syncthreads();
  }
}

}  // namespace octile::direct
