// The compile-time shape of a tuned kernel.
#pragma once

#include <numeric>

#include "octile/gemm/tuned/params.hpp"

namespace octile::tuned {

// "Rows" and "columns" are WGMMA's. They are M and N, or N and M if the operands are swapped, which
// lets a few tokens take the narrow side. Each math warpgroup owns kChunks products of 64 x
// kColumns.
//
// `Spec` is a struct of named constants that the generator emits (stubs/tuned.cu.j2).
template <class Spec>
struct Config : Spec {
  using Spec::kChunks, Spec::kColumns, Spec::kWarpgroups;
  using Spec::kGated, Spec::kGathers, Spec::kScalePerColumn, Spec::kSwapped;
  using Spec::kOverlaps;  // a second product runs while the first is scaled

  static constexpr bool kLean = false;  // see lean/kernel.cuh

  // Chunks lie one below the other, or side by side in a gated tile: the gate's columns, then up's.
  static constexpr int kChunkRows = kGated ? 0 : 64 * kWarpgroups;
  static constexpr int kChunkColumns = kGated ? kColumns : 0;
  static constexpr int kRows = 64 * kWarpgroups + kChunkRows * (kChunks - 1);
  static constexpr int kAllColumns = kColumns + kChunkColumns * (kChunks - 1);
  static constexpr int kMathWarps = 4 * kWarpgroups;
  static constexpr int kLoadWarpgroups = 1 + kGathers;
  static constexpr int kThreads = 128 * (kWarpgroups + kLoadWarpgroups);
  static constexpr bool kUnpacks = Spec::kScaleInterval == kMxBlock;  // b passes through registers
  static constexpr Format kFormat = !kUnpacks ? kFp8 : Spec::kElementBits == 4 ? kMxfp4 : kMxfp8;
  static constexpr int kBRowBytes = kBlockK * Spec::kElementBits / 8;
  static constexpr int kStageBytes = Spec::kTileM * kBlockK + Spec::kTileN * kBRowBytes;

  // Split-K stages a whole tile in float32, which leaves a larger one too few stages.
  static constexpr bool kCanSplit = !kGated && kRows * kColumns <= 128 * 128;

  // A tile may straddle scale blocks, but a granule of columns never does.
  static constexpr int kGranule = kScalePerColumn ? 1
                                  : kGated        ? kGatedGranule
                                                  : std::gcd(kColumns, 128);
  static constexpr int kRowScales = kRows + 4;  // a bulk copy starts up to 3 rows early
  static constexpr int kColumnScales = round_up(kAllColumns / kGranule, 4);
  static constexpr int kScaleBytes = 4 * (kRowScales + kColumnScales);

  static constexpr int kStoreRowBytes = 2 * std::gcd(kColumns, 64);
  static constexpr int kSlotBytes = kStripRows * kStoreRowBytes;

  static_assert(kColumns % 8 == 0 && kColumns <= 256 && kRows <= 256);
  static_assert(!kOverlaps || kChunks == 1);
  static_assert(kSwapped ? kScalePerColumn : kColumns % 16 == 0);
  static_assert(Spec::kTileM == (kSwapped ? kColumns : kRows));
  static_assert(Spec::kTileN == (kSwapped ? kRows : kAllColumns));
  static_assert(!kGated || (kChunks == 2 && kColumns == 128), "a chunk is one block of the cast");
  static_assert(!kUnpacks || (kSwapped && !kOverlaps), "only WGMMA's rows can come from registers");
  static_assert(!kUnpacks || kChunks == 1);
  static_assert(kUnpacks || (Spec::kElementBits == 8 && Spec::kScaleInterval == kBlockK));
  static_assert(!(kGated || kGathers) || !kScalePerColumn);
  static_assert(128 * Spec::kCtasPerSm *
                        (kWarpgroups * Spec::kMathRegisters +
                         kLoadWarpgroups * Spec::kLoadRegisters) <=
                    65536,
                "the warpgroups ask for more registers than an SM has");
};

// The first row, within the tile, of a warp's 16-row strip of a chunk. Warpgroups take chunks in
// turn, so that a short tile still spreads over all of them.
template <class C>
OCTILE_DEVICE int strip_row(int warp, int chunk) {
  return kStripRows * warp + C::kChunkRows * chunk;
}

// The row of b that a column stands for. In a gated problem each 256 columns are 128 of the gate
// and the matching 128 of up. A granule past `inner` repeats the last one, so it changes no
// maximum.
template <class C>
OCTILE_DEVICE int b_row(const Params& p, int column) {
  if constexpr (!C::kGated) return column;
  const int inner = p.n / 2, granule = column % 128 / kGatedGranule * kGatedGranule;
  const int first = smaller(column / 256 * 128 + granule, inner - kGatedGranule);
  return column / 128 % 2 * inner + first + column % kGatedGranule;
}

template <class C>
OCTILE_DEVICE int columns_to_load(const Params& p, const Work& work) {
  if constexpr (C::kGated) return work.n < p.n ? C::kTileN : 0;
  return clamp(p.n - work.n, 0, C::kTileN);
}

// A thread's sums. Each 8 columns hold 4 values: 2 columns of one row, then of the row 8 below.
template <class C>
using Accumulators = float[C::kChunks][C::kColumns / 2];

}  // namespace octile::tuned
