// The activation and its cast as a launch of their own, behind a first GEMM with the plain
// epilogue.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/common/warp.cuh"
#include "octile/moe/route/runs.cuh"

namespace octile::route {

__global__ void __launch_bounds__(kActivateThreads, 4)
    activate_kernel(const __grid_constant__ ActivateParams p) {
  // The sort ended before the first GEMM released this kernel. So the second GEMM may already start
  // to load its weights, and the row count may be read before the wait.
  release_next_kernel();
  const unsigned end = __ldcg(p.sorted.ends + p.sorted.groups - 1) * p.gate_up.runs.value;
  wait_for_previous_kernel();
  for (unsigned index = blockIdx.x * blockDim.x + threadIdx.x; index - lane_index() < end;
       index += gridDim.x * blockDim.x) {
    uint32_t row = index;
    const int run = p.gate_up.runs.take(row);
    const CastRun result = cast_activation(p.gate_up, row, run, index < end,
                                           [&] { return p.sorted.row_experts[row]; });
    if (index < end) store_run(p.out, p.gate_up.inner, row, run, result);
  }
}

}  // namespace octile::route
