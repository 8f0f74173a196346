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

template <class T>
void advance(T*& address, int64_t bytes) {
  address = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + bytes);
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
  find_choice(request, p.tokens, device);  // throws if nothing can run it
  int64_t bytes = 0;
  for (int epilogue = 0; epilogue < kEpilogueCount; ++epilogue) {
    // Scattered rows take more than gathered ones.
    bytes = larger(bytes, lay_out_workspace(p, {epilogue, false}).bytes);
  }
  for (const LayerInstance& each : layer_instances()) {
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
