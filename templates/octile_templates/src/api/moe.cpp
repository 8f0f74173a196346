// The expert layer's calls of octile.h.
#include "dispatch/moe.hpp"

#include "api/explain.hpp"

using namespace octile;

octile_status octile_moe(const octile_moe_args* given) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_moe_args");
    const Device device = stream_device(args.stream);
    const MoeRequest request = check_moe_request(args, device, false);
    if (request.problem.is_empty()) return;
    run_moe_plan(args, request, find_moe_plan(request, require_card(device)));
  });
}

octile_status octile_moe_plan(const octile_moe_args* given, octile_layer_plan* result) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_moe_args");
    checked_struct(result, "octile_layer_plan");
    const Device device = stream_device(args.stream);
    const MoeRequest request = check_moe_request(args, device, true);
    const MoePlan plan = find_moe_plan(request, device);
    const MoeChoice& choice = plan.first();
    const MoeLaunches& launches = choice.launches;
    const auto name_of = [&](const MoeGemm& gemm) {
      return launches.whole ? launches.whole->name : gemm.instance ? gemm.instance->name : "";
    };
    result->kernel = name_of(launches.gate_up);
    result->down_kernel = name_of(launches.down);
    result->splits = launches.gate_up.settings.splits;
    result->down_splits = launches.down.settings.splits;
    result->fuses_activation = launches.steps().fuses_activation() || launches.whole;
    result->gathers = launches.steps().gathers || launches.whole;
    result->chunk_tokens = smaller(request.problem.tokens, OCTILE_MOE_CHUNK_TOKENS);
    result->launches =
        request.problem.is_empty()
            ? 0
            : int64_t{plan.full_chunks} * plan.full.launches.count() + plan.last.launches.count();
    result->workspace_bytes = plan.workspace_bytes();
    result->estimated_us = plan.full_chunks * plan.full.estimated_us + plan.last.estimated_us;
    explain(*result, choice.basis, choice.match,
            [](const LayerRule& rule) { return join(rule.tokens, " tokens"); });
  });
}

octile_status octile_moe_workspace_bound(const octile_moe_args* given, int64_t* bytes) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_moe_args");
    const Device& device = planning_device();
    result_at(bytes, "bytes") = moe_workspace_bound(check_moe_request(args, device, true), device);
  });
}
