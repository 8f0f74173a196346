// The GEMM calls of octile.h.
#include <cstdio>
#include <utility>

#include "dispatch/plan.hpp"
#include "host/error.hpp"

namespace octile {
namespace {

// The structs' sizes when they were first released.
constexpr int64_t kFirstArgsSize = 304, kFirstPlanSize = 368;
static_assert(sizeof(octile_gemm_args) >= kFirstArgsSize && sizeof(octile_plan) >= kFirstPlanSize);

constexpr size_t kLongestFileName = 44;  // leaves room for the line's number in octile_plan

octile_gemm_args read_args(const octile_gemm_args* given) {
  octile_gemm_args args;
  read_struct(given, &args, sizeof args, kFirstArgsSize, "octile_gemm_args");
  return args;
}

// The rule's name, and why it chose as it did.
std::pair<std::string, std::string> justify(const Choice& choice) {
  switch (choice.basis) {
    case Basis::kForced:
      return {"forced", "options.kernel names the instance"};
    case Basis::kFallback:
      return {"fallback", "no tuned instance in this library can run the problem"};
    case Basis::kCostModel:
      return {"cost model", "no measured rule fits, and this has the shortest estimated time"};
    case Basis::kRule:
      break;
  }
  const RuleFile& file = *choice.match.file;
  const Rule& rule = *choice.match.rule;
  std::string name = file.origin.substr(file.origin.rfind('/') + 1);
  if (name.size() > kLongestFileName) name = name.substr(0, kLongestFileName - 3) + "...";
  return {join("measured: ", name, ":", rule.line),
          join("the fastest for ", rule.m, "x", rule.n, "x", rule.k, " on ", file.card, ", at ",
               rule.us, " us")};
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
    const auto [rule, reason] = justify(choice);
    std::snprintf(result->rule, sizeof result->rule, "%s", rule.c_str());
    std::snprintf(result->reason, sizeof result->reason, "%s", reason.c_str());
  });
}

octile_status octile_gemm_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] {
    const octile_gemm_args args = read_args(given);
    require(bytes, "bytes is NULL; pass the address of an int64_t");
    *bytes = workspace_bound(check_request(args, planning_device(), true));
  });
}
