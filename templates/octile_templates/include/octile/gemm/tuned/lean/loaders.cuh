// A lean kernel's loaders. They work out their own tiles, so they don't wait for the scheduler.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/tuned/lean/params.hpp"
#include "octile/gemm/tuned/pipeline.cuh"
#include "octile/gemm/tuned/schedule/dense.hpp"

namespace octile::tuned::lean {

// Calls `take(work, is_first)` for each of the CTA's tiles.
template <class Take>
OCTILE_DEVICE void walk_tiles(const Params& p, Work work, Take&& take) {
  const Place place = this_place(p);
  for (int tile = place.cluster;;) {
    take(work, tile == place.cluster);
    if ((tile += p.schedule.clusters) >= p.schedule.whole_tiles) return;
    const Work next = dense_tile(p.schedule, place, tile);
    work.m = next.m, work.n = next.n, work.rows = next.rows;
  }
}

// Two CTAs that need the same tile each load half of it for both, but a short tile is one box.
template <class C, bool kIsA>
OCTILE_DEVICE void run_tile_loader(const Params& p, const OperandMaps& maps, const Work& first) {
  constexpr int kTileRows = kIsA ? C::kTileM : C::kTileN;
  const Operand& operand = kIsA ? p.a : p.b;
  const Schedule& s = p.schedule;
  const Place place = this_place(p);
  const bool multicasts = (kIsA ? s.cluster_n : s.cluster_m) > 1;
  const int rank = kIsA ? place.rank_n : place.rank_m;
  const uint16_t receivers =
      kIsA ? (1 | 1 << s.cluster_m) << place.rank_m : 3 << place.rank_n * s.cluster_m;
  if (!operand.constant) wait_for_previous_kernel();
  StageCursor stage;
  walk_tiles(p, first, [&](const Work& work, bool) {
    const int rows = kIsA ? work.rows : columns_to_load<C>(p, work);
    const CUtensorMap* map = rows == operand.edge_rows ? &maps.edge : &maps.whole;
    const int row = multicasts ? rank * (kTileRows / 2) : 0;
    const int source_row = (kIsA ? work.m : work.n) + row;
    const bool loads = row == 0 ? rows > 0 : rows == kTileRows;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, stage.advance(p)) {
      unsigned char* box =
          stage_tiles<C>(p, stage.index) + ((kIsA ? 0 : C::kTileM) + row) * kBlockK;
      stage.wait_until_empty();
      if (loads && multicasts) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, stage.full(), receivers, operand.cache_hint,
                                               box, block * kBlockK, source_row, 0);
      } else if (loads) {
        cute::SM90_TMA_LOAD_3D::copy(map, stage.full(), operand.cache_hint, box, block * kBlockK,
                                     source_row, 0);
      }
      Barrier::arrive_and_expect_tx(stage.full(), rows * kBlockK);
    }
  });
  if (kIsA) await_neighbours(p, stage);
}

// Copies a scale for each of a tile's `rows` from `first`. `from` is that of row `first` + lane.
template <int kTileRows>
OCTILE_DEVICE void copy_row_scales(const Scales& scales, const char* from, int first, int rows,
                                   const float* slots) {
#pragma unroll
  for (int row = 0; row < kTileRows; row += 32) {
    // Where rows share scales, `first` is a multiple of 32, so all lanes move on alike.
    const int further = ((first + row) >> scales.shift) - (first >> scales.shift);
    copy_word_if(row + lane_index() < rows, shared_address(slots + row + lane_index()),
                 from + further * scales.row_stride);
  }
}

constexpr int kScaleArrivals = 32;  // each lane arrives after its copies

template <class C>
OCTILE_DEVICE void run_scale_loader(const Params& p, const Work& first) {
  constexpr int kRowsOfB = C::kSwapped ? 8 : C::kGranule;  // rows of b that share a slot
  static_assert(kRowsOfB == 1 || C::kTileN <= 32 * kRowsOfB, "a lane copies one of b's at most");
  static_assert(kRowsOfB > 1 || C::kTileN % 32 == 0);
  const Scales &a = p.a.scales, &b = p.b.scales;
  const int lane = lane_index();
  StageCursor stage;
  walk_tiles(p, first, [&](const Work& work, bool is_first) {
    const int rows_of_b = p.out.scales_channels ? 0 : columns_to_load<C>(p, work);
    const bool copies_b = lane * kRowsOfB < rows_of_b;
    const char* from_a = a.of_row(0, work.m + lane) + work.k_begin * a.k_stride;
    const char* from_b = b.of_row(0, work.n + lane * kRowsOfB) + work.k_begin * b.k_stride;
    if (is_first) {
      if (copies_b && work.k_begin < work.k_end) prefetch_line(from_b);
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int left = work.k_end - work.k_begin; left > 0; --left, stage.advance(p)) {
      const float *of_rows = stage_scales<C>(stage.index), *of_columns = of_rows + C::kRowScales;
      stage.wait_until_empty();
      if constexpr (kRowsOfB == 1) {
        copy_row_scales<C::kTileN>(b, from_b, work.n, rows_of_b, of_columns);
      } else {
        copy_word_if(copies_b, shared_address(C::kSwapped ? of_rows + 8 * lane : of_columns + lane),
                     from_b);
      }
      copy_row_scales<C::kTileM>(a, from_a, work.m, work.rows, C::kSwapped ? of_columns : of_rows);
      arrive_after_copies(shared_address(stage.full()));
      from_a += a.k_stride, from_b += b.k_stride;
    }
  });
}

}  // namespace octile::tuned::lean
