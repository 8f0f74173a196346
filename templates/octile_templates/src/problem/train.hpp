// The checks of the casts that train experts.
#pragma once

#include <octile.h>

namespace octile::train {

// Both throw unless the arguments are valid, and tell whether there is anything to launch.
bool check(const octile_gather_args& args);
bool check(const octile_activation_gradient_args& args);

}  // namespace octile::train
