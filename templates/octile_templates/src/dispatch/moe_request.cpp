#include "dispatch/moe_request.hpp"

#include "host/error.hpp"

namespace octile {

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
    const LayerInstance* instance =
        options->kernel ? find_layer_instance(options->kernel) : nullptr;
    if (!instance) continue;
    r.layer_kernel = instance - layer_instances().data() + 1;
    options->kernel = nullptr;
  }
  if (down.kernel && !find_instance(down.kernel)) {
    fail(OCTILE_UNSUPPORTED, "down_kernel is '", down.kernel,
         "', which is no GEMM instance of this library; pick a name from its list of kernels");
  }
  // The plan of a whole-layer instance reports one split, which may be passed back.
  if (r.layer_kernel && gate_up.splits == 1) gate_up.splits = 0;
  if (r.layer_kernel && down.splits == 1) down.splits = 0;
  r.gate_up = check_options(gate_up, device);
  r.down = check_options(down, device);
  return r;
}

}  // namespace octile
