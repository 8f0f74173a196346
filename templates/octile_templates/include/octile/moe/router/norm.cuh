// The residual add and the RMS norm before a router.
#pragma once

#include "octile/moe/router/runs.cuh"

namespace octile::router {

OCTILE_DEVICE float inverse_rms(const Norm& p, float squares) {
  return rsqrtf(fmaf(squares, p.inverse_hidden, p.eps));
}

// A run of x, added to the residual if there is one. It has the sum as that was stored.
template <class T>
struct Sum {
  Run<T> run;

  OCTILE_DEVICE void add(const Norm& p, int token, int column) {
    float sums[kRun], terms[kRun];
    unpack(load<T>(p.x.at(token), column, true), sums);
    unpack(load<T>(p.residual.at(token), column, p.residual.data), terms);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] += terms[i];
    run = cast::pack<T>(sums);
    if (p.residual.data) store(p.residual.at(token), column, run);
  }

  OCTILE_DEVICE void add_squares_to(float& squares) const {
    float values[kRun];
    unpack(run, values);
#pragma unroll
    for (float value : values) squares = fmaf(value, value, squares);
  }

  template <class Weight>
  OCTILE_DEVICE void normalize(const Norm& p, int token, int column, float factor,
                               const Run<Weight>& weight) const {
    float values[kRun], weights[kRun];
    unpack(run, values);
    unpack(weight, weights);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = values[i] * factor * weights[i];
    store(p.normed.at(token), column, cast::pack<T>(values));
  }
};

// A CTA takes a token. A thread keeps its last run in registers, and reads any others again.
template <class T, class Weight>
OCTILE_DEVICE void normalize_token(const Norm& p, int token) {
  __shared__ float warp_squares[kMostThreads / 32];
  const int step = blockDim.x * kRun;
  int column = threadIdx.x * kRun;
  Sum<T> sum;
  Run<Weight> weight;
  float squares = 0;
#pragma unroll 1
  for (; column < p.hidden; column += step) {
    weight = load<Weight>(p.weight.data, column, true);
    sum.add(p, token, column);
    sum.add_squares_to(squares);
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  const float factor =
      inverse_rms(p, warp_sum(lane_index() < blockDim.x / 32 ? warp_squares[lane_index()] : 0));
#pragma unroll 1
  while ((column -= step) >= 0) {
    sum.normalize(p, token, column, factor, weight);
    sum.run =
        load<T>((p.residual.data ? p.residual : p.x).at(token), column - step, column >= step);
    weight = load<Weight>(p.weight.data, column - step, column >= step);
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 2 ? 2 : 1)
    norm_kernel(const __grid_constant__ Norm p) {
  const int column = threadIdx.x * kRun;
  if (blockIdx.x == 0 && column < p.hidden) prefetch_line(address_of(p.weight, column));
  wait_for_previous_kernel();
  release_next_kernel();
  with_type(p.weight.dtype, [&](auto type) { normalize_token<T, decltype(type)>(p, blockIdx.x); });
}

}  // namespace octile::router
