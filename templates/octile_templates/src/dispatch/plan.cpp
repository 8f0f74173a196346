#include "dispatch/plan.hpp"

#include "dispatch/plan_cache.hpp"
#include "families/gemv.hpp"
#include "families/tuned/tuned.hpp"
#include "host/error.hpp"
#include "launch/repack.hpp"

namespace octile {
namespace {

constexpr int kRememberedPlans = 2048;
constexpr int64_t kWorkspaceLimit = 31'000'000;
constexpr int64_t kRepackLimit = 12'000'000;  // leaves stream-K a 256x128 tile for each SM

// Scattered scales slow a wide tile's K loop by a share of its time, and a repack costs a launch.
constexpr double kRepackFromUs = 12;
constexpr int kRepackFromRows = 48;
constexpr int kRepackFromDepth = 4096;  // even in a short GEMM, if each stage takes over 64 scales

constexpr unsigned kPerRowOfA = k1x1 | k1x128, kPerRowOfB = k1x1 | k128x1;

// A collective kernel goes by its own granularity, which a single row need not share.
int block_rows_for(const GemmInstance& instance, int given, unsigned per_row) {
  return !instance.collective ? given : instance.granularities & per_row ? 1 : 128;
}

ScaleOrder wanted_order(const GemmInstance& instance, int block_rows) {
  if (!instance.collective) return kAlongRows;
  return block_rows == 1 && instance.collective->scale_alignment > 1 ? kAlongRows : kAlongK;
}

int64_t repack_bytes(const Problem& p, const Choice& choice, const ScaleShape& shape,
                     int block_rows, int order) {
  const GemmInstance& instance = *choice.instance;
  if (order & wanted_order(instance, block_rows)) return 0;
  const bool is_long =
      choice.estimated_us >= kRepackFromUs || (p.k >= kRepackFromDepth && shape.rows > 64);
  // A repack's CTAs would take the room that smaller CTAs keep for an even start of the next
  // kernel.
  const bool pays = p.layout == OCTILE_DENSE && block_rows == 1 && shape.rows >= kRepackFromRows &&
                    is_long && instance.tuned && instance.tuned->ctas_per_sm == 1 && !p.limits_sms;
  return pays || instance.collective ? shape.packed_bytes() : 0;
}

Plan make_plan(const octile_gemm_args& args, const Request& request, const Device& device) {
  const Problem& p = request.problem;
  Plan plan{select(request, device)};
  if (p.is_empty()) return plan;
  const GemmInstance& instance = *plan.choice.instance;
  if (instance.gemv) return plan;  // it reads any scales in place, and needs no workspace
  const Settings& settings = plan.choice.settings;
  plan.a_repack_bytes =
      repack_bytes(p, plan.choice, a_scale_shape(p),
                   block_rows_for(instance, p.a_block_rows, kPerRowOfA), p.a_scale_order);
  plan.b_repack_bytes =
      repack_bytes(p, plan.choice, b_scale_shape(p),
                   block_rows_for(instance, p.b.block_rows, kPerRowOfB), p.b_scale_order);
  if (instance.tuned && (p.b.per_channel || p.b.format != kFp8)) plan.b_repack_bytes = 0;
  if (instance.tuned) {
    if (request.avoids_workspace || plan.workspace_bytes() > kRepackLimit) {
      plan.a_repack_bytes = plan.b_repack_bytes = 0;
    }
    plan.kernel_bytes =
        tuned::partials_bytes(tuned::make_schedule(p, instance, settings), *instance.tuned);
  } else {
    plan.kernel_bytes = instance.collective->workspace_bytes(args, settings);
  }
  if (plan.workspace_bytes() > kWorkspaceLimit) {
    fail(OCTILE_UNSUPPORTED, instance.name, " would need ", plan.workspace_bytes(),
         " bytes of workspace, over the limit of ", kWorkspaceLimit, "; use a tuned instance");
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
  if (!device.is_slice || plan.workspace_bytes() <= (args.workspace ? args.workspace_bytes : 0)) {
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
                          int64_t bytes, unsigned per_row) {
    operand.block_rows = block_rows_for(instance, operand.block_rows, per_row);
    if (bytes == 0) return;
    repack_scales(operand, format, shape, wanted_order(instance, operand.block_rows),
                  args.workspace, args.options.pdl != OCTILE_OFF, args.stream);
    args.workspace = static_cast<char*>(args.workspace) + bytes;
    args.workspace_bytes -= bytes;
  };
  repack(args.a, args.a_format, a_scale_shape(p), plan.a_repack_bytes, kPerRowOfA);
  repack(args.b, args.b_format, b_scale_shape(p), plan.b_repack_bytes, kPerRowOfB);
  if (instance.tuned) {
    tuned::launch(args, p, instance, plan.choice.settings);
  } else if (instance.gemv) {
    gemv::launch(args, p, instance);
  } else {
    instance.collective->launch(args, plan.choice.settings);
  }
}

}  // namespace octile
