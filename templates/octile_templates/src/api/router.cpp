// The calls of octile.h that choose experts.
#include "problem/router.hpp"

#include "families/router/router.hpp"
#include "problem/checks.hpp"

using namespace octile;

namespace {

const octile_select_experts_args& checked(const octile_select_experts_args* given, bool planning) {
  router::check(checked_struct(given, "octile_select_experts_args"), planning);
  return *given;
}

}  // namespace

octile_status octile_select_experts(const octile_select_experts_args* given) {
  return octile_select_with_shared_experts(given, 0);
}

octile_status octile_select_with_shared_experts(const octile_select_experts_args* given,
                                                int32_t shared_experts) {
  return guarded([&] {
    const auto& args = checked(given, false);
    checked_size(shared_experts, "shared_experts", router::kMostSharedExperts);
    if (args.tokens == 0) return;
    const Device device = stream_device(args.stream);
    const router::Plan plan =
        router::only_normalizes(args) ? router::Plan{} : router::plan(args, device);
    check_workspace(args.workspace, args.workspace_bytes, plan.workspace.bytes, "the router",
                    "octile_select_experts");
    router::check_overlaps(args, shared_experts, plan.workspace.bytes);
    router::launch(args, shared_experts, plan, require_card(device));
  });
}

octile_status octile_select_experts_plan(const octile_select_experts_args* given,
                                         octile_plan* result) {
  return guarded([&] {
    const auto& args = checked(given, true);
    checked_struct(result, "octile_plan") = {sizeof *result, "", 0, 0, 0, 0, 0, 0, "", ""};
    if (args.tokens == 0 || router::only_normalizes(args)) return;
    const router::Plan plan = router::plan(args, stream_device(args.stream));
    result->kernel = plan.instance->name;
    result->splits = plan.splits;
    result->workspace_bytes = plan.workspace.bytes;
  });
}

octile_status octile_select_experts_workspace_bound(const octile_select_experts_args* given,
                                                    int64_t* bytes) {
  return guarded([&] {
    const auto& args = checked(given, true);
    result_at(bytes, "bytes") = router::only_normalizes(args) ? 0 : router::workspace_bound(args);
  });
}
