// Checks a call's options, finds the instances that they name, and tells which can run it.
#pragma once

#include "families/layer.hpp"

namespace octile {

// Fills in a request's options. Of its problem, only `limits_sms` is set.
Request check_options(const octile_options& options, const Device& device);

// The checked options, for this problem.
Request with_problem(Request options, Problem problem);

Request check_request(const octile_gemm_args& args, const Device& device, bool planning);
MoeRequest check_moe_request(const octile_moe_args& args, const Device& device, bool planning);

// The instance with this name, or null.
const GemmInstance* find_instance(const char* name);
const LayerInstance* find_layer_instance(const char* name);

// Why an instance doesn't suit the path that the input takes.
inline constexpr char kNeedsUncast[] =
    "it needs packed 4-bit weights, and 16-bit input to a linear or an expert layer";
inline constexpr char kNeedsCast[] =
    "it needs cast input, which the format or cast_input rules out";

// The selector asks the next four of every candidate, so their answers are static strings.

// Why an uncast request's input may not be cast to FP8, or null.
const char* cast_refusal(const Request& request);

// Why cast_input rules out an instance that takes uncast input, or null.
const char* casting_reason(const Request& request, const GemmInstance& instance);

// Why the instance can't run the problem under any schedule, or null.
const char* unsupported_reason(const Request& request, const GemmInstance& instance);

// Why it can't run it with these settings, or null.
const char* unsupported_reason(const Request& request, const GemmInstance& instance,
                               const Settings& settings);

}  // namespace octile
