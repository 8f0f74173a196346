// A thread's place in its warp.
#pragma once

#include "octile/common/math.hpp"

namespace octile {

constexpr unsigned kAllLanes = 0xffffffff;

OCTILE_DEVICE int lane_index() { return threadIdx.x % 32; }

}  // namespace octile
