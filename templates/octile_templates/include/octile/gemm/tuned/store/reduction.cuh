// Adds up the parts of a tile whose K was split. Both ways add in a fixed order.
#pragma once

#include "octile/gemm/tuned/pipeline.cuh"
#include "octile/gemm/tuned/store/output.cuh"

namespace octile::tuned {

// Stream-K: each warp passes its sums through the workspace to the same warp of the tile's owner.
// Returns whether this CTA now holds the whole tile.
template <class C>
OCTILE_DEVICE bool exchange_stream_k_sums(const Params& p, const Work& work, int warp,
                                          Accumulators<C>& accumulators) {
  constexpr int kQuads = C::kColumns / 8;
  const auto quads_of = [&](int slot, int chunk) {
    return reinterpret_cast<float4*>(p.stream_k.sums) +
           (slot * C::kChunks + chunk) * (kQuads * 32) + lane_index();
  };
  const int slot_warps = sharing_ctas(p) * C::kMathWarps;
  const int first = work.slot * slot_warps + cute::block_rank_in_cluster() * C::kMathWarps + warp;
  if (work.peers == kWritesPartial) {
#pragma unroll
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      if (!C::kSwapped && strip_row<C>(warp, chunk) >= work.rows) break;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        __stcg(quads_of(first, chunk) + 32 * quad, quad_of(accumulators[chunk] + 4 * quad));
      }
    }
    __syncwarp();
    store_release(p.stream_k.flags + first, 1);
    return false;
  }
#pragma unroll 1
  for (int peer = 0; peer < work.peers; ++peer) {
    const int theirs = first + peer * slot_warps;
    // All lanes spin: a divergent loop would cost the K loop its uniform registers.
    while (__any_sync(kAllLanes, load_acquire(p.stream_k.flags + theirs) == 0)) continue;
#pragma unroll
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      if (!C::kSwapped && strip_row<C>(warp, chunk) >= work.rows) break;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        add_quad(accumulators[chunk] + 4 * quad, __ldcg(quads_of(theirs, chunk) + 32 * quad));
      }
    }
  }
  return true;
}

// These are two ways to assign a tile's 16 x 8 blocks to the CTAs of a cluster. Each block gets an
// owner, and an index among that owner's blocks. The first gives each CTA a contiguous range.
struct ContiguousOwners {
  int share, owned;

  OCTILE_DEVICE ContiguousOwners(const Schedule& s, int blocks, int rank)
      : share(ceil_div<unsigned>(blocks, s.cluster_k)),
        owned(clamp(blocks - rank * share, 0, share)) {}

  OCTILE_DEVICE void locate(unsigned block, int& owner, int& index) const {
    owner = block / share, index = block - owner * share;
  }
  OCTILE_DEVICE void advance(int& owner, int& index) const {
    if (++index == share) index = 0, ++owner;
  }
  OCTILE_DEVICE unsigned block(int owner, int index) const { return owner * share + index; }
};

// Round robin needs no division, whose latency shows in a short kernel. But in the general kernels
// it makes ptxas give up uniform registers in the K loop.
struct RoundRobinOwners {
  const Divisor& splits;
  int owned;

  OCTILE_DEVICE RoundRobinOwners(const Schedule& s, int blocks, int rank)
      : splits(s.splits), owned(splits.divide(blocks - rank + splits.value - 1)) {}

  OCTILE_DEVICE void locate(unsigned block, int& owner, int& index) const {
    owner = splits.take(block), index = block;
  }
  OCTILE_DEVICE void advance(int& owner, int& index) const {
    if (++owner == splits.value) owner = 0, ++index;
  }
  OCTILE_DEVICE unsigned block(int owner, int index) const { return index * splits.value + owner; }
};

// Split-K: the tile's 16 x 8 blocks are dealt out among the cluster's CTAs. Each CTA sends every
// block to its owner's staging, then adds up and stores its own. `round` counts the CTA's tiles.
template <class C>
OCTILE_DEVICE void reduce_in_cluster(const Params& p, const Work& work, int warp, unsigned round,
                                     const Accumulators<C>& accumulators) {
  constexpr int kQuads = C::kColumns / 8, kBlockBytes = 32 * sizeof(float4);
  Control& c = control();
  const int lane = lane_index(), splits = p.schedule.cluster_k;
  const int rank = cute::block_rank_in_cluster();
  const int strips = C::kSwapped ? C::kRows / kStripRows : ceil_div(work.rows, kStripRows);
  const std::conditional_t<C::kLean, RoundRobinOwners, ContiguousOwners> owners(
      p.schedule, strips * kQuads, rank);
  const int owned = owners.owned;
  unsigned char* received = shared_memory + p.staging_offset + lane * sizeof(float4);

  if (round > 0) {
    __syncwarp();
    Barrier::arrive(&c.sums_empty, lane, lane < splits);
    Barrier::wait(&c.sums_empty, (round - 1) % 2);
  }
  if (threadIdx.x == 0) Barrier::arrive_and_expect_tx(&c.sums_full, owned * splits * kBlockBytes);
#pragma unroll
  for (int chunk = 0; chunk < C::kChunks; ++chunk) {
    const int strip = strip_row<C>(warp, chunk) / kStripRows;
    if (strip >= strips) break;
    int owner, index;
    owners.locate(strip * kQuads, owner, index);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const uint32_t to = shared_address(received) + (index * splits + rank) * kBlockBytes;
      send_quad(cute::set_block_rank(to, owner),
                cute::set_block_rank(shared_address(&c.sums_full), owner),
                quad_of(accumulators[chunk] + 4 * quad));
      owners.advance(owner, index);
    }
  }

  Barrier::wait(&c.sums_full, round % 2);
  with_type(p.out.dtype, [&](auto type) {
#pragma unroll 1
    for (int index = warp; index < owned; index += C::kMathWarps) {
      float total[4] = {};
#pragma unroll
      for (int part = 0; part < kMaxSplits; ++part) {
        if (part >= splits) continue;
        add_quad(total, *reinterpret_cast<const float4*>(received +
                                                         (index * splits + part) * kBlockBytes));
      }
      const unsigned block = owners.block(rank, index);
      store_quad<C, decltype(type)>(p, work, block / kQuads * kStripRows, block % kQuads * 8,
                                    total);
    }
  });
}

}  // namespace octile::tuned
