// The thread that fills the stages with one operand's tiles, and the prefetch that runs before it.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::tuned {

// Prefetches the first wave's rows into L2. The math threads of all clusters share the job, and
// under split-K each takes its own CTA's part of K.
template <class C, int kRowBytes>
OCTILE_DEVICE void prefetch_rows(const Params& p, const L2Prefetch& rows) {
  constexpr int kThreads = 32 * C::kMathWarps;
  const Place place = this_place(p);
  const Schedule& s = p.schedule;
  const char* first = rows.data + first_block(s, place.rank_k) * kRowBytes;
  const int sharers = sharing_ctas(p), cta = sharers > 1 ? blockIdx.x : place.cluster;
#pragma unroll 1
  for (unsigned piece = cta * kThreads + threadIdx.x; piece < rows.pieces;
       piece += s.clusters * sharers * kThreads) {
    const unsigned row = piece >> rows.shift;
    prefetch_line(first + row * rows.row_stride +
                  (piece - (row << rows.shift)) * L2Prefetch::kPieceBytes);
  }
}

template <class C, bool kIsA>
OCTILE_DEVICE void run_tile_loader(const Params& p, const OperandMaps& maps) {
  constexpr int kRowBytes = kIsA ? kBlockK : C::kBRowBytes;
  const Operand& operand = kIsA ? p.a : p.b;
  const Schedule& s = p.schedule;
  const Place place = this_place(p);
  // Two CTAs that need the same tile each load every other box, for both.
  const int sharers = kIsA ? s.cluster_n : s.cluster_m;
  const int rank = kIsA ? place.rank_n : place.rank_m;
  const uint16_t receivers =
      kIsA ? (1 | 1 << s.cluster_m) << place.rank_m : 3 << place.rank_n * s.cluster_m;

  StageCursor stage;
  QueueCursor queue;
  int held_origin = -1, held_batch = 0, held_stages = 0;
  for (Work work; (work = queue.front()).rows >= 0;) {
    queue.pop(true);
    const int valid = kIsA ? work.rows : columns_to_load<C>(p, work);
    const bool at_edge = valid > 0 && valid == operand.edge_rows;
    const CUtensorMap& map = at_edge ? maps.edge : maps.whole;
    const Divisor& box = operand.box_rows;
    const int box_rows = at_edge ? valid : box.value;
    const int rows = at_edge ? valid : box.divide(valid + box.value - 1) * box.value;
    if (at_edge) cute::prefetch_tma_descriptor(&map);
    const int origin = kIsA ? work.m : work.n;
    const int batch = operand.batched ? work.batch : 0;
    if (queue.count == 1 && !operand.constant) wait_for_previous_kernel();
    if (s.stationary_stages > 0) {
      if (origin != held_origin || batch != held_batch) held_stages = 0;
      held_origin = origin, held_batch = batch;
      if (held_stages == s.stationary_stages) {
#pragma unroll 1
        for (int block = 0; block < s.k_blocks; ++block, stage.advance(p)) {
          stage.wait_until_empty();
          Barrier::arrive(stage.full());
        }
        continue;
      }
      held_stages += s.k_blocks;
    }
    const auto fill_stages = [&](auto copy_boxes) {
#pragma unroll 1
      for (int block = work.k_begin; block < work.k_end; ++block, stage.advance(p)) {
        stage.wait_until_empty();
        copy_boxes(stage_tiles<C>(p, stage.index) + (kIsA ? 0 : C::kTileM * kBlockK),
                   block * kRowBytes);
        Barrier::arrive_and_expect_tx(stage.full(), rows * kRowBytes);
      }
      if (!kIsA && s.draws_late) Barrier::arrive(&control().tile_loaded);
    };
    const auto source_row = [&](int row) {
      return kIsA ? origin + row : b_row<C>(p, origin + row);
    };
    const auto copy_box = [&](unsigned char* tile, int k, int row) {
      cute::SM90_TMA_LOAD_3D::copy(&map, stage.full(), operand.cache_hint, tile + row * kRowBytes,
                                   k, source_row(row), batch);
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
                                                 tile + row * kRowBytes, k, source_row(row), batch);
        }
      }
    });
  }
  if (kIsA) await_neighbours(p, stage);
}

// The loader policy that fetches consecutive rows of a by TMA. The scale loader brings their
// scales.
template <class C>
struct TmaLoader {
  static constexpr int kWarps = 1, kArrivals = 1;

  static OCTILE_DEVICE bool has_role(int role) { return role == kALoader; }

  static OCTILE_DEVICE void run(const Params& p, const Maps& maps, const Fusion&) {
    if (cute::elect_one_sync()) run_tile_loader<C, true>(p, maps.a);
  }
};

}  // namespace octile::tuned
