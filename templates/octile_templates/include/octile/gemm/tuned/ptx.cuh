// The instructions of the tuned kernel that CuTe and CUTLASS have no wrapper for.
#pragma once

#include <cstdint>

#include "octile/common/async.cuh"
#include "octile/common/warp.cuh"

namespace octile::tuned {

OCTILE_DEVICE void copy_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// The `_if` forms are predicated in PTX, where C++ would compile to branches.
#define OCTILE_IF "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p "

OCTILE_DEVICE void copy_word_if(int condition, uint32_t to, const void* from) {
  asm volatile(OCTILE_IF "cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"(condition), "r"(to),
               "l"(from)
               : "memory");
}

OCTILE_DEVICE void arrive_expecting_if(int condition, uint64_t* barrier, int bytes) {
  asm volatile(OCTILE_IF
               "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2; }" ::"r"(condition),
               "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

OCTILE_DEVICE void store_word_if(int condition, void* address, uint32_t value) {
  asm volatile(OCTILE_IF "st.global.b32 [%1], %2; }" ::"r"(condition), "l"(address), "r"(value)
               : "memory");
}

OCTILE_DEVICE void store_words_if(int condition, void* address, uint2 words) {
  asm volatile(OCTILE_IF "st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(condition), "l"(address),
               "r"(words.x), "r"(words.y)
               : "memory");
}

OCTILE_DEVICE void arrive_in_cluster_if(int condition, uint32_t barrier) {
  asm volatile(OCTILE_IF "mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::"r"(condition),
               "r"(barrier)
               : "memory");
}

#undef OCTILE_IF

// CuTe's TMA store takes no cache hint.
OCTILE_DEVICE void store_box(const void* map, const void* from, int x, int y, int z,
                             uint64_t hint) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%2, %3, %4}], [%1], %5;" ::"l"(map),
      "r"(shared_address(from)), "r"(x), "r"(y), "r"(z), "l"(hint)
      : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit values that a warp holds two to a lane.
OCTILE_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

OCTILE_DEVICE void store_matrices(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

// An accumulator and its partial must lie in different register banks, even and odd, or each
// multiply-add takes two cycles. WGMMA fixes the partial's bank, and a vector access would give the
// accumulator the same one. So accumulators are loaded and stored with each pair exchanged, or
// through copies.
OCTILE_DEVICE float4 quad_of(const float* accumulators) {
  return {accumulators[1], accumulators[0], accumulators[3], accumulators[2]};
}

OCTILE_DEVICE void add_quad(float* accumulators, const float4& quad) {
  accumulators[0] += quad.y, accumulators[1] += quad.x, accumulators[2] += quad.w,
      accumulators[3] += quad.z;
}

OCTILE_DEVICE void store_pair(uint32_t to, const float* accumulators) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(accumulators[0] + 0.0f),
               "f"(accumulators[1] + 0.0f)
               : "memory");
}

OCTILE_DEVICE void store_release(uint32_t* address, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

OCTILE_DEVICE uint32_t load_acquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

OCTILE_DEVICE void arrive_at_cta_barrier(int threads) {
  asm volatile("bar.arrive 1, %0;" ::"r"(threads) : "memory");
}

OCTILE_DEVICE void wait_at_cta_barrier(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// This barrier passes the routing from the scale loader's warp to the scheduler's.
OCTILE_DEVICE void arrive_at_routing_barrier() { asm volatile("bar.arrive 2, 64;" ::: "memory"); }
OCTILE_DEVICE void wait_at_routing_barrier() { asm volatile("bar.sync 2, 64;" ::: "memory"); }

OCTILE_DEVICE void wait_at_math_barrier(int threads) {
  asm volatile("bar.sync 3, %0;" ::"r"(threads) : "memory");
}

OCTILE_DEVICE int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

}  // namespace octile::tuned
