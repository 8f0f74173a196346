// The host side of the RMS norm and its cast.
#pragma once

#include "families/norm_instance.hpp"
#include "host/device.hpp"
#include "octile/cast/norm_params.hpp"

namespace octile::cast::norm {

struct Plan {
  const Instance* instance;
  Params params;
  Launch launch;
};

// For checked arguments with `rows` rows in all, at least one. Throws if this build lacks the
// instance.
Plan plan(const octile_rms_norm_args& args, int32_t rows, const Device& device);

}  // namespace octile::cast::norm
