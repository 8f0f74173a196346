// Plans and launches a GEMM.
#include "dispatch/gemm.hpp"
#include "dispatch/plan_cache.hpp"
#include "families/cast.hpp"

namespace octile {
namespace {

constexpr int kRememberedPlans = 2048;

struct Plan {
  Choice choice;
  GemmWorkspace workspace = {};
};

Plan make_plan(const octile_gemm_args& args, const Request& request, const Device& device) {
  Plan plan{select(request, device)};
  if (request.problem.is_empty()) return plan;
  const Choice& choice = plan.choice;
  const GemmInstance& instance = *choice.instance;
  plan.workspace =
      instance.family->workspace(args, request, instance, choice.settings, choice.estimated_us);
  require_support(plan.workspace.bytes() <= kWorkspaceLimit, instance.name, " would need ",
                  plan.workspace.bytes(), " bytes of workspace, over the limit of ",
                  kWorkspaceLimit, "; leave the choice to the dispatcher");
  plan.workspace.kernel_bytes +=
      instance.family->cast_bytes(instance, request.problem.m, request.problem.k);
  return plan;
}

Plan find_plan(const octile_gemm_args& args, const Request& request, const Device& device) {
  static PlanCache<Request, Plan, kRememberedPlans> cache;
  return cache.find(request, [&] { return make_plan(args, request, device); });
}

// Launches a copy of an operand's scales into the workspace, and points the operand at it.
void repack(octile_gemm_args& args, octile_operand& operand, octile_format& format,
            const ScaleShape& shape, const GemmWorkspace::ScaleCopy& copy) {
  if (copy.bytes == 0) return;
  octile_operand scale_rows = operand;
  scale_rows.block_rows = 1;
  const int64_t pitch = round_up(shape.rows, 4);
  const bool along_rows = copy.order == kAlongRows;
  const ScaleTarget to = {args.workspace, along_rows ? 1 : shape.k_blocks, along_rows ? pitch : 1,
                          pitch * shape.k_blocks};
  copy_scales(describe_scales(scale_rows, format, shape.rows, 128 * shape.k_blocks, shape.matrices),
              shape, to, args.options.pdl != OCTILE_OFF, args.stream);
  format = {};
  operand.scale = static_cast<const float*>(to.data);
  operand.scale_row_stride = to.row_stride;
  operand.scale_k_stride = to.k_stride;
  operand.scale_batch_stride = to.batch_stride;
  args.workspace = static_cast<char*>(args.workspace) + copy.bytes;
}

// An uncast input is read in place, while the result is being written.
void check_input_apart(const octile_gemm_args& args, const Problem& p, int64_t workspace_bytes) {
  check_apart(
      {{"out", args.out.data, element_bytes(p.out_dtype), {{p.m, args.out.row_stride}, {p.n}}},
       {"workspace", args.workspace, 1, {{workspace_bytes}}}},
      {data_of("a", args.a, 1, p.m, p.k)});
}

}  // namespace

std::pair<Choice, int64_t> plan_gemm(octile_gemm_args args, bool casts) {
  const Device device = stream_device(args.stream);
  const int64_t prepared_bytes = prepare(args, casts, device, true).workspace_bytes;
  const Plan plan = find_plan(args, check_request(args, device, true), device);
  return {plan.choice, prepared_bytes + plan.workspace.bytes()};
}

void run_gemm(octile_gemm_args args, bool casts) {
  const Device device = stream_device(args.stream);
  void* const workspace = args.workspace;
  const int64_t workspace_bytes = args.workspace_bytes;
  const Preparation preparation = prepare(args, casts, device, false);
  // Folded operands lie in the workspace, and their check would name them instead.
  const bool folds = !preparation.folds.empty();
  require(!folds || is_aligned(workspace, 16),
          "workspace is not aligned to 16 bytes; pass an aligned address");
  Request request = check_request(args, device, folds);
  const Problem& p = request.problem;
  if (p.is_empty()) return;
  Plan plan = find_plan(args, request, require_card(device));
  // On a slice of the card, the caller may have sized the workspace for another stream.
  if (device.is_slice && plan.workspace.bytes() > args.workspace_bytes) {
    request.avoids_workspace = true;
    plan = find_plan(args, request, device);
  }
  const GemmInstance& instance = *plan.choice.instance;
  check_workspace(workspace, workspace_bytes, preparation.workspace_bytes + plan.workspace.bytes(),
                  instance.name, casts ? "octile_linear" : "octile_gemm");
  if (p.is_uncast()) check_input_apart(args, p, plan.workspace.bytes());

  if (preparation.cast) cast::plan(*preparation.cast, device).run();
  for (const Fold& fold : preparation.folds)
    launch_fold(fold, args.options.pdl != OCTILE_OFF, args.stream);
  repack(args, args.a, args.a_format, a_scale_shape(p), plan.workspace.a_scales);
  repack(args, args.b, args.b_format, b_scale_shape(p), plan.workspace.b_scales);
  instance.family->launch({args, p, instance, plan.choice.settings});
}

}  // namespace octile
