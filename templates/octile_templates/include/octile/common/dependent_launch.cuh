// The device side of programmatic dependent launch.
#pragma once

#include "octile/common/math.hpp"

namespace octile {

// Returns once the kernels before this one have ended and their writes are visible. A thread calls
// it before it reads or writes global memory.
OCTILE_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start its set-up, once every block has called this or ended.
OCTILE_DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace octile
