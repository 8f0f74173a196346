// The rules for the arguments of the RMS norm and its cast.
#pragma once

#include <octile.h>

namespace octile::cast::norm {

// Throws unless the arguments are valid. Only a launch needs its pointers. Returns the rows of all
// matrices, or 0 if there is nothing to do.
int32_t check(const octile_rms_norm_args& args, bool launching);

}  // namespace octile::cast::norm
