// The casts of octile.h, and the RMS norm with its cast.
#include "families/cast.hpp"

#include "host/error.hpp"

using namespace octile;

octile_status octile_cast(const octile_cast_args* given) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_cast_args");
    cast::check(args, true);
    if (!cast::is_empty(args)) cast::plan(args, require_card(stream_device(args.stream))).run();
  });
}

octile_status octile_cast_kernel(const octile_cast_args* given, const char** name) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_cast_args");
    cast::check(args, false);
    result_at(name, "name") = cast::is_empty(args) ? "" : cast::plan(args, planning_device()).name;
  });
}

octile_status octile_rms_norm_quantize(const octile_rms_norm_args* given) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_rms_norm_args");
    const int32_t rows = cast::check(args, true);
    if (rows > 0) cast::norm::plan(args, rows, require_card(stream_device(args.stream))).run();
  });
}

octile_status octile_rms_norm_kernel(const octile_rms_norm_args* given, const char** name) {
  return guarded([&] {
    const auto& args = checked_struct(given, "octile_rms_norm_args");
    const int32_t rows = cast::check(args, false);
    result_at(name, "name") = rows > 0 ? cast::norm::plan(args, rows, planning_device()).name : "";
  });
}
