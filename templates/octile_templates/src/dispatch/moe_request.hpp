// What a caller asks of the dispatcher for an expert layer, and what rules out a plan.
#pragma once

#include "dispatch/moe_workspace.hpp"
#include "dispatch/request.hpp"

namespace octile {

// Holds no padding, so equal requests have equal bytes.
struct MoeRequest {
  MoeProblem problem;
  Request gate_up, down;  // each GEMM's options, with no problem yet
  int32_t direct;         // an index into direct::instances(), plus one

  // Whether the options name an instance, or how to split K.
  bool steers_gemms() const {
    return gate_up.kernel || down.kernel || gate_up.splits || down.splits ||
           gate_up.schedule > OCTILE_DATA_PARALLEL;
  }
};

MoeRequest check_moe_request(const octile_moe_args& args, const Device& device, bool planning);

// Why the layer can't take these steps, whatever the instances, or null.
const char* steps_obstacle(const MoeRequest& request, const MoeSteps& steps);

}  // namespace octile
