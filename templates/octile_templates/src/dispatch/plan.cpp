// Plans and launches a GEMM.
#include "dispatch/gemm.hpp"
#include "dispatch/input.hpp"
#include "dispatch/plan_cache.hpp"
#include "families/cast.hpp"
#include "problem/checks.hpp"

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
      instance.family->cast_bytes(instance, request.problem, request.problem.m);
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
void check_input_apart(const octile_gemm_args& args, const Problem& p, int64_t out_columns,
                       int64_t workspace_bytes) {
  check_apart({{"out",
                args.out.data,
                element_bytes(p.out_dtype),
                {{p.m, args.out.row_stride}, {out_columns}}},
               {"workspace", args.workspace, 1, {{workspace_bytes}}}},
              {data_of("a", args.a, 1, p.m, p.k)});
}

// One launch of a GEMM instance.
struct Step {
  octile_gemm_args args;
  Problem problem;
  Plan plan;
  int first_row;  // of b
};

// The whole GEMM, or one for each slab of a widened weight. Unless `planning`, none is empty.
std::vector<Step> plan_steps(const octile_gemm_args& whole, const Preparation& preparation,
                             const Device& device, bool planning) {
  const std::optional<Widening>& widening = preparation.widening;
  std::vector<Step> steps;
  int first_row = 0;
  do {
    octile_gemm_args args = whole;
    if (widening) {
      args.n = smaller(widening->slab_rows, widening->rows - first_row);
      advance(args.out.data, int64_t{first_row} * element_bytes(args.out.dtype));
      if (args.bias) advance(args.bias, int64_t{first_row} * element_bytes(args.bias_dtype));
    }
    // Converted operands lie in the workspace, and their check would name them instead.
    Request request =
        check_request(args, device, planning || widening || !preparation.folds.empty());
    if (!planning && request.problem.is_empty()) break;
    request.avoids_workspace = widening && !request.kernel;
    Plan plan = find_plan(args, request, planning ? device : require_card(device));
    // On a slice of the card, the caller may have sized the workspace for another stream.
    if (!planning && device.is_slice && plan.workspace.bytes() > args.workspace_bytes) {
      request.avoids_workspace = true;
      plan = find_plan(args, request, device);
    }
    steps.push_back({args, request.problem, plan, first_row});
  } while (widening && (first_row += widening->slab_rows) < widening->rows);
  return steps;
}

int64_t workspace_of(const Preparation& preparation, const std::vector<Step>& steps) {
  int64_t most = 0;
  for (const Step& step : steps) most = larger(most, step.plan.workspace.bytes());
  return preparation.workspace_bytes + most;
}

// An activated linear takes the plan of the plain one, so it follows the same rules. It never
// widens the weight, since the FP8 kernels' epilogue writes only a cast.
Step activated_step(const octile_gemm_args& args, const octile_activation& activation,
                    bool planning) {
  check_activation(activation);
  const int parts = activation.ungated ? 1 : 2;
  const int64_t m = checked_size(args.m, "m"), n = checked_size(args.n, "n");
  require(n > 0 && n % (16 * parts) == 0 && args.k > 0, "n is ", n, " and k is ", args.k,
          "; both must be positive, and n a multiple of ", 16 * parts, ", so pad the weight");
  require(!args.out.accumulate, "out.accumulate is set, but this call only overwrites; leave it 0");
  check_token_output(args.out, m, n / parts, planning);
  octile_gemm_args plain = args;
  plain.out.row_stride = n;
  const Device device = stream_device(args.stream);
  require_support(choose_route(plain, true, device, planning) != Route::kCast,
                  "no kernel applies an activation to this product; pass a packed 4-bit b and an "
                  "`a` of 16 bits whose rows start on 16 bytes, or call octile_linear and "
                  "octile_cast");
  const Request request = check_request(plain, device, planning);
  Problem problem = request.problem;
  problem.epilogue = gated_epilogue();
  problem.out_aligned &= m == 1 || args.out.row_stride % 8 == 0;
  return {args, problem, find_plan(plain, request, planning ? device : require_card(device)), 0};
}

}  // namespace

std::pair<Choice, int64_t> plan_activated(const octile_gemm_args& args,
                                          const octile_activation& activation) {
  const Plan plan = activated_step(args, activation, true).plan;
  return {plan.choice, plan.workspace.bytes()};
}

void run_activated(const octile_gemm_args& args, const octile_activation& activation) {
  const Step step = activated_step(args, activation, false);
  if (step.problem.is_empty()) return;
  const Choice& choice = step.plan.choice;
  const int64_t needed = step.plan.workspace.bytes();
  check_workspace(args.workspace, args.workspace_bytes, needed, choice.instance->name,
                  "octile_activated_linear");
  check_input_apart(args, step.problem, activation.ungated ? args.n : args.n / 2, needed);
  Fusion fusion = {};
  fusion.gate.activation = with_defaults(activation);
  fusion.gate.bias = {args.bias, args.bias_dtype};
  choice.instance->family->launch({args, step.problem, *choice.instance, choice.settings, fusion});
}

std::pair<Choice, int64_t> plan_gemm(octile_gemm_args args, bool casts) {
  const Device device = stream_device(args.stream);
  const Preparation preparation = prepare(args, casts, device, true);
  const std::vector<Step> steps = plan_steps(args, preparation, device, true);
  Choice choice = steps.front().plan.choice;
  if (preparation.widening) {
    choice.widens = true;
    choice.estimated_us = conversions_us(args.m, args.n, args.k, device);
    for (const Step& step : steps) choice.estimated_us += step.plan.choice.estimated_us;
  }
  return {choice, workspace_of(preparation, steps)};
}

void run_gemm(octile_gemm_args args, bool casts) {
  const Device device = stream_device(args.stream);
  void* const workspace = args.workspace;
  const int64_t workspace_bytes = args.workspace_bytes;
  const Preparation preparation = prepare(args, casts, device, false);
  require(preparation.folds.empty() || is_aligned(workspace, 16),
          "workspace is not aligned to 16 bytes; pass an aligned address");
  std::vector<Step> steps = plan_steps(args, preparation, device, false);
  if (steps.empty()) return;
  const int64_t needed = workspace_of(preparation, steps);
  check_workspace(workspace, workspace_bytes, needed, steps.front().plan.choice.instance->name,
                  casts ? "octile_linear" : "octile_gemm");
  if (steps.front().problem.is_uncast())
    check_input_apart(args, steps.front().problem, args.n, needed);

  const bool dependent = args.options.pdl != OCTILE_OFF;
  if (preparation.cast) cast::plan(*preparation.cast, device).run();
  for (const Fold& fold : preparation.folds) launch_fold(fold, dependent, args.stream);
  for (auto& [part, p, plan, first_row] : steps) {
    if (preparation.widening)
      launch_widening(*preparation.widening, first_row, dependent, args.stream);
    repack(part, part.a, part.a_format, a_scale_shape(p), plan.workspace.a_scales);
    repack(part, part.b, part.b_format, b_scale_shape(p), plan.workspace.b_scales);
    plan.choice.instance->family->launch({part, p, *plan.choice.instance, plan.choice.settings});
  }
}

}  // namespace octile
