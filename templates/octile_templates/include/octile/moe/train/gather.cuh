// Casts each sorted row's token, so that no sorted copy is ever written in high precision.
#pragma once

#include "octile/moe/train/tile.cuh"

namespace octile::train {

template <class T>
__global__ void __launch_bounds__(kGatherThreads, sizeof(T) == 2 ? 5 : 3)
    gather_kernel(const __grid_constant__ GatherParams p) {
  using InputTile = Tile<T, kGatherThreads>;
  static_assert(InputTile::kBytes == tile_bytes(sizeof(T)));
  constexpr int kChunk = 16 / sizeof(T), kStride = kGatherThreads / (kTile / kChunk), kInFlight = 8;
  extern __shared__ __align__(16) char memory[];
  __shared__ float factors[kTile];
  const InputTile tile{memory};
  const Corner corner(p.sorted);
  const int first = threadIdx.x / (kTile / kChunk),
            position = threadIdx.x % (kTile / kChunk) * kChunk;
  const char* const x = p.x + int64_t{corner.column + position} * sizeof(T);
  const bool inside = corner.column + position < p.cols;
  wait_for_previous_kernel();
  release_next_kernel();
  if (corner.column >= p.cols || choice_of(p.sorted, corner.row) < 0) return;

#pragma unroll 1
  for (int line = first; line < kTile; line += kInFlight * kStride) {
    int choices[kInFlight];
    uint4 chunks[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      choices[i] = choice_of(p.sorted, corner.row + line + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      uint32_t token = choices[i];
      p.top_k.take(token);
      if (inside && choices[i] >= 0) chunks[i] = load_once(x + token * p.x_row_stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      *reinterpret_cast<uint4*>(tile.at(line + i * kStride, position)) = chunks[i];
    }
  }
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
