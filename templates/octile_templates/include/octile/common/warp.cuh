// A thread's place in its warp, and hints to the compiler about the values of its lanes.
#pragma once

#include "octile/common/math.hpp"

namespace octile {

constexpr unsigned kAllLanes = 0xffffffff;

OCTILE_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same in all lanes, which keeps it in a uniform register.
OCTILE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Hides where a value came from, or ptxas would work it out again in the K loop to save a register.
OCTILE_DEVICE int opaque(int value) { return __shfl_sync(kAllLanes, value, lane_index()); }

}  // namespace octile
