// Casts each sorted row's token, so that no sorted copy is ever written in high precision.
#pragma once

#include "octile/moe/train/tile.cuh"

namespace octile::train {

// Copies the tokens of the tile's rows, and zeros for padding. A warp takes 16 neighbouring rows.
// Returns false, with nothing copied, for a tile that starts with padding.
template <class T>
OCTILE_DEVICE bool gather_tile(const GatherParams& p, const Corner& corner, const Tile<T>& tile) {
  constexpr int kChunk = 16 / sizeof(T), kLanes = kTile / kChunk;
  constexpr int kWarpRows = kTile / (kCastThreads / 32);
  const int first = threadIdx.x / 32 * kWarpRows, position = lane_index() % kLanes * kChunk;
  const int choice = choice_of(p.sorted, corner.row + first + lane_index() % kWarpRows);
  if (choice_of(p.sorted, corner.row) < 0) return false;
  const int own_token = choice < 0 ? -1 : int(p.top_k.divide(choice));
  const bool inside = corner.column + position < p.cols;
  const char* const x = p.x + (inside ? int64_t{corner.column + position} * sizeof(T) : 0);
#pragma unroll
  for (int step = 0; step < kWarpRows; step += 32 / kLanes) {
    const int line = step + lane_index() / kLanes, token = __shfl_sync(kAllLanes, own_token, line);
    copy_vector(tile.at(first + line, position), x + larger(token, 0) * p.x_row_stride,
                inside && token >= 0 ? 16 : 0);
  }
  wait_for_copies();
  return true;
}

template <class T>
__global__ void __launch_bounds__(kCastThreads, sizeof(T) == 2 ? 4 : 2)
    gather_kernel(const __grid_constant__ GatherParams p) {
  static_assert(Tile<T>::kBytes == tile_bytes(sizeof(T)));
  extern __shared__ __align__(16) char memory[];
  __shared__ float factors[kTile];
  const Tile<T> tile{memory};
  const Corner corner(p.sorted);
  wait_for_previous_kernel();
  release_next_kernel();
  if (corner.column >= p.cols || !gather_tile(p, corner, tile)) return;

  const bool sums = p.column_sums && threadIdx.x < kTile;
  if (sums) {
    const int choice = choice_of(p.sorted, corner.row + threadIdx.x);
    factors[threadIdx.x] = p.weights.data && choice >= 0 ? value_at(p.weights, choice) : 1;
  }
  __syncthreads();
  write_cast<false>(tile, p.out.data, p.out.scale, corner.column, p.cols,
                    p.by_choice ? round_up(p.sorted.choices, 4) : p.sorted.rows, [&](int line) {
                      const int row = corner.row + line;
                      return p.by_choice ? choice_of(p.sorted, row) : row;
                    });
  write_transposed(tile, p.out, corner.row, corner.column, p.sorted.rows, p.cols);
  if (sums) {
    write_column_sums(tile, p.column_sums, corner.row, corner.column, p.cols,
                      [&](int line) { return factors[line]; });
  }
}

}  // namespace octile::train
