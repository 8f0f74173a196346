// The GEMM functions of octile.h.
#include <cstdio>
#include <memory>

#include "octile/gemm/plan.hpp"
#include "octile/host/error.hpp"

namespace octile {
namespace {

// The structs' sizes when they were first released.
constexpr int64_t kFirstArgsSize = 304, kFirstPlanSize = 368;
static_assert(sizeof(octile_gemm_args) >= kFirstArgsSize && sizeof(octile_plan) >= kFirstPlanSize);

octile_gemm_args read_args(const octile_gemm_args* given) {
  octile_gemm_args args;
  read_struct(given, &args, sizeof args, kFirstArgsSize, "octile_gemm_args");
  return args;
}

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_gemm(const octile_gemm_args* given) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    const Request request = check_request(args, planning_device(), false);
    if (request.problem.is_empty()) return;
    current_device();  // throws if the plan was for a card that isn't there
    run_plan(args, request.problem, make_plan(args, request));
  });
}

octile_status octile_gemm_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    require(result, "plan is NULL; pass the address of an octile_plan");
    require(result->size >= kFirstPlanSize, "octile_plan.size is ", result->size,
            "; set it to sizeof(octile_plan)");
    const Plan plan = make_plan(args, check_request(args, planning_device(), true));
    const Choice& choice = plan.choice;
    result->kernel = choice.instance->name;
    result->schedule = choice.settings.schedule;
    result->splits = choice.settings.splits;
    result->raster = choice.settings.raster;
    result->swizzle = choice.settings.swizzle;
    result->workspace_bytes = plan.workspace_bytes();
    result->estimated_us = choice.estimated_us;
    std::snprintf(result->rule, sizeof result->rule, "%s", "cost model");
    std::snprintf(result->reason, sizeof result->reason, "%s", "the shortest estimated time");
  });
}

octile_status octile_gemm_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    require(bytes, "bytes is NULL; pass the address of an int64_t");
    *bytes = workspace_bound(check_request(args, planning_device(), true));
  });
}

octile_status octile_recommended_alignment(int64_t, int64_t, int64_t, int64_t, int32_t,
                                           int64_t* alignment) {
  return guarded([&] { *alignment = 128; });
}
