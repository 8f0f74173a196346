// Checks a call's options, and finds the instances that they name.
#pragma once

#include "families/gemm.hpp"
#include "families/layer.hpp"

namespace octile {

// Fills in a request's options. Of its problem, only `limits_sms` is set.
Request check_options(const octile_options& options, const Device& device);

// The checked options, for this problem.
Request with_problem(Request options, const Problem& problem);

Request check_request(const octile_gemm_args& args, const Device& device, bool planning);
MoeRequest check_moe_request(const octile_moe_args& args, const Device& device, bool planning);

// The instance with this name, or null.
const GemmInstance* find_instance(const char* name);
const LayerInstance* find_layer_instance(const char* name);

}  // namespace octile
