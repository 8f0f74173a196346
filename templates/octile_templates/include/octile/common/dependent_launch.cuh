// The device side of programmatic dependent launch.
#pragma once

#include "octile/common/math.hpp"

namespace octile {

// Returns once the kernels before this one have ended and their writes are visible. A thread calls
// it before it reads or writes global memory.
OCTILE_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Fetches into L2. Nothing returns to the thread, so it is safe while the previous kernel writes.
OCTILE_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Fetches into L1, so it is safe only after the wait.
OCTILE_DEVICE void prefetch_near(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Lets the next kernel start its set-up, once every block has called this or ended.
OCTILE_DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits unless the thread has done so already, and only then releases the next kernel.
struct WaitOnce {
  bool has_waited = false;

  OCTILE_DEVICE void operator()() {
    if (!has_waited) wait_for_previous_kernel(), release_next_kernel();
    has_waited = true;
  }
};

}  // namespace octile
