// The compile-time shape of a tuned kernel.
#pragma once

#include <numeric>

#include "octile/tuned/params.hpp"

namespace octile::tuned {

// "Rows" and "columns" are WGMMA's. They are M and N, or N and M if the operands are swapped, which
// lets a few tokens take the narrow side. Each math warpgroup owns Chunks products of 64 x Columns.
template <int Warpgroups, int Chunks, int Columns, bool Swapped, bool ScalePerColumn, bool E5m2,
          int Resident, int MathRegisters, int LoadRegisters, bool Overlaps>
struct Config {
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr int kChunks = Chunks;
  static constexpr int kColumns = Columns;
  static constexpr bool kSwapped = Swapped;
  static constexpr bool kScalePerColumn = ScalePerColumn;
  static constexpr bool kE5m2 = E5m2;
  static constexpr int kResident = Resident;
  static constexpr int kMathRegisters = MathRegisters;  // 0 keeps the even split of the launch
  static constexpr int kLoadRegisters = LoadRegisters;
  static constexpr bool kOverlaps = Overlaps;  // a second product runs while the first is scaled

  static constexpr int kRows = 64 * Warpgroups * Chunks;
  static constexpr int kTileM = Swapped ? kColumns : kRows;
  static constexpr int kTileN = Swapped ? kRows : kColumns;
  static constexpr int kMathWarps = 4 * Warpgroups;
  static constexpr int kThreads = 128 * (Warpgroups + 1);
  static constexpr int kStageBytes = (kRows + kColumns) * kBlockK;

  // Split-K stages a whole tile in float32, which leaves a larger one too few stages.
  static constexpr bool kCanSplit = kRows * kColumns <= 128 * 128;

  // A tile may straddle scale blocks, but a granule of columns never does.
  static constexpr int kGranule = ScalePerColumn ? 1 : std::gcd(kColumns, 128);
  static constexpr int kRowScales = kRows + 4;  // a bulk copy starts up to 3 rows early
  static constexpr int kColumnScales = round_up(kColumns / kGranule, 4);
  static constexpr int kScaleBytes = 4 * (kRowScales + kColumnScales);

  static constexpr int kStoreRowBytes = 2 * std::gcd(kColumns, 64);
  static constexpr int kSlotBytes = kStripRows * kStoreRowBytes;

  static_assert(kColumns % 8 == 0 && kColumns <= 256 && kRows <= 256);
  static_assert(!Overlaps || Chunks == 1);
  static_assert(Swapped ? ScalePerColumn : kColumns % 16 == 0);
};

// The first row, within the tile, of a warp's 16-row strip of a chunk. Warpgroups take chunks in
// turn, so that a short tile still spreads over all of them.
template <class C>
OCTILE_DEVICE int strip_row(int warp, int chunk) {
  return kStripRows * warp + 64 * C::kWarpgroups * chunk;
}

// A thread's sums. Each 8 columns hold 4 values: 2 columns of one row, then of the row 8 below.
template <class C>
using Accumulators = float[C::kChunks][C::kColumns / 2];

}  // namespace octile::tuned
