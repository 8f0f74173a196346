// The GEMM calls of octile.h.
#include "api/explain.hpp"
#include "dispatch/folding.hpp"
#include "dispatch/plan.hpp"
#include "host/error.hpp"
#include "problem/checks.hpp"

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
    octile_gemm_args args = read_args(given);
    const Device device = stream_device(args.stream);
    void* const workspace = args.workspace;
    const int64_t workspace_bytes = args.workspace_bytes;
    const Folding folding = plan_folding(args, false);
    // After folding, the addresses have been checked but for the workspace's.
    require(folding.folds.empty() || is_aligned(workspace, 16),
            "workspace is not aligned to 16 bytes; pass an aligned address");
    const Request request = check_request(args, device, !folding.folds.empty());
    if (request.problem.is_empty()) return;
    require_card(device);
    const Plan plan = plan_to_run(args, request, device);
    check_workspace(workspace, workspace_bytes, folding.workspace_bytes + plan.workspace_bytes(),
                    plan.choice.instance->name, "octile_gemm");
    for (const Fold& fold : folding.folds)
      launch_fold(fold, args.options.pdl != OCTILE_OFF, args.stream);
    run_plan(args, request.problem, plan);
  });
}

octile_status octile_gemm_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] {
    octile_gemm_args args = read_args(given);
    struct_size(result, kFirstPlanSize, "octile_plan");
    args.workspace = nullptr;
    const Folding folding = plan_folding(args, true);
    const Device device = stream_device(args.stream);
    const Plan plan = find_plan(args, check_request(args, device, true), device);
    const Choice& choice = plan.choice;
    result->kernel = choice.instance->name;
    result->schedule = choice.settings.schedule;
    result->splits = choice.settings.splits;
    result->raster = choice.settings.raster;
    result->swizzle = choice.settings.swizzle;
    result->workspace_bytes = folding.workspace_bytes + plan.workspace_bytes();
    result->estimated_us = choice.estimated_us;
    explain(*result, choice.basis, choice.match,
            [](const Rule& rule) { return join(rule.m, "x", rule.n, "x", rule.k); });
  });
}

octile_status octile_gemm_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    require(bytes, "bytes is NULL; pass the address of an int64_t");
    *bytes = workspace_bound(check_request(args, planning_device(), true)) +
             folding_workspace_bound(args);
  });
}
