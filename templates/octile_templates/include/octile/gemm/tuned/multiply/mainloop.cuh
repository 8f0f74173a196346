// The K loop of a math warpgroup: multiply a block into a temporary, then scale it into the sums.
#pragma once

#include "octile/gemm/tuned/multiply/product_scales.cuh"
#include "octile/gemm/tuned/multiply/unpack.cuh"
#include "octile/gemm/tuned/multiply/wgmma.cuh"
#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::tuned {

// Whatever a warp does between one product's end and the next one's start leaves the tensor cores
// idle. So addresses and scales are computed beforehand, or while a product runs.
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

  // Sums `blocks` stages in those of the warpgroup's chunks that hold valid rows; the other sums
  // become zero. `previous` is written first, under the products where that pays.
  template <class Deferred>
  OCTILE_DEVICE void run(Accumulators<C>& sums, int rows, int row_slot, int blocks,
                         Deferred& previous) {
    row_slot_ = row_slot;
    if constexpr (C::kUnpacks) {
      run_unpacking(sums, rows, blocks);  // a swapped tile defers no stores
    } else {
      run_in_place(sums, rows, blocks, previous);
    }
  }

 private:
  using Mma = Wgmma<C>;
  using Product = float[Mma::kValues];

  // By default ptxas reads a product's scales after its first WGMMA, and stalls the second on them.
  // So they are read before the first WGMMA where two warpgroups alternate, else after the last.
  static constexpr bool kScalesFirst = !C::kScalePerColumn && !C::kOverlaps && C::kRows == 128 &&
                                       C::kChunks == 1 && C::kColumns >= 64 && C::kColumns <= 128;
  static constexpr bool kScalesLast =
      ProductScales<C>::kReadEarly && (C::kSwapped || C::kColumns >= 64);

  // WGMMA reads both operands from the stage.
  template <class Deferred>
  OCTILE_DEVICE void run_in_place(Accumulators<C>& sums, int rows, int blocks, Deferred& previous) {
    if (OCTILE_UNLIKELY(blocks == 0 || !is_active(C::kChunks - 1, rows))) {
      previous.flush(p_, sums);
      return run_short<C::kGated ? 0 : C::kChunks - 1>(sums, rows, blocks);
    }
    if constexpr (C::kOverlaps) {
      previous.flush(p_, sums);
      clear(sums);
      if (blocks & 1) add_block<1>(sums, [](int) {});
      if (blocks & 2) add_overlapped<2>(sums);
#pragma unroll 1
      for (; blocks >= 4; blocks -= 4) add_overlapped<4>(sums);
    } else {
      const auto send = [&](int chunk) {
        if (chunk + 1 == C::kChunks) previous.send(p_, blocks - 2);
      };
      // The loops must not depend on what `previous` holds, which differs from warp to warp: all of
      // a warpgroup must run the very same WGMMA instructions.
      const int storeless = larger(blocks - Deferred::kSlots, 0) & ~1;
      add_block<C::kChunks, true>(sums,
                                  [&](int chunk) { previous.stage(p_, sums, chunk), send(chunk); });
#pragma unroll 1
      while (--blocks > storeless) add_block<C::kChunks>(sums, send);
#pragma unroll 1
      for (; blocks > 0; blocks -= 2) {
        add_block<C::kChunks>(sums, [](int) {});
        add_block<C::kChunks>(sums, [](int) {});
      }
    }
  }

  // Each block's rows are unpacked under the product of the block before it.
  OCTILE_DEVICE void run_unpacking(Accumulators<C>& sums, int rows, int blocks) {
    if (OCTILE_UNLIKELY(blocks == 0 || rows == 0)) return run_short<0>(sums, rows, blocks);
    clear(sums);
    UnpackedRows even = unpack_stage(), odd;
#pragma unroll 1
    for (; blocks > 0; blocks -= 2) {
      add_unpacked(sums, even, odd, blocks > 1);
      if (blocks > 1) add_unpacked(sums, odd, even, blocks > 2);
    }
  }

  OCTILE_DEVICE bool is_active(int chunk, int rows) const {
    return (C::kSwapped ? 0 : first_row_ + strip_row<C>(0, chunk)) < rows;
  }

  OCTILE_DEVICE ProductScales<C> read_scales(int index, int chunk) const {
    return {stage_scales<C>(index), row_slot_ + strip_row<C>(0, chunk), C::kChunkColumns * chunk};
  }

  OCTILE_DEVICE ProductScales<C> read_scales_last(int index, int chunk) const {
    if constexpr (kScalesLast) __syncwarp();
    return read_scales(index, chunk);
  }

  OCTILE_DEVICE void await_stage() const {
    if (OCTILE_UNLIKELY(!arrived_)) stage_.wait_until_full();
  }

  OCTILE_DEVICE void start(Product& product, int chunk) const {
    constexpr int kRowsOffset = C::kSwapped ? C::kTileM * kBlockK : 0;
    constexpr int kColumnsOffset = C::kSwapped ? 0 : C::kTileM * kBlockK;
    Mma::start(product, own_rows_ + (kRowsOffset + strip_row<C>(0, chunk) * kBlockK) / 16,
               tiles_ + (kColumnsOffset + C::kChunkColumns * chunk * kBlockK) / 16);
  }

  OCTILE_DEVICE UnpackedRows unpack_stage() const {
    await_stage();
    const int row = first_row_ + threadIdx.x / 32 % 4 * kStripRows;
    const uint32_t strip = shared_address(stage_tiles<C>(p_, stage_.index)) + C::kTileM * kBlockK +
                           row * C::kBRowBytes;
    const float* words = stage_scales<C>(stage_.index) + row_slot_;
    return unpack_rows(unpacker_, p_.b.scales, strip, shared_address(words));
  }

  OCTILE_DEVICE void add_unpacked(Accumulators<C>& sums, UnpackedRows& rows, UnpackedRows& next,
                                  bool has_next) {
    const int index = stage_.index;
    Product product;
    Mma::start(product, rows.fragments, tiles_);
    advance();
    if (has_next) {
      next = unpack_stage();
#pragma unroll
      for (auto& step : next.fragments) pin(step);
    }
    ProductScales<C> scales = read_scales_last(index, 0);
    scales.upper = rows.scales[0], scales.lower = rows.scales[1];
    finish<0, false>(sums, product, scales, 0, index, true);
  }

  OCTILE_DEVICE void advance() {
    stage_.advance(p_);
    tiles_ = first_tiles_ + stage_.index * (C::kStageBytes / 16);
    own_rows_ = tiles_ + first_row_ * (kBlockK / 16);
    // Compute the next descriptors while WGMMA runs.
    asm volatile("" : "+r"(tiles_), "+r"(own_rows_));
    arrived_ = stage_.is_full();
  }

  // An arrival can overtake earlier reads of the stage, and TMA would then overwrite the scales
  // before they are read. So its address depends on them, through a bit that is always 0.
  OCTILE_DEVICE void release(int index, uint32_t dependency) const {
    __syncwarp();
    arrive_in_cluster_if(first_empty_,
                         first_empty_ + (dependency & first_empty_ & 1) + index * sizeof(uint64_t));
  }

  // Waits for a product of stage `index` and scales it into the chunk's sums. If it `is_last`, the
  // stage is handed back.
  template <int kStillRunning, bool kFirst>
  OCTILE_DEVICE void finish(Accumulators<C>& sums, Product& product, const ProductScales<C>& scales,
                            int chunk, int index, bool is_last) const {
    Mma::template finish<kStillRunning>(product);
    if (is_last && scales.kReadEarly) release(index, scales.dependency());
    scales.template add<kFirst>(sums[chunk], product);
    pin(sums[chunk]);
    if (is_last && !scales.kReadEarly) release(index, scales.dependency());
  }

  // `under(chunk)` runs under each product, before the chunk's sums are touched.
  template <int kActive, bool kFirst = false, class Under>
  OCTILE_DEVICE void add_block(Accumulators<C>& sums, Under under) {
    await_stage();
    const int index = stage_.index;
#pragma unroll
    for (int chunk = 0; chunk < kActive; ++chunk) {
      const bool is_last = chunk + 1 == kActive;
      Product product;
      const auto begin = [&] {
        if constexpr (kScalesFirst && !kFirst) {
          const ProductScales<C> scales = read_scales(index, chunk);
          start(product, chunk), under(chunk);
          return scales;
        } else {
          start(product, chunk), under(chunk);
          return read_scales_last(index, chunk);
        }
      };
      const ProductScales<C> scales = begin();
      if (is_last) advance();
      finish<0, kFirst>(sums, product, scales, chunk, index, is_last);
    }
    if constexpr (kActive == 0) release(index, 0), advance();
  }

  // A tile whose rows end before the warpgroup's last chunk.
  template <int kActive>
  OCTILE_DEVICE void run_short(Accumulators<C>& sums, int rows, int blocks) {
    if constexpr (kActive > 0) {
      if (!is_active(kActive - 1, rows)) return run_short<kActive - 1>(sums, rows, blocks);
    }
    clear(sums);
#pragma unroll 1
    for (; blocks > 0; --blocks) add_block<kActive>(sums, [](int) {});
  }

  // With a second temporary, each product starts before the one before it is scaled. None can run
  // past the last block here: ptxas serializes products that cross the end of a loop.
  template <int kBlocks>
  OCTILE_DEVICE void add_overlapped(Accumulators<C>& sums) {
    Product products[2];
    int indices[2];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int next = i % 2, running = 1 - next;
      await_stage();
      start(products[next], 0);
      indices[next] = stage_.index;
      if (i == 0) {
        advance();
      } else {
        const ProductScales<C> scales = read_scales_last(indices[running], 0);
        advance();
        finish<1, false>(sums, products[running], scales, 0, indices[running], true);
      }
    }
    constexpr int kLast = (kBlocks - 1) % 2;
    finish<0, false>(sums, products[kLast], read_scales_last(indices[kLast], 0), 0, indices[kLast],
                     true);
  }

  static OCTILE_DEVICE void clear(Accumulators<C>& sums) {
#pragma unroll
    for (auto& chunk : sums) {
#pragma unroll
      for (float& sum : chunk) sum = 0;
    }
  }

  const Params& p_;
  const Unpacker<C> unpacker_ = {};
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
