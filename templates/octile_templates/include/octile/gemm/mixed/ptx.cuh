// The barriers and copies of the mixed-input kernel. All take 32-bit addresses of shared memory.
#pragma once

#include "octile/common/async.cuh"
#include "octile/common/ptx.cuh"

namespace octile::mixed {

OCTILE_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

OCTILE_DEVICE void wait_for_phase(uint32_t barrier, int phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra.uni again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

OCTILE_DEVICE void arrive_if(int condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1]; }" ::"r"(
          condition),
      "r"(barrier)
      : "memory");
}

// One lane of the warp arrives, unless the barrier's address is 0. An arrival can overtake reads of
// shared memory, but waits for `after`, which should come from them.
OCTILE_DEVICE void arrive_once(uint32_t barrier, uint32_t after = 0) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;"
      "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
      "r"(barrier | after)
      : "memory");
}

OCTILE_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

OCTILE_DEVICE void load_box(uint32_t to, const void* map, int x, int y, int z, uint32_t barrier,
                            uint64_t hint) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(hint)
      : "memory");
}

OCTILE_DEVICE void load_bytes(uint32_t to, const char* from, int bytes, uint32_t barrier,
                              uint64_t hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(hint)
      : "memory");
}

OCTILE_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same for warps that come to the barrier at different places in the code.
OCTILE_DEVICE void meet_threads(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Waits for all threads of the cluster that haven't ended. It publishes no writes.
OCTILE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// A thread's index in its warpgroup. Being volatile keeps what follows from it out of the registers
// that the K loop needs.
OCTILE_DEVICE uint32_t thread_in_warpgroup() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 128;
}

OCTILE_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

OCTILE_DEVICE uint32_t in_cta(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores four 8 x 8 matrices of 16-bit values, each transposed.
OCTILE_DEVICE void store_transposed(uint32_t to, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

template <class T>
OCTILE_DEVICE T& shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace octile::mixed
