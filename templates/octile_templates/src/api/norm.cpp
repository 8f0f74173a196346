// The RMS norm of octile.h.
#include "families/norm.hpp"

#include "host/error.hpp"
#include "problem/norm.hpp"

using namespace octile;
using namespace octile::cast;

octile_status octile_rms_norm_quantize(const octile_rms_norm_args* given) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_rms_norm_args");
    const int32_t rows = norm::check(args, true);
    if (rows == 0) return;
    const Device device = stream_device(args.stream);
    require_card(device);
    const norm::Plan plan = norm::plan(args, rows, device);
    launch_kernel(plan.instance->kernel, plan.launch, plan.params);
  });
}

octile_status octile_rms_norm_kernel(const octile_rms_norm_args* given, const char** name) {
  return guarded([&] {
    const auto args = read_struct(given, "octile_rms_norm_args");
    const int32_t rows = norm::check(args, false);
    require(name, "name is NULL; pass the address of a string pointer");
    *name = rows ? norm::plan(args, rows, planning_device()).instance->name : "";
  });
}
