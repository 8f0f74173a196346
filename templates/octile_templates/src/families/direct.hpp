// The direct instances of this build, as the generator describes them to the dispatcher.
#pragma once

#include <vector>

namespace octile::direct {

struct Instance {
  const char* name;
  int threads, ctas_per_sm;
  const void *gate_up_kernels[2], *down_kernels[2];  // for FP8 weights, then MXFP4
};

const std::vector<Instance>& instances();

}  // namespace octile::direct
