// A choice of kernel, with the launches and the workspace that carry it out.
#pragma once

#include "dispatch/selector.hpp"

namespace octile {

// The workspace holds a's repacked scales, then b's, then the kernel's own part.
struct Plan {
  Choice choice;
  int64_t a_repack_bytes = 0, b_repack_bytes = 0, kernel_bytes = 0;

  int64_t workspace_bytes() const { return a_repack_bytes + b_repack_bytes + kernel_bytes; }
};

// Remembers recent plans, in a table of fixed size.
Plan find_plan(const octile_gemm_args& args, const Request& request, const Device& device);

// find_plan's, but on a slice of the card one without a workspace if the caller's is too small:
// it may have been sized for another stream.
Plan plan_to_run(const octile_gemm_args& args, Request request, const Device& device);

// Covers the plans of this request at every m.
int64_t workspace_bound(const Request& request);

// The caller has checked the workspace.
void run_plan(octile_gemm_args args, const Problem& problem, const Plan& plan);

}  // namespace octile
