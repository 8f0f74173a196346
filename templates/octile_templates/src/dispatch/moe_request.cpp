#include "dispatch/moe_request.hpp"

#include "dispatch/moe_launch.hpp"
#include "host/error.hpp"
#include "octile/moe/direct/params.hpp"

namespace octile {
namespace {

constexpr int kMostDirectSharedBytes = 200 * 1024;

const char* direct_obstacle(const MoeRequest& r) {
  const MoeProblem& p = r.problem;
  if (r.gate_up.batch_invariant)
    return "it adds in another order than the GEMMs, so it can't be batch_invariant";
  if (p.gate_up.format == kMxfp8 || p.down.format == kMxfp8)
    return "it takes MXFP8 weights only from octile.pack";
  if (r.steers_gemms()) return "it runs both GEMMs itself, and splits neither";
  if (p.choices() > direct::kMostChoices) return "it takes at most 64 choices, tokens times top_k";
  if (direct_shared_bytes(p) > kMostDirectSharedBytes)
    return "the tokens or their activations don't fit its shared memory";
  return p.narrow_weights ? nullptr : "an expert's weights span over 2 GB";
}

}  // namespace

MoeRequest check_moe_request(const octile_moe_args& args, const Device& device, bool planning) {
  MoeRequest r = {};
  r.problem = check_moe(args, planning);
  octile_options gate_up = args.options, down = args.options;
  down.kernel = args.down_kernel;
  down.splits = args.down_splits;
  down.schedule = down.raster = down.swizzle = 0;
  require(down.splits >= 0 && down.splits <= kMaxSetting, "down_splits is ", down.splits,
          "; it must lie between 0 (the default) and ", kMaxSetting);
  for (octile_options* options : {&gate_up, &down}) {
    const direct::Instance* instance =
        options->kernel ? find_direct_instance(options->kernel) : nullptr;
    if (!instance) continue;
    r.direct = instance - direct::instances().data() + 1;
    options->kernel = nullptr;
  }
  if (down.kernel && !find_instance(down.kernel)) {
    fail(OCTILE_UNSUPPORTED, "down_kernel is '", down.kernel,
         "', which is no GEMM instance of this library; pick a name from its list of kernels");
  }
  // A plan of a direct instance reports one split, which may be passed back.
  if (r.direct && gate_up.splits == 1) gate_up.splits = 0;
  if (r.direct && down.splits == 1) down.splits = 0;
  r.gate_up = check_options(gate_up, device);
  r.down = check_options(down, device);
  return r;
}

const char* steps_obstacle(const MoeRequest& r, const MoeSteps& steps) {
  if (steps.direct) return direct_obstacle(r);
  if (steps.gathers && r.problem.weights_on_input)
    return "a gathered token has one scale for all its rows, so it can't take weights_on_input";
  return steps.gathers && !r.problem.narrow_x ? "x's row strides are too large to gather" : nullptr;
}

}  // namespace octile
