// The thread that fills the stages with one operand's tiles.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/tuned/pipeline.cuh"

namespace octile::tuned {

template <class C, bool kIsA>
OCTILE_DEVICE void run_tile_loader(const Params& p) {
  const Operand& operand = kIsA ? p.a : p.b;
  const CUtensorMap& map = kIsA ? p.a_map : p.b_map;
  const Schedule& s = p.schedule;
  const Place place = this_place(p);
  // Two CTAs that need the same tile each load every other box, for both.
  const int sharers = kIsA ? s.cluster_n : s.cluster_m;
  const int first_row = (kIsA ? place.rank_n : place.rank_m) * operand.box_rows;
  const uint16_t receivers =
      kIsA ? (1 | 1 << s.cluster_m) << place.rank_m : 3 << place.rank_n * s.cluster_m;

  StageCursor stage;
  QueueCursor queue;
  for (Work work; (work = queue.front()).rows >= 0;) {
    queue.pop(true);
    const int rows = kIsA ? round_up<unsigned>(work.rows, operand.box_rows) : C::kTileN;
    const int origin = kIsA ? work.m : work.n;
    const int batch = operand.batched ? work.batch : 0;
    if (queue.count == 1 && !operand.constant) {
      // Safe while the previous kernel still writes the data, because all SMs see memory through
      // L2. Tiles that share the data each fetch other blocks: misses on one line queue up.
      const int tiles = kIsA ? s.tiles_n * s.cluster_n : s.tiles_m * s.cluster_m;
      const int end = smaller(work.k_end, work.k_begin + operand.prefetch_blocks);
#pragma unroll 1
      for (int block = work.k_begin + (kIsA ? work.n / C::kTileN : work.m / C::kTileM); block < end;
           block += tiles) {
        for (int row = 0; row < rows; row += operand.box_rows) {
          cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, block * kBlockK, origin + row, batch);
        }
      }
      wait_for_previous_kernel();
    }
    const auto fill_stages = [&](auto copy_boxes) {
#pragma unroll 1
      for (int block = work.k_begin; block < work.k_end; ++block, stage.advance(p)) {
        stage.wait_until_empty();
        copy_boxes(stage_tiles<C>(p, stage.index) + (kIsA ? 0 : C::kTileM * kBlockK),
                   block * kBlockK);
        Barrier::arrive_and_expect_tx(stage.full(), rows * kBlockK);
      }
    };
    const auto copy_box = [&](unsigned char* tile, int k, int row) {
      cute::SM90_TMA_LOAD_3D::copy(&map, stage.full(), operand.cache_hint, tile + row * kBlockK, k,
                                   origin + row, batch);
    };
    if (sharers == 1 && rows == operand.box_rows) {
      fill_stages([&](unsigned char* tile, int k) { copy_box(tile, k, 0); });
      continue;
    }
    fill_stages([&](unsigned char* tile, int k) {
#pragma unroll 1
      for (int row = first_row; row < rows; row += sharers * operand.box_rows) {
        if (sharers == 1) {
          copy_box(tile, k, row);
        } else {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, stage.full(), receivers, operand.cache_hint,
                                                 tile + row * kBlockK, k, origin + row, batch);
        }
      }
    });
  }
  // The CTA must outlive its neighbours' last arrivals on its barriers.
  if (kIsA && sharing_ctas(p) > 1) {
#pragma unroll 1
    for (int i = 0; i < p.stages; ++i, stage.advance(p)) stage.wait_until_empty();
  }
}

}  // namespace octile::tuned
