// The GEMM calls of octile.h.
#include "api/explain.hpp"
#include "dispatch/plan.hpp"
#include "host/error.hpp"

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
    const Device device = stream_device(args.stream);
    const Request request = check_request(args, device, false);
    if (request.problem.is_empty()) return;
    require_card(device);
    run_plan(args, request.problem, plan_to_run(args, request, device));
  });
}

octile_status octile_gemm_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    struct_size(result, kFirstPlanSize, "octile_plan");
    const Device device = stream_device(args.stream);
    const Plan plan = find_plan(args, check_request(args, device, true), device);
    const Choice& choice = plan.choice;
    result->kernel = choice.instance->name;
    result->schedule = choice.settings.schedule;
    result->splits = choice.settings.splits;
    result->raster = choice.settings.raster;
    result->swizzle = choice.settings.swizzle;
    result->workspace_bytes = plan.workspace_bytes();
    result->estimated_us = choice.estimated_us;
    explain(*result, choice.basis, choice.match,
            [](const Rule& rule) { return join(rule.m, "x", rule.n, "x", rule.k); });
  });
}

octile_status octile_gemm_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    require(bytes, "bytes is NULL; pass the address of an int64_t");
    *bytes = workspace_bound(check_request(args, planning_device(), true));
  });
}
