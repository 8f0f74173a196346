// The compile-time shape of a tuned kernel.
#pragma once

#include <numeric>

#include "octile/gemm/tuned/params.hpp"

namespace octile::tuned {

// "Rows" and "columns" are those of WGMMA's result. They are M and N, or N and M if the operands
// are swapped, which puts a few tokens on the narrow side. Each math warpgroup owns kChunks chunks
// of 64 x kColumns.
//
// `Spec` is a struct of named constants and policies that the generator emits (stubs/tuned.cu.j2).
template <class Spec>
struct Config : Spec {
  using Spec::kChunks, Spec::kColumns, Spec::kWarpgroups;
  using Spec::kGathers, Spec::kParts, Spec::kScalePerColumn, Spec::kSwapped;
  using Spec::kOverlaps;  // a second WGMMA runs while the first result is scaled

  static constexpr bool kLean = false;  // see lean/kernel.cuh

  // An epilogue may need several parts of b at once, such as the gate and up. Each part is then a
  // chunk, and the chunks lie side by side. Otherwise they lie one below the other.
  static constexpr int kChunkRows = kParts > 1 ? 0 : 64 * kWarpgroups;
  static constexpr int kChunkColumns = kParts > 1 ? kColumns : 0;
  static constexpr int kRows = 64 * kWarpgroups + kChunkRows * (kChunks - 1);
  static constexpr int kAllColumns = kColumns + kChunkColumns * (kChunks - 1);
  static constexpr int kMathWarps = 4 * kWarpgroups;
  static constexpr int kLoadWarpgroups = 1 + kGathers;
  static constexpr int kThreads = 128 * (kWarpgroups + kLoadWarpgroups);
  static constexpr bool kDecodes = Spec::Format::kDecodes;  // b passes through registers
  static constexpr int kBRowBytes = kBlockK * Spec::Format::kElementBits / 8;
  static constexpr int kStageBytes = Spec::kTileM * kBlockK + Spec::kTileN * kBRowBytes;

  // Split-K stages a whole tile in float32, which leaves a larger one too few stages.
  static constexpr bool kCanSplit = !Spec::kActivates && kRows * kColumns <= 128 * 128;

  // A granule is the columns that get one scale in a stage. A tile may straddle b's scale blocks,
  // but a granule never does.
  static constexpr int kGranule = kScalePerColumn ? 1
                                  : kParts > 1    ? Spec::kPartMultiple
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
  static_assert(kParts == 1 || kChunks == kParts);
  static_assert(!Spec::kActivates || kColumns == 128, "a chunk is one block of the cast");
  static_assert(!kDecodes || (kSwapped && !kOverlaps), "only WGMMA's rows can come from registers");
  static_assert(!kDecodes || kChunks == 1);
  static_assert(!(kParts > 1 || kGathers) || !kScalePerColumn);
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

// The row of b that a tile's column stands for. If b has several parts, a tile holds the same rows
// of each. A granule past a part's end repeats the last one, so it changes no block's maximum.
template <class C>
OCTILE_DEVICE int b_row(const Params& p, int column) {
  if constexpr (C::kParts == 1) return column;
  const int part_rows = p.n / C::kParts;
  const int granule = column % C::kColumns / C::kGranule * C::kGranule;
  const int first = smaller(column / C::kTileN * C::kColumns + granule, part_rows - C::kGranule);
  return column / C::kColumns % C::kParts * part_rows + first + column % C::kGranule;
}

template <class C>
OCTILE_DEVICE int columns_to_load(const Params& p, const Work& work) {
  if constexpr (C::kParts > 1) return work.n < p.n ? C::kTileN : 0;
  return clamp(p.n - work.n, 0, C::kTileN);
}

// A thread's accumulators. Each 8 columns hold 4 values: 2 columns of one row, then the same 2 of
// the row 8 below.
template <class C>
using Accumulators = float[C::kChunks][C::kColumns / 2];

}  // namespace octile::tuned
