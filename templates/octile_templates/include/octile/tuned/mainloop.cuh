// The K loop of a math warpgroup: multiply a block into a temporary, then scale it into the sums.
//
// Every instance computes sum = fma(scale_a * scale_b, product, sum) block by block, so all of them
// give the same bits unless K is split.
#pragma once

#include "octile/tuned/pipeline.cuh"
#include "octile/tuned/wgmma.cuh"

namespace octile::tuned {

// The first row, within the tile, of a warp's 16-row strip of a chunk. Warpgroups take chunks in
// turn, so that a short tile still spreads over all of them.
template <class C>
OCTILE_DEVICE int strip_row(int warp, int chunk) {
  return kStripRows * warp + 64 * C::kWarpgroups * chunk;
}

// Hands a stage back to the loaders of every CTA that fills it.
struct StageReleaser {
  bool signals;
  int rank;

  OCTILE_DEVICE explicit StageReleaser(const Params& p)
      : signals(lane_index() < sharing_ctas(p)), rank(this_place(p).rank_k + lane_index()) {}

  OCTILE_DEVICE void operator()(const StageCursor& stage) const {
    __syncwarp();
    Barrier::arrive(stage.empty(), rank, signals);
  }
};

// The scales that a thread needs for one product.
template <class C>
struct ProductScales {
  // Column scales are read under the running WGMMA if there are registers to hold them.
  static constexpr bool kReadEarly =
      !C::kScalePerColumn || C::kRowChunks * C::kColumns / 2 +
                                     C::kChunkColumns * (2 * C::kTemporaries + 1) / 4 +
                                     (C::kRowsInRegisters ? 16 : 0) <=
                                 (C::kMathRegisters ? C::kMathRegisters - 28 : 256);
  static constexpr int kGroups = C::kChunkColumns / 8;

  float upper, lower;
  float all[4 * kGroups];
  float2 groups[kGroups];  // of 8 columns: this thread's two scales, or its two rows' full scales
  const float* columns;

  OCTILE_DEVICE float2 read_pair(int group) const {
    return *reinterpret_cast<const float2*>(columns + 8 * group + lane_index() % 4 * 2);
  }

  OCTILE_DEVICE void read(const float* scales, int row_slot, int first_column) {
    upper = scales[row_slot];
    lower = scales[row_slot + 8];
    columns = scales + C::kRowScales + (C::kScalePerColumn ? first_column : 0);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (!C::kScalePerColumn) {
        const float column = columns[(first_column + 8 * group) / C::kGranule];
        groups[group] = {upper * column, lower * column};
      } else if constexpr (kReadEarly) {
        groups[group] = read_pair(group);
        if constexpr (C::kDev & 16) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            all[4 * group + i] =
                (i < 2 ? upper : lower) * (i % 2 ? groups[group].y : groups[group].x);
            cute::warpgroup_fence_operand(all[4 * group + i]);
          }
        }
      }
    }
  }

  OCTILE_DEVICE void add(float* sums, const float* product) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 pair = kReadEarly ? groups[group] : read_pair(group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = (C::kDev & 16) ? all[4 * group + i]
                            : C::kScalePerColumn
                                ? (i < 2 ? upper : lower) * (i % 2 ? pair.y : pair.x)
                                : (i < 2 ? pair.x : pair.y);
        sums[4 * group + i] = fmaf(scale, product[4 * group + i], sums[4 * group + i]);
      }
    }
  }
};

// Adds `blocks` stages into the warpgroup's first kChunks row chunks.
template <class C, int kChunks, class Idle>
OCTILE_DEVICE void accumulate(const Params& p, Accumulators<C>& sums, StageCursor& stage, int warp,
                              int row_slot, int blocks, Idle idle) {
  using Mma = Wgmma<C>;
  constexpr int kProducts = kChunks * C::kColumnChunks;
  constexpr int kRowsOffset = C::kSwapped ? C::kTileM * kBlockK : 0;
  constexpr int kColumnsOffset = C::kSwapped ? 0 : C::kTileM * kBlockK;
  // Descriptors take an address within this CTA, without its rank in the cluster.
  const uint32_t first_tiles = shared_address(stage_tiles<C>(p, 0)) % (1 << 18) / 16;
  const StageReleaser release(p);
  const int lane = lane_index();
  const int fragment_offset =
      kRowsOffset + (strip_row<C>(warp, 0) + lane % 16) * kBlockK + (lane / 16 ^ lane % 8) * 16;

  constexpr int kUnroll = kChunks == C::kRowChunks ? C::kUnroll : 1;
  bool ready = false;
#pragma unroll kUnroll
  for (StageCursor next = stage; blocks > 0; --blocks, stage = next) {
    if (!ready) stage.wait_until_full();
    next.advance(p);
    if constexpr (kProducts == 0) release(stage);
    const uint32_t tiles = first_tiles + stage.index * (C::kStageBytes / 16);
    typename Mma::Fragments fragments;
    if constexpr (C::kRowsInRegisters && kProducts > 0) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        load_matrices(fragments[step], shared_address(stage_tiles<C>(p, stage.index)) +
                                           (fragment_offset ^ step * kStepK));
      }
    }
    float products[C::kTemporaries][Mma::kValues];
    const auto start = [&](int i) {
      const int row = strip_row<C>(warp / 4 * 4, i / C::kColumnChunks);
      const int column = i % C::kColumnChunks * C::kChunkColumns;
      Mma::start(products[i % C::kTemporaries], tiles + (kRowsOffset + row * kBlockK) / 16,
                 fragments, tiles + (kColumnsOffset + column * kBlockK) / 16);
    };
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const bool overlaps = C::kTemporaries > 1 && i + 1 < kProducts;
      if (i == 0 || C::kTemporaries == 1) start(i);
      if (overlaps) start(i + 1);
      const int chunk = i / C::kColumnChunks, column = i % C::kColumnChunks * C::kChunkColumns;
      ProductScales<C> scales;
      scales.read(stage_scales<C>(stage.index), row_slot + strip_row<C>(0, chunk), column);
      float (&product)[Mma::kValues] = products[i % C::kTemporaries];
      if (i == 0) idle(blocks);
      if ((C::kDev & 1) && i + 1 == kProducts) ready = next.is_full();
      overlaps ? Mma::template finish<1>(product) : Mma::template finish<0>(product);
      if (i + 1 == kProducts && scales.kReadEarly) release(stage);
      if ((C::kDev & 2) && i + 1 == kProducts) ready = next.is_full();
      if constexpr (C::kDev & 4) {
        sums[chunk][column / 2] += product[0] * scales.groups[0].x;
      } else
        scales.add(sums[chunk] + column / 2, product);
      if (i + 1 == kProducts && !scales.kReadEarly) release(stage);
    }
  }
}

// Runs the loop for as many of the warpgroup's chunks as hold valid rows.
template <class C, int kChunks = C::kRowChunks, class Idle>
OCTILE_DEVICE void run_mainloop(const Params& p, Accumulators<C>& sums, StageCursor& stage,
                                int warp, int rows, int row_slot, int blocks, Idle idle) {
  if constexpr (kChunks > 0 && !C::kSwapped) {
    if (rows <= strip_row<C>(warp / 4 * 4, kChunks - 1)) {
      return run_mainloop<C, kChunks - 1>(p, sums, stage, warp, rows, row_slot, blocks, idle);
    }
  }
  accumulate<C, kChunks>(p, sums, stage, warp, row_slot, blocks, idle);
}

}  // namespace octile::tuned
