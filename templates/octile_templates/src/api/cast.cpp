// The casts of octile.h.
#include "families/cast.hpp"

#include "host/device.hpp"
#include "host/error.hpp"

namespace octile::cast {
namespace {

octile_cast_args read_args(const octile_cast_args* given, bool launching) {
  const auto args = read_struct(given, "octile_cast_args");
  check(args, launching);
  return args;
}

}  // namespace
}  // namespace octile::cast

using namespace octile;

octile_status octile_cast(const octile_cast_args* given) {
  return guarded([&] {
    const octile_cast_args args = cast::read_args(given, true);
    if (cast::is_empty(args)) return;
    const Device device = stream_device(args.stream);
    require_card(device);
    cast::run(cast::plan(args, device), args.stream);
  });
}

octile_status octile_cast_kernel(const octile_cast_args* given, const char** name) {
  return guarded([&] {
    const octile_cast_args args = cast::read_args(given, false);
    require(name, "name is NULL; pass the address of a string pointer");
    const cast::Plan plan = cast::plan(args, planning_device());
    *name = plan.instance ? plan.instance->name : "";
  });
}
