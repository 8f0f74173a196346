// What a caller asks of the dispatcher: a problem, and checked options.
#pragma once

#include "families/direct.hpp"
#include "families/gemm.hpp"
#include "host/device.hpp"
#include "problem/gemm.hpp"

namespace octile {

constexpr int kMaxSetting = 1 << 20;  // of splits and swizzle

// Holds no padding, so equal requests have equal bytes. Zero leaves a choice to the dispatcher.
struct Request {
  Problem problem;
  int32_t device, sm_count, max_cluster;
  int32_t kernel;  // an index into gemm_instances(), plus one
  int32_t schedule, splits, raster, swizzle;
  int32_t batch_invariant;
  int32_t avoids_workspace;  // where the options leave a choice
};

// All of a request but its problem, of which it sets only `limits_sms`.
Request check_options(const octile_options& options, const Device& device);

// The checked options, for this problem.
Request with_problem(Request options, const Problem& problem);

Request check_request(const octile_gemm_args& args, const Device& device, bool planning);

// The instance with this name, or null.
const GemmInstance* find_instance(const char* name);
const direct::Instance* find_direct_instance(const char* name);

const char* schedule_name(int schedule);

}  // namespace octile
