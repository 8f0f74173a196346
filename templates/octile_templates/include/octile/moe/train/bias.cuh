// Adds each row's bias to a grouped product, and zeroes the rows that belong to no group.
#pragma once

#include "octile/cast/run.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/common/warp.cuh"
#include "octile/moe/train/params.hpp"

namespace octile::train {

template <class T>
__global__ void __launch_bounds__(kBiasThreads) bias_kernel(const __grid_constant__ BiasParams p) {
  constexpr int kCount = kBiasColumns / 32, kInFlight = kBiasRows / (kBiasThreads / 32);
  const int first = blockIdx.x * kBiasRows + threadIdx.x / 32 * kInFlight;
  wait_for_previous_kernel();
  release_next_kernel();
  unsigned groups[kInFlight];
  bool adds[kInFlight], writes[kInFlight], writes_any = false;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const bool inside = first + i < p.rows;
    groups[i] = inside ? p.row_groups[first + i] : -1;
    adds[i] = p.bias && groups[i] < unsigned(p.groups);
    writes[i] = adds[i] || (inside && groups[i] >= unsigned(p.groups));
    writes_any |= writes[i];
  }
  if (!writes_any) return;

  constexpr int64_t kBytes = sizeof(T), kFloat = sizeof(float);
#pragma unroll 1
  for (uint32_t column = blockIdx.y * kBiasColumns + lane_index() * kCount; column < p.cols;
       column += gridDim.y * kBiasColumns) {
    const cast::Place place = {0, 0, 0, column};
    const cast::Cursor y({p.y, p.cols * kBytes, kBytes}, place);
    const cast::Cursor bias({(char*)p.bias, p.cols * kFloat, kFloat}, place);
    const cast::Inside<kCount> inside(place, larger(p.rows, p.groups), p.cols);
    cast::Run<T, kCount> runs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (adds[i]) runs[i] = cast::load_run<T, true>(y, inside, first + i);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (adds[i]) {
        float values[kCount], terms[kCount];
        cast::unpack(runs[i], values);
        cast::unpack(cast::load_run<float, true>(bias, inside, groups[i]), terms);
#pragma unroll
        for (int j = 0; j < kCount; ++j) values[j] += terms[j];
        runs[i] = cast::pack<T>(values);
      }
      if (writes[i]) cast::store_run<true>(y, inside, first + i, runs[i]);
    }
  }
}

}  // namespace octile::train
