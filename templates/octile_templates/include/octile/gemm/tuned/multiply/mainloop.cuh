// The K loop of a math warpgroup. WGMMA multiplies one K block into a temporary, the partial, which
// is then scaled and added to the accumulators.
#pragma once

#include "octile/formats/decoder.cuh"
#include "octile/gemm/tuned/multiply/partial_scales.cuh"
#include "octile/gemm/tuned/multiply/wgmma.cuh"
#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::tuned {

// The tensor cores idle during whatever a warp does between two WGMMA batches. So addresses and
// scales are computed beforehand, or while a batch runs.
template <class C>
class Mainloop {
 public:
  OCTILE_DEVICE Mainloop(const Params& p, int warp)
      : p_(p),
        first_row_(strip_row<C>(warp / 4 * 4, 0)),
        // Descriptors take an address within this CTA, without its rank in the cluster.
        first_tiles_(uniform(shared_address(stage_tiles<C>(p, 0)) % (1 << 18) / 16)),
        tiles_(first_tiles_),
        own_rows_(first_tiles_ + first_row_ * (kBlockK / 16)) {
    // One lane hands a stage back to the loaders of each CTA that fills it.
    const uint32_t barrier = cute::set_block_rank(shared_address(control().stage_empty),
                                                  this_place(p).rank_k + lane_index() % 4);
    first_empty_ = opaque(lane_index() < sharing_ctas(p) ? barrier : 0);
  }

  // Accumulates `blocks` stages in those of the warpgroup's chunks that hold valid rows, and zeroes
  // the others. The `previous` tile is stored first, overlapped with the WGMMAs where that gains.
  template <class Deferred>
  OCTILE_DEVICE void run(Accumulators<C>& accumulators, int rows, int row_slot, int blocks,
                         Deferred& previous) {
    row_slot_ = row_slot;
    if constexpr (C::kDecodes) {
      run_decoding(accumulators, rows, blocks);  // a swapped tile defers no stores
    } else {
      run_in_place(accumulators, rows, blocks, previous);
    }
  }

  OCTILE_DEVICE const StageCursor& next_stage() const { return stage_; }

 private:
  using Mma = Wgmma<C>;
  using DecodedRows = formats::DecodedRows;
  using Partial = float[Mma::kValues];

  // By default ptxas reads a block's scales after its first WGMMA, and stalls the second on them.
  // So they are read before the first WGMMA where two warpgroups alternate, and else after the
  // last.
  static constexpr bool kScalesFirst = !C::kScalePerColumn && !C::kOverlaps && C::kRows == 128 &&
                                       C::kChunks == 1 && C::kColumns >= 64 && C::kColumns <= 128;
  static constexpr bool kScalesLast =
      PartialScales<C>::kReadEarly && (C::kSwapped || C::kColumns >= 64);

  // WGMMA reads both operands from the stage.
  template <class Deferred>
  OCTILE_DEVICE void run_in_place(Accumulators<C>& accumulators, int rows, int blocks,
                                  Deferred& previous) {
    if (OCTILE_UNLIKELY(blocks == 0 || !is_active(C::kChunks - 1, rows))) {
      previous.flush(p_, accumulators);
      return run_short<(C::kParts > 1) ? 0 : C::kChunks - 1>(accumulators, rows, blocks);
    }
    if constexpr (C::kOverlaps) {
      previous.flush(p_, accumulators);
      clear(accumulators);
      if (blocks & 1) add_block<1>(accumulators, [](int) {});
      if (blocks & 2) add_overlapped<2>(accumulators);
#pragma unroll 1
      for (; blocks >= 4; blocks -= 4) add_overlapped<4>(accumulators);
    } else {
      const auto send = [&](int chunk) {
        if (chunk + 1 == C::kChunks) previous.send(p_, blocks - 2);
      };
      // The loops must not depend on what `previous` holds, which differs from warp to warp: all of
      // a warpgroup must run the very same WGMMA instructions.
      const int storeless = larger(blocks - Deferred::kSlots, 0) & ~1;
      add_block<C::kChunks, true>(
          accumulators, [&](int chunk) { previous.stage(p_, accumulators, chunk), send(chunk); });
#pragma unroll 1
      while (--blocks > storeless) add_block<C::kChunks>(accumulators, send);
#pragma unroll 1
      for (; blocks > 0; blocks -= 2) {
        add_block<C::kChunks>(accumulators, [](int) {});
        add_block<C::kChunks>(accumulators, [](int) {});
      }
    }
  }

