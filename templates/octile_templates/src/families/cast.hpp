// From a caller's arguments to a launch.
#pragma once

#include <octile.h>

#include "families/cast_instance.hpp"
#include "host/device.hpp"
#include "octile/cast/params.hpp"
#include "problem/cast.hpp"

namespace octile::cast {

struct Plan {
  const Instance* instance;
  Params params;
  int64_t ctas;  // 0 if there is nothing to do
  int cluster;
};

// Throws if this build has no instance for these checked arguments.
Plan plan(const octile_cast_args& args, const Device& device);

void run(const Plan& plan, void* stream);

}  // namespace octile::cast
