// From a caller's arguments to a launch.
#pragma once

#include <octile.h>

#include "octile/cast/instance.hpp"
#include "octile/cast/params.hpp"

namespace octile::cast {

struct Plan {
  const Instance* instance;
  Params params;
  int64_t ctas;  // 0 if there is nothing to do
};

// Throws unless the arguments are valid. Only a launch needs its pointers.
void check(const octile_cast_args& args, bool launching);

// Throws if this build has no instance for these checked arguments.
Plan plan(const octile_cast_args& args, int sm_count);

constexpr int element_bytes(int dtype) {
  return dtype == OCTILE_FLOAT32 ? 4 : dtype <= OCTILE_FLOAT16 ? 2 : 1;
}

inline bool is_empty(const octile_cast_args& args) {
  return args.rows == 0 || args.cols == 0 || args.batch == 0;
}

}  // namespace octile::cast
