// The thread that fills the stages with one operand's tiles.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/tuned/pipeline.cuh"

namespace octile::tuned {

template <class C, bool kIsA>
OCTILE_DEVICE void run_tile_loader(const Params& p) {
  const Operand& operand = kIsA ? p.a : p.b;
  const Maps& maps = kIsA ? p.a_maps : p.b_maps;
  const Schedule& s = p.schedule;
  const Place place = this_place(p);
  // Two CTAs that need the same tile each load every other box, for both.
  const int sharers = kIsA ? s.cluster_n : s.cluster_m;
  const int rank = kIsA ? place.rank_n : place.rank_m;
  const uint16_t receivers =
      kIsA ? (1 | 1 << s.cluster_m) << place.rank_m : 3 << place.rank_n * s.cluster_m;

  StageCursor stage;
  QueueCursor queue;
  for (Work work; (work = queue.front()).rows >= 0;) {
    queue.pop(true);
    const int valid = kIsA ? work.rows : clamp(p.n - work.n, 0, C::kTileN);
    const bool at_edge = valid > 0 && valid == operand.edge_rows;
    const CUtensorMap& map = at_edge ? maps.edge : maps.whole;
    const int box_rows = at_edge ? valid : operand.box_rows;
    const int rows = round_up<unsigned>(valid, box_rows);
    if (at_edge) cute::prefetch_tma_descriptor(&map);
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
        for (int row = 0; row < rows; row += box_rows) {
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
    if (sharers == 1 && rows == box_rows) {
      fill_stages([&](unsigned char* tile, int k) { copy_box(tile, k, 0); });
      continue;
    }
    fill_stages([&](unsigned char* tile, int k) {
#pragma unroll 1
      for (int row = rank * box_rows; row < rows; row += sharers * box_rows) {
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
