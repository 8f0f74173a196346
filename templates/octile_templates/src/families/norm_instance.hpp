// The instances of the RMS norm in this build, as the generator describes them to the selector.
#pragma once

#include <octile.h>

#include <vector>

namespace octile::cast::norm {

// The first two hold a row in registers, for few or many rows. The last takes any arguments.
enum class Variant { kFew, kMany, kAny };

struct Instance {
  const char* name;
  Variant variant;
  int dtype;  // of x
  int steps;  // the segments that a warp takes at a time
  const void* kernel;
};

const std::vector<Instance>& instances();

}  // namespace octile::cast::norm
