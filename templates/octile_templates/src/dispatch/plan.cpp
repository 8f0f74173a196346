#include "dispatch/plan.hpp"

#include "dispatch/plan_cache.hpp"
#include "host/error.hpp"
#include "launch/repack.hpp"

namespace octile {
namespace {

constexpr int kRememberedPlans = 2048;

Plan make_plan(const octile_gemm_args& args, const Request& request, const Device& device) {
  Plan plan{select(request, device)};
  if (request.problem.is_empty()) return plan;
  const Choice& choice = plan.choice;
  const GemmInstance& instance = *choice.instance;
  plan.workspace =
      instance.family->workspace(args, request, instance, choice.settings, choice.estimated_us);
  if (plan.workspace.bytes() > kWorkspaceLimit) {
    fail(OCTILE_UNSUPPORTED, instance.name, " would need ", plan.workspace.bytes(),
         " bytes of workspace, over the limit of ", kWorkspaceLimit,
         "; leave the choice to the dispatcher");
  }
  return plan;
}

}  // namespace

Plan find_plan(const octile_gemm_args& args, const Request& request, const Device& device) {
  static PlanCache<Request, Plan, kRememberedPlans> cache;
  return cache.find(request, [&] { return make_plan(args, request, device); });
}

Plan plan_to_run(const octile_gemm_args& args, Request request, const Device& device) {
  Plan plan = find_plan(args, request, device);
  if (!device.is_slice || plan.workspace.bytes() <= (args.workspace ? args.workspace_bytes : 0)) {
    return plan;
  }
  request.avoids_workspace = true;
  return find_plan(args, request, device);
}

int64_t workspace_bound(const Request& request) {
  return request.problem.layout == OCTILE_DENSE ? kWorkspaceLimit : 0;
}

void run_plan(octile_gemm_args args, const Problem& p, const Plan& plan) {
  const GemmInstance& instance = *plan.choice.instance;
  const auto repack = [&](octile_operand& operand, octile_format& format, const ScaleShape& shape,
                          const GemmWorkspace::ScaleCopy& copy) {
    if (copy.bytes == 0) return;
    repack_scales(operand, format, shape, copy.order, args.workspace,
                  args.options.pdl != OCTILE_OFF, args.stream);
    args.workspace = static_cast<char*>(args.workspace) + copy.bytes;
    args.workspace_bytes -= copy.bytes;
  };
  repack(args.a, args.a_format, a_scale_shape(p), plan.workspace.a_scales);
  repack(args.b, args.b_format, b_scale_shape(p), plan.workspace.b_scales);
  instance.family->launch({args, p, instance, plan.choice.settings});
}

}  // namespace octile