  // Each K block of b is decoded while the WGMMAs of the block before it run.
  OCTILE_DEVICE void run_decoding(Accumulators<C>& accumulators, int rows, int blocks) {
    if (OCTILE_UNLIKELY(blocks == 0 || rows == 0)) return run_short<0>(accumulators, rows, blocks);
    clear(accumulators);
    DecodedRows even = decode_stage(), odd;
#pragma unroll 1
    for (; blocks > 0; blocks -= 2) {
      add_decoded(accumulators, even, odd, blocks > 1);
      if (blocks > 1) add_decoded(accumulators, odd, even, blocks > 2);
    }
  }

  OCTILE_DEVICE bool is_active(int chunk, int rows) const {
    return (C::kSwapped ? 0 : first_row_ + strip_row<C>(0, chunk)) < rows;
  }

  OCTILE_DEVICE PartialScales<C> read_scales(int index, int chunk) const {
    return {stage_scales<C>(index), row_slot_ + strip_row<C>(0, chunk), C::kChunkColumns * chunk};
  }

  OCTILE_DEVICE PartialScales<C> read_scales_last(int index, int chunk) const {
    if constexpr (kScalesLast) __syncwarp();
    return read_scales(index, chunk);
  }

  OCTILE_DEVICE void await_stage() const {
    if (OCTILE_UNLIKELY(!arrived_)) stage_.wait_until_full(), fence_gathered_rows();
  }

  // cp.async writes through the generic proxy and WGMMA reads through the async proxy, so PTX
  // requires a fence between them. The gathering loader never waits for its copies, so the readers
  // fence, once they have seen the stage full.
  static OCTILE_DEVICE void fence_gathered_rows() {
    if constexpr (C::kGathers) cutlass::arch::fence_view_async_shared();
  }

  OCTILE_DEVICE void start(Partial& partial, int chunk) const {
    constexpr int kRowsOffset = C::kSwapped ? C::kTileM * kBlockK : 0;
    constexpr int kColumnsOffset = C::kSwapped ? 0 : C::kTileM * kBlockK;
    Mma::start(partial, own_rows_ + (kRowsOffset + strip_row<C>(0, chunk) * kBlockK) / 16,
               tiles_ + (kColumnsOffset + C::kChunkColumns * chunk * kBlockK) / 16);
  }

  OCTILE_DEVICE DecodedRows decode_stage() const {
    await_stage();
    const int row = first_row_ + threadIdx.x / 32 % 4 * kStripRows;
    const uint32_t strip = shared_address(stage_tiles<C>(p_, stage_.index)) + C::kTileM * kBlockK +
                           row * C::kBRowBytes;
    const float* words = stage_scales<C>(stage_.index) + row_slot_;
    return decoder_.decode(strip, shared_address(words), p_.b.scales.are_packed());
  }

  OCTILE_DEVICE void add_decoded(Accumulators<C>& accumulators, DecodedRows& rows,
                                 DecodedRows& next, bool has_next) {
    const int index = stage_.index;
    Partial partial;
    Mma::start(partial, rows.fragments, tiles_);
    advance();
    if (has_next) {
      next = decode_stage();
#pragma unroll
      for (auto& step : next.fragments) pin(step);
    }
    PartialScales<C> scales = read_scales_last(index, 0);
    scales.upper = rows.scales[0], scales.lower = rows.scales[1];
    finish<0, false>(accumulators, partial, scales, 0, index, true);
  }

  OCTILE_DEVICE void advance() {
    stage_.advance(p_);
    tiles_ = first_tiles_ + stage_.index * (C::kStageBytes / 16);
    own_rows_ = tiles_ + first_row_ * (kBlockK / 16);
    // Compute the next descriptors while WGMMA runs.
    asm volatile("" : "+r"(tiles_), "+r"(own_rows_));
    arrived_ = stage_.is_full();
    fence_gathered_rows();
  }

