// What a caller asks of the dispatcher: a problem, and checked options.
#pragma once

#include "problem/moe.hpp"

namespace octile {

constexpr int kMaxSetting = 1 << 20;  // the most splits, and the widest swizzle

// Holds no padding, so equal requests have equal bytes. Zero leaves a choice to the dispatcher.
struct Request {
  Problem problem;
  int32_t device, sm_count, max_cluster;
  int32_t kernel;  // an index into gemm_instances(), plus one
  int32_t schedule, splits, raster, swizzle;
  int32_t batch_invariant;
  int32_t avoids_workspace;  // choose a plan without one, unless the options force another
};

// Holds no padding either.
struct MoeRequest {
  MoeProblem problem;
  Request gate_up, down;  // each GEMM's options, with no problem yet
  int32_t layer_kernel;   // an index into layer_instances(), plus one

  // Whether the options name a GEMM instance, or how to split K.
  bool steers_gemms() const {
    return gate_up.kernel || down.kernel || gate_up.splits || down.splits ||
           gate_up.schedule > OCTILE_DATA_PARALLEL;
  }
};

}  // namespace octile
