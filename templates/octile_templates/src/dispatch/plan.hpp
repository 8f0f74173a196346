// A choice of kernel, with the launches and the workspace that carry it out.
#pragma once

#include "dispatch/selector.hpp"

namespace octile {

struct Plan {
  Choice choice;
  GemmWorkspace workspace = {};
};

// Remembers recent plans, in a table of fixed size.
Plan find_plan(const octile_gemm_args& args, const Request& request, const Device& device);

// As find_plan. On a slice of the card, though, the caller may have sized the workspace for another
// stream. If it is too small, this returns a plan that needs none.
Plan plan_to_run(const octile_gemm_args& args, Request request, const Device& device);

// Covers the plans of this request at every m.
int64_t workspace_bound(const Request& request);

// The caller has checked the workspace.
void run_plan(octile_gemm_args args, const Problem& problem, const Plan& plan);

}  // namespace octile
