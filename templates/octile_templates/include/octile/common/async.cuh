// Asynchronous writes to shared memory.
#pragma once

#include <cstdint>

#include "octile/common/math.hpp"

namespace octile {

OCTILE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Arrives on the barrier once this thread's copies have landed.
OCTILE_DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Copies `bytes`, 16 or 0, and fills the rest of the 16 with zeros.
OCTILE_DEVICE void copy_vector_if(int condition, uint32_t to, const char* from, int bytes,
                                  uint64_t cache_hint) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;"
      "@p cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, %3, %4; }" ::"r"(condition),
      "r"(to), "l"(from), "r"(bytes), "l"(cache_hint)
      : "memory");
}

// Stores four values in another CTA's shared memory and counts them on its barrier.
OCTILE_DEVICE void send_quad(uint32_t to, uint32_t barrier, const float4& quad) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
      "r"(barrier), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w)
      : "memory");
}

// Starts to copy `bytes`, from 0 to 16, to shared memory, and fills the rest of the 16 with zeros.
OCTILE_DEVICE void copy_vector(char* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

OCTILE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace octile
