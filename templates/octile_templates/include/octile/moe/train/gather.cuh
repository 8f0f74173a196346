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
  const InputTile tile{memory};
  const Corner corner(p.sorted);
  const int first = threadIdx.x / (kTile / kChunk),
            position = threadIdx.x % (kTile / kChunk) * kChunk;
  const char* const x = p.x + int64_t{corner.column + position} * sizeof(T);
  const bool inside = corner.column + position < p.cols;
  wait_for_previous_kernel();
  release_next_kernel();
  if (choice_of(p.sorted, corner.row) < 0) return;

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
  __syncthreads();
  write_casts(tile, p.out, corner.row, corner.column, p.sorted.rows, p.cols);
}

}  // namespace octile::train
