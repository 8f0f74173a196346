// The shared memory through which a warp stores its output, in 16 bits or in float32.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/gemm/tuned/pipeline.cuh"
#include "octile/gemm/tuned/store/output.cuh"

namespace octile::tuned {

// Staging is divided into slots of 16 rows, each of which is one TMA store.
template <class C>
struct Slots {
  static OCTILE_DEVICE unsigned char* at(const Params& p, int warp, int index) {
    return shared_memory + p.staging_offset + (warp * p.staging_slots + index) * C::kSlotBytes;
  }

  static OCTILE_DEVICE int swizzled(int row, int byte) {
    const int offset = row * C::kStoreRowBytes + byte;
    return offset ^ (offset / 128 % (C::kStoreRowBytes / 16) * 16);
  }
};

// A finished tile of 16-bit output whose store is deferred. It stays in the accumulators, and is
// staged while the next tile's first WGMMAs run. One slot is then stored for each K block, since a
// burst of stores would hold up the loads.
template <class C>
struct DeferredTile {
  static constexpr int kSpan = C::kStoreRowBytes / 2, kSpans = C::kColumns / kSpan;
  static constexpr int kSlots = C::kChunks * kSpans;

  const CUtensorMap& map;
  int warp;
  int unsent = 0;  // the slots still to store; none are left after a tile's last K block
  int m, n, batch;

  // Takes over the warp's first `strips` strips.
  OCTILE_DEVICE void hold(const Params& p, const Work& work, int strips) {
    unsent = strips * kSpans;
    m = work.m + strip_row<C>(warp, 0);
    n = work.n;
    batch = p.out.batched ? work.batch : 0;
  }

  OCTILE_DEVICE void stage(const Params& p, const Accumulators<C>& accumulators, int chunk) const {
    if (unsent == 0) return;
    if (chunk == 0) {
      cute::tma_store_wait<0>();
      __syncwarp();
    }
    if (OCTILE_UNLIKELY(p.out.dtype == OCTILE_FLOAT16)) {
      pack_strip<__half>(p, accumulators[chunk], chunk);
    } else {
      pack_strip<__nv_bfloat16>(p, accumulators[chunk], chunk);
    }
    if (chunk + 1 == C::kChunks) {
      cute::tma_store_fence();
      __syncwarp();
    }
  }

  // Sends a slot, and more while over `keep` are left.
  OCTILE_DEVICE void send(const Params& p, int keep) {
    if (unsent == 0) return;
#pragma unroll 1
    do {
      const unsigned index = --unsent;
      if (cute::elect_one_sync()) {
        store_box(&map, Slots<C>::at(p, warp, index), n + index % kSpans * kSpan,
                  m + strip_row<C>(0, index / kSpans), batch, p.out.cache_hint);
      }
    } while (unsent > larger(keep, 0));
    cute::tma_store_arrive();
  }

  OCTILE_DEVICE void flush(const Params& p, const Accumulators<C>& accumulators) {
#pragma unroll
    for (int chunk = 0; chunk < C::kChunks; ++chunk) stage(p, accumulators, chunk);
    send(p, 0);
  }

 private:
  template <class T>
  OCTILE_DEVICE void pack_strip(const Params& p, const float* accumulators, int chunk) const {
    const int lane = lane_index();
    const uint32_t first = shared_address(Slots<C>::at(p, warp, chunk * kSpans)) +
                           Slots<C>::swizzled(lane % 16, lane / 16 * 16);
#pragma unroll
    for (int column = 0; column < C::kColumns; column += 16) {
      const float* from = accumulators + column / 2;
      store_matrices((first ^ 2 * (column % kSpan)) + column / kSpan * C::kSlotBytes, pack<T>(from),
                     pack<T>(from + 2), pack<T>(from + 4), pack<T>(from + 6));
    }
  }
};

// Hands out the slots in a ring, for output that is staged in float32.
template <class C>
struct SlotRing {
  int warp;
  int next = 0;

  // The ring is reused only after TMA has read all of it.
  OCTILE_DEVICE unsigned char* acquire(const Params& p) {
    if (next == p.staging_slots) {
      cute::tma_store_wait<0>();
      __syncwarp();
      next = 0;
    }
    return Slots<C>::at(p, warp, next++);
  }
};

}  // namespace octile::tuned
