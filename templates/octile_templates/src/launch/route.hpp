// The host side of the kernels that sort and combine.
#pragma once

#include "host/device.hpp"
#include "octile/moe/route/params.hpp"

namespace octile::route {

// Where and how a kernel is launched.
struct Queue {
  void* stream;
  int sm_count;
  bool dependent = true;

  template <class Params>
  void launch(const void* kernel, int ctas, int threads, int shared_bytes, const Params& p) const {
    launch_kernel(kernel, {dim3(ctas), threads, shared_bytes, 1, dependent, stream}, p);
  }
};

// These choose their grids, and fill in the parameters that follow from them.
void launch_route(RouteParams params, int tokens, const Queue& queue);
void launch_permute(PermuteParams params, bool casts, const Queue& queue);
void launch_activate(const ActivateParams& params, int most_rows, const Queue& queue);
void launch_combine(CombineParams params, int y_dtype, int tokens, const Queue& queue);

}  // namespace octile::route