  // An arrival can overtake earlier reads of the stage, and TMA would then overwrite the scales
  // before they are read. So its address depends on them, through a bit that is always 0.
  OCTILE_DEVICE void release(int index, uint32_t dependency) const {
    __syncwarp();
    arrive_in_cluster_if(first_empty_,
                         first_empty_ + (dependency & first_empty_ & 1) + index * sizeof(uint64_t));
  }

  // Waits for a partial of stage `index`, and scales it into the chunk's accumulators. If it
  // `is_last` of the stage, the stage is released.
  template <int kStillRunning, bool kFirst>
  OCTILE_DEVICE void finish(Accumulators<C>& accumulators, Partial& partial,
                            const PartialScales<C>& scales, int chunk, int index,
                            bool is_last) const {
    Mma::template finish<kStillRunning>(partial);
    if (is_last && scales.kReadEarly) release(index, scales.dependency());
    scales.template add<kFirst>(accumulators[chunk], partial);
    pin(accumulators[chunk]);
    if (is_last && !scales.kReadEarly) release(index, scales.dependency());
  }

  // `meanwhile(chunk)` is called while each chunk's WGMMAs run, before its accumulators change.
  template <int kActive, bool kFirst = false, class Under>
  OCTILE_DEVICE void add_block(Accumulators<C>& accumulators, Under meanwhile) {
    await_stage();
    const int index = stage_.index;
#pragma unroll
    for (int chunk = 0; chunk < kActive; ++chunk) {
      const bool is_last = chunk + 1 == kActive;
      Partial partial;
      const auto begin = [&] {
        if constexpr (kScalesFirst && !kFirst) {
          const PartialScales<C> scales = read_scales(index, chunk);
          start(partial, chunk), meanwhile(chunk);
          return scales;
        } else {
          start(partial, chunk), meanwhile(chunk);
          return read_scales_last(index, chunk);
        }
      };
      const PartialScales<C> scales = begin();
      if (is_last) advance();
      finish<0, kFirst>(accumulators, partial, scales, chunk, index, is_last);
    }
    if constexpr (kActive == 0) release(index, 0), advance();
  }

  // Runs a tile whose rows end before the warpgroup's last chunk.
  template <int kActive>
  OCTILE_DEVICE void run_short(Accumulators<C>& accumulators, int rows, int blocks) {
    if constexpr (kActive > 0) {
      if (!is_active(kActive - 1, rows)) return run_short<kActive - 1>(accumulators, rows, blocks);
    }
    clear(accumulators);
#pragma unroll 1
    for (; blocks > 0; --blocks) add_block<kActive>(accumulators, [](int) {});
  }

  // With two partials, each block's WGMMAs start before the previous block is scaled. None may
  // still run after the last block here, since ptxas serializes WGMMAs that cross the end of a
  // loop.
  template <int kBlocks>
  OCTILE_DEVICE void add_overlapped(Accumulators<C>& accumulators) {
    Partial partials[2];
    int indices[2];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int next = i % 2, running = 1 - next;
      await_stage();
      start(partials[next], 0);
      indices[next] = stage_.index;
      if (i == 0) {
        advance();
      } else {
        const PartialScales<C> scales = read_scales_last(indices[running], 0);
        advance();
        finish<1, false>(accumulators, partials[running], scales, 0, indices[running], true);
      }
    }
    constexpr int kLast = (kBlocks - 1) % 2;
    finish<0, false>(accumulators, partials[kLast], read_scales_last(indices[kLast], 0), 0,
                     indices[kLast], true);
  }

  static OCTILE_DEVICE void clear(Accumulators<C>& accumulators) {
#pragma unroll
    for (auto& chunk : accumulators) {
#pragma unroll
      for (float& sum : chunk) sum = 0;
    }
  }

  const Params& p_;
  const typename C::Format::TileDecoder decoder_ = {};
  const int first_row_;         // the warpgroup's first row in the tile
  const uint32_t first_tiles_;  // stage 0's address, in units of 16 bytes
  uint32_t first_empty_;        // stage 0's empty barrier that this lane arrives on, or 0
  int row_slot_;
  StageCursor stage_;
  uint32_t tiles_;        // the address of `stage_`'s tiles
  uint32_t own_rows_;     // the address of the warpgroup's rows in them
  bool arrived_ = false;  // `stage_` was seen to be full
};

}  // namespace octile::tuned
