// K-grouped tiles whose group starts or ends inside a K block. The other groups' columns
// are zeroed in shared memory before the K loop, which then runs as for any tile.
#pragma once

#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::tuned {

// Waits for a stage, and zeroes the foreign columns of both operands, since either may hold NaN.
// All math warps call this, and take the rows in turn.
template <class C>
OCTILE_DEVICE void zero_foreign_columns(const Params& p, const StageCursor& stage, Ragged ragged) {
  const unsigned thread = opaque(threadIdx.x);
  const int lane = thread % 32;  // it takes one word of each row
  const auto bytes_below = [&](int column) {
    return __funnelshift_lc(~0u, 0, 8 * larger(column - 4 * lane, 0));
  };
  const uint32_t kept = bytes_below(kBlockK - ragged.trailing()) & ~bytes_below(ragged.leading());
  auto* words = reinterpret_cast<uint32_t*>(stage_tiles<C>(p, stage.index));
  stage.wait_until_full();
#pragma unroll 1
  for (unsigned row = thread / 32; row < C::kTileM + C::kTileN; row += C::kMathWarps)
    words[32 * row + (lane ^ row % 8 * 4)] &= kept;
  cutlass::arch::fence_view_async_shared();
  wait_at_math_barrier(32 * C::kMathWarps);
}

// Prepares the tile at the queue's front, whose first stage is `stage`. If its last K block comes
// ahead as a piece of its own, that piece leaves the queue. Returns the number of such blocks.
template <class C>
OCTILE_DEVICE int prepare_ragged_tile(const Params& p, QueueCursor& queue, StageCursor stage) {
#pragma unroll 1
  for (int ahead = 0;; ++ahead, stage.advance(p)) {
    const Ragged ragged = {uniform(queue.front().ragged.bits)};
    if (ragged.bits) zero_foreign_columns<C>(p, stage, ragged);
    if (ahead == 1 || !ragged.continues()) return ahead;
    queue.pop(lane_index() == 0);
  }
}

}  // namespace octile::tuned
