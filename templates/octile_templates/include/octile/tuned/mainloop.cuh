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
      !C::kScalePerColumn || C::kMathRegisters == 0 ||
      (C::kChunks + 1) * C::kColumns / 2 + C::kColumns / 4 + 28 <= C::kMathRegisters;
  static constexpr int kGroups = C::kColumns / 8;

  float upper, lower;
  float2 groups[kGroups];  // of 8 columns: this thread's two scales, or its two rows' full scales
  const float* columns;

  OCTILE_DEVICE ProductScales(const float* scales, int row_slot)
      : upper(scales[row_slot]), lower(scales[row_slot + 8]), columns(scales + C::kRowScales) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (!C::kScalePerColumn) {
        const float column = columns[8 * group / C::kGranule];
        groups[group] = {upper * column, lower * column};
      } else if constexpr (kReadEarly) {
        groups[group] = read_pair(group);
      }
    }
  }

  OCTILE_DEVICE float2 read_pair(int group) const {
    return *reinterpret_cast<const float2*>(columns + 8 * group + lane_index() % 4 * 2);
  }

  template <bool kFirst>
  OCTILE_DEVICE void add(float* sums, const float* product) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 pair = kReadEarly ? groups[group] : read_pair(group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = C::kScalePerColumn ? (i < 2 ? upper : lower) * (i % 2 ? pair.y : pair.x)
                                               : (i < 2 ? pair.x : pair.y);
        sums[4 * group + i] = fmaf(scale, product[4 * group + i], kFirst ? 0 : sums[4 * group + i]);
      }
    }
  }
};

// Whether the warpgroup's chunk holds any of a tile's valid rows.
template <class C>
OCTILE_DEVICE bool is_active(int warp, int chunk, int rows) {
  return (C::kSwapped ? 0 : strip_row<C>(warp / 4 * 4, chunk)) < rows;
}

// Sums `blocks` stages, at least one, in the warpgroup's first kActive chunks. If that is all of
// them, the previous tile is written under the products.
template <class C, int kActive, class Previous>
OCTILE_DEVICE void accumulate(const Params& p, Accumulators<C>& sums, StageCursor& stage, int warp,
                              int row_slot, int blocks, Previous& previous) {
  constexpr int kRowsOffset = C::kSwapped ? C::kTileM * kBlockK : 0;
  constexpr int kColumnsOffset = C::kSwapped ? 0 : C::kTileM * kBlockK;
  constexpr int kStagePitch = C::kStageBytes / 16;
  // Descriptors take an address within this CTA, without its rank in the cluster.
  const uint32_t first_tiles = shared_address(stage_tiles<C>(p, 0)) % (1 << 18) / 16;
  const StageReleaser release(p);
  // Both are found a block ahead, which shortens the pause between one block's products and the
  // next's.
  uint32_t tiles = first_tiles + stage.index * kStagePitch;
  bool arrived = false;

  const auto add_block = [&](auto is_first) {
    if (!arrived) stage.wait_until_full();
    const StageCursor current = stage;
    stage.advance(p);
#pragma unroll
    for (int chunk = 0; chunk < kActive; ++chunk) {
      const bool last = chunk + 1 == kActive;
      const int row = strip_row<C>(warp / 4 * 4, chunk);
      float product[Wgmma<C>::kValues];
      Wgmma<C>::start(product, tiles + (kRowsOffset + row * kBlockK) / 16,
                      tiles + kColumnsOffset / 16);
      if constexpr (kActive == C::kChunks) {
        if constexpr (is_first.value) previous.stage(p, sums, chunk);
        if (last) previous.send(p, blocks - 2);
      }
      const ProductScales<C> scales(stage_scales<C>(current.index),
                                    row_slot + strip_row<C>(0, chunk));
      if (last) {
        tiles = stage.index == 0 ? first_tiles : tiles + kStagePitch;
        arrived = stage.is_full();
      }
      Wgmma<C>::finish(product);
      if (last && scales.kReadEarly) release(current);
      scales.template add<is_first.value>(sums[chunk], product);
      pin(sums[chunk]);
      if (last && !scales.kReadEarly) release(current);
    }
  };
  add_block(std::true_type());
#pragma unroll 1
  while (--blocks > 0) add_block(std::false_type());
}

// Runs the loop for as many of the warpgroup's chunks as hold valid rows. The other sums are zero.
template <class C, int kActive = C::kChunks, class Previous>
OCTILE_DEVICE void run_mainloop(const Params& p, Accumulators<C>& sums, StageCursor& stage,
                                int warp, int rows, int row_slot, int blocks, Previous& previous) {
  if constexpr (kActive == 0) {
    const StageReleaser release(p);
#pragma unroll 1
    for (; blocks > 0; --blocks, stage.advance(p)) {
      stage.wait_until_full();
      release(stage);
    }
  } else if (blocks > 0 && is_active<C>(warp, kActive - 1, rows)) {
    accumulate<C, kActive>(p, sums, stage, warp, row_slot, blocks, previous);
  } else {
    return run_mainloop<C, kActive - 1>(p, sums, stage, warp, rows, row_slot, blocks, previous);
  }
#pragma unroll
  for (int chunk = kActive; chunk < C::kChunks; ++chunk) {
#pragma unroll
    for (float& sum : sums[chunk]) sum = 0;
  }
}

}  // namespace octile::tuned
