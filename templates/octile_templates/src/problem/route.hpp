// The rules for the arguments of octile_route and octile_combine.
#pragma once

#include <octile.h>

namespace octile {

struct RouteProblem {
  int choices, alignment, capacity;
  int padded_rows;
};

// Only planning accepts NULL pointers.
RouteProblem check_route(const octile_route_args& args, bool planning);

void check_combine(const octile_combine_args& args);

}  // namespace octile
