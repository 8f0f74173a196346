// The GEMM calls of octile.h.
#include "dispatch/gemm.hpp"

#include "api/explain.hpp"

namespace octile {
namespace {

const octile_gemm_args& checked(const octile_gemm_args* args) {
  return checked_struct(args, "octile_gemm_args");
}

const octile_activation& checked(const octile_activation* activation) {
  require(activation, "activation is NULL; pass a zeroed octile_activation for SiLU");
  return *activation;
}

void describe_plan(const std::pair<Choice, int64_t>& plan, octile_plan* result) {
  checked_struct(result, "octile_plan");
  const auto& [choice, workspace_bytes] = plan;
  result->kernel = choice.instance->name;
  result->schedule = choice.settings.schedule;
  result->splits = choice.settings.splits;
  result->raster = choice.settings.raster;
  result->swizzle = choice.settings.swizzle;
  result->workspace_bytes = workspace_bytes;
  result->estimated_us = choice.estimated_us;
  explain(*result, choice.basis, choice.match,
          [](const Rule& rule) { return join(rule.m, "x", rule.n, "x", rule.k); });
  if (choice.widens) {
    const std::string reason = join("the weight is widened to FP8 first; ", result->reason);
    std::snprintf(result->reason, sizeof result->reason, "%s", reason.c_str());
  }
}

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_gemm(const octile_gemm_args* given) {
  return guarded([&] { run_gemm(checked(given), false); });
}

octile_status octile_gemm_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] { describe_plan(plan_gemm(checked(given), false), result); });
}

octile_status octile_gemm_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] { result_at(bytes, "bytes") = workspace_bound(checked(given), false); });
}

octile_status octile_linear(const octile_gemm_args* given) {
  return guarded([&] { run_gemm(checked(given), true); });
}

octile_status octile_linear_plan(const octile_gemm_args* given, octile_plan* result) {
  return guarded([&] { describe_plan(plan_gemm(checked(given), true), result); });
}

octile_status octile_linear_workspace_bound(const octile_gemm_args* given, int64_t* bytes) {
  return guarded([&] { result_at(bytes, "bytes") = workspace_bound(checked(given), true); });
}

octile_status octile_activated_linear(const octile_gemm_args* given,
                                      const octile_activation* activation) {
  return guarded([&] { run_activated(checked(given), checked(activation)); });
}

octile_status octile_activated_linear_plan(const octile_gemm_args* given,
                                           const octile_activation* activation,
                                           octile_plan* result) {
  return guarded(
      [&] { describe_plan(plan_activated(checked(given), checked(activation)), result); });
}
