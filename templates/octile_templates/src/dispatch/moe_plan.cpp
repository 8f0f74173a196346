// Cuts an expert layer into chunks of tokens.
#include "dispatch/moe.hpp"
#include "dispatch/plan_cache.hpp"

namespace octile {
namespace {

constexpr int kRememberedPlans = 1024;
constexpr int64_t kChunk = OCTILE_MOE_CHUNK_TOKENS;

MoeChoice find_choice(MoeRequest request, int tokens, const Device& device) {
  static PlanCache<MoeRequest, MoeChoice, kRememberedPlans> cache;
  request.problem.tokens = tokens;
  return cache.find(request, [&] { return select_moe(request, device); });
}

void skip_chunk(octile_moe_args& args, const MoeProblem& p) {
  advance(args.x.data, kChunk * args.x.row_stride * element_bytes(args.x.dtype));
  if (p.is_cast()) advance(args.x.scale, kChunk * args.x.scale_row_stride * sizeof(float));
  advance(args.expert_ids, kChunk * p.top_k * id_bytes(args.ids_dtype));
  advance(args.weights, kChunk * p.top_k * element_bytes(args.weights_dtype));
  advance(args.out.data, kChunk * args.out.row_stride * element_bytes(args.out.dtype));
}

}  // namespace

MoePlan find_moe_plan(const MoeRequest& request, const Device& device) {
  MoePlan plan = {};
  plan.full_chunks = larger(request.problem.tokens - 1, 0) / kChunk;
  plan.last_tokens = request.problem.tokens - plan.full_chunks * kChunk;
  if (plan.full_chunks > 0) plan.full = find_choice(request, kChunk, device);
  plan.last = find_choice(request, plan.last_tokens, device);
  return plan;
}

int64_t moe_workspace_bound(const MoeRequest& request, const Device& device) {
  MoeProblem p = request.problem;
  if (p.is_empty() || p.gives_zeros()) return 0;
  p.tokens = smaller<int64_t>(p.tokens, kChunk);
  // This throws if nothing can run it. What runs uncast also does so with fewer tokens.
  const bool uncast = find_choice(request, p.tokens, device).launches.takes_uncast();
  const MoeSteps steps = uncast_steps();
  const int64_t x =
      most_cast_bytes(with_problem(request.gate_up, gate_up_problem(p, steps)), p.tokens);
  const int64_t h =
      most_cast_bytes(with_problem(request.down, down_problem(p, steps)), p.choices());
  int64_t bytes = 0;
  const auto cover = [&](const MoeSteps& steps, const CastBytes& casts) {
    bytes = larger(bytes, lay_out_workspace(p, steps, casts).bytes);
  };
  if (p.path != kCastInput) cover(steps, {x, 0}), cover(steps, {x, h});
  // Scattered rows take more than gathered ones.
  for (int epilogue = 0; epilogue < kEpilogueCount && !uncast; ++epilogue)
    cover({epilogue, false}, {});
  for (const LayerInstance& each : layer_instances()) {
    if (each.takes_uncast ? p.path != kCastInput : !uncast)
      bytes = larger(bytes, each.family->workspace_bytes(p));
  }
  return bytes;
}

void run_moe_plan(octile_moe_args args, MoeRequest request, const MoePlan& plan) {
  MoeProblem& p = request.problem;
  check_overlaps(args, p, plan.workspace_bytes());
  check_workspace(args.workspace, args.workspace_bytes, plan.workspace_bytes(), "the layer",
                  "octile_moe");
  p.tokens = kChunk;
  for (int chunk = 0; chunk < plan.full_chunks; ++chunk, skip_chunk(args, p)) {
    launch_moe(args, request, plan.full.launches);
  }
  p.tokens = plan.last_tokens;
  launch_moe(args, request, plan.last.launches);
}

}  // namespace octile
