// The GEMM calls of octile.h.
#include "api/explain.hpp"
#include "dispatch/folding.hpp"
#include "dispatch/input_cast.hpp"
#include "dispatch/plan.hpp"
#include "families/cast.hpp"
#include "host/error.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

// With `casts`, a is in high precision. Nothing is launched until everything has been checked.
void multiply(octile_gemm_args args, bool casts) {
  const Device device = stream_device(args.stream);
  void* const workspace = args.workspace;
  const int64_t workspace_bytes = args.workspace_bytes;
  // After a cast or a fold the operands lie in the workspace, and their check would name them.
  const auto check_alignment = [&] {
    require(is_aligned(workspace, 16),
            "workspace is not aligned to 16 bytes; pass an aligned address");
  };
  InputCast input = {};
  if (casts) {
    check_alignment();
    input = split_off_cast(args, false);
    check_workspace(workspace, workspace_bytes, input.workspace_bytes, "the cast", "octile_linear");
    cast::check(input.args, true);
  }
  const Folding folding = plan_folding(args, false);
  if (!folding.folds.empty()) check_alignment();
  const Request request = check_request(args, device, !folding.folds.empty());
  if (request.problem.is_empty()) return;
  require_card(device);
  const Plan plan = plan_to_run(args, request, device);
  check_workspace(workspace, workspace_bytes,
                  input.workspace_bytes + folding.workspace_bytes + plan.workspace.bytes(),
                  plan.choice.instance->name, casts ? "octile_linear" : "octile_gemm");
  if (casts) cast::run(cast::plan(input.args, device), args.stream);
  for (const Fold& fold : folding.folds)
    launch_fold(fold, args.options.pdl != OCTILE_OFF, args.stream);
  run_plan(args, request.problem, plan);
}

void describe_plan(octile_gemm_args args, bool casts, octile_plan* result) {
  check_struct(result, "octile_plan");
  args.workspace = nullptr;
  const int64_t cast_bytes = casts ? split_off_cast(args, true).workspace_bytes : 0;
  const Folding folding = plan_folding(args, true);
  const Device device = stream_device(args.stream);
  const Plan plan = find_plan(args, check_request(args, device, true), device);
  const Choice& choice = plan.choice;
  result->kernel = choice.instance->name;
  result->schedule = choice.settings.schedule;
  result->splits = choice.settings.splits;
  result->raster = choice.settings.raster;
  result->swizzle = choice.settings.swizzle;
  result->workspace_bytes = cast_bytes + folding.workspace_bytes + plan.workspace.bytes();
  result->estimated_us = choice.estimated_us;
  explain(*result, choice.basis, choice.match,
          [](const Rule& rule) { return join(rule.m, "x", rule.n, "x", rule.k); });
}

void bound_workspace(octile_gemm_args args, bool casts, int64_t* bytes) {
  require(bytes, "bytes is NULL; pass the address of an int64_t");
  if (casts) args.workspace = nullptr;
  const int64_t cast_bytes = casts ? split_off_cast(args, true).workspace_bytes : 0;
  *bytes = cast_bytes + workspace_bound(check_request(args, planning_device(), true)) +
           folding_workspace_bound(args);
}

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_gemm(const octile_gemm_args* given) {
  return guarded([&] { multiply(read_struct(given, "octile_gemm_args"), false); });
}

octile_status octile_gemm_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] { describe_plan(read_struct(given, "octile_gemm_args"), false, result); });
}

octile_status octile_gemm_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] { bound_workspace(read_struct(given, "octile_gemm_args"), false, bytes); });
}

octile_status octile_linear(const octile_gemm_args* given) {
  return guarded([&] { multiply(read_struct(given, "octile_gemm_args"), true); });
}

octile_status octile_linear_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] { describe_plan(read_struct(given, "octile_gemm_args"), true, result); });
}

octile_status octile_linear_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] { bound_workspace(read_struct(given, "octile_gemm_args"), true, bytes); });
}
