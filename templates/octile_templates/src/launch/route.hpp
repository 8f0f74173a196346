// The host side of the kernels that sort and combine.
#pragma once

#include "octile/moe/route/params.hpp"
#include "problem/route.hpp"

namespace octile::route {

// Where and how a kernel is launched.
struct Queue {
  void* stream;
  int sm_count;
  bool dependent = true;
};

void launch_route(const octile_route_args& args, const RouteProblem& problem, const Queue& queue);

// These three choose their grids, and fill in the parameters that follow from them.
void launch_permute(PermuteParams params, bool casts, const Queue& queue);
void launch_activate(const ActivateParams& params, int most_rows, const Queue& queue);
void launch_combine(CombineParams params, int y_dtype, int tokens, const Queue& queue);

}  // namespace octile::route
