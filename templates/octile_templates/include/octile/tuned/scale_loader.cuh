// The warp that fills the stages with scales, whatever their strides and granularity.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/tuned/pipeline.cuh"

namespace octile::tuned {

template <class C>
OCTILE_DEVICE const Scales& row_scales(const Params& p) {
  return C::kSwapped ? p.b.scales : p.a.scales;
}

// Where a thread finds the scale of row `row` of a tile that starts at `first`.
OCTILE_DEVICE int row_scale_slot(const Scales& scales, int first, int row) {
  return scales.shift ? row & ~7 : (first & 3) + row;
}

// Copies a tile's scales along one side, one K block after another: one for every `step` rows from
// `first`, to slot (row - origin) / kRowsPerSlot. Whole groups of four go in one bulk copy where
// the layout allows it. The rest go word by word, so nothing past the end is read.
template <int kRowsPerSlot>
struct ScaleCopy {
  const Scales& scales;
  const float* source;  // of row 0, in the current K block
  const float* word;    // this lane's first
  int origin, step, end;
  int bulk_bytes = 0;
  int row;  // of `word`
  bool many_words;

  OCTILE_DEVICE ScaleCopy(const Scales& scales, const Work& work, int first, int rows, int step,
                          int origin)
      : scales(scales),
        source(scales.data + work.batch * scales.batch_stride + work.k_begin * scales.k_stride),
        origin(origin),
        step(step),
        end(first + rows) {
    if (kRowsPerSlot == 1 && scales.bulk && origin % 4 == 0 && rows > 0) {
      bulk_bytes = 4 * ((end & ~3) - origin);
      first = larger(first, end & ~3);
    }
    row = first + lane_index() * step;
    word = address_of(row);
    many_words = kRowsPerSlot == 1 && end - first > 32 * step;
  }

  OCTILE_DEVICE const float* address_of(int i) const {
    return source + (i >> scales.shift) * scales.row_stride;
  }

  OCTILE_DEVICE bool has_words() const { return row < end; }

  OCTILE_DEVICE void copy_words(float* slots) const {
    const uint32_t slot =
        shared_address(slots + static_cast<unsigned>(row - origin) / kRowsPerSlot);
    copy_word_if(has_words(), slot, word);
    if (!many_words) return;
#pragma unroll 1
    for (int offset = 32 * step; origin + offset < end; offset += 32 * step) {
      copy_word_if(row + offset < end, slot + 4 * offset, address_of(row + offset));
    }
  }

  OCTILE_DEVICE void copy_bulk(float* slots, uint64_t* barrier) const {
    if (bulk_bytes > 0) cute::SM90_BULK_COPY_G2S::copy(source + origin, barrier, slots, bulk_bytes);
  }

  OCTILE_DEVICE void advance() {
    source += scales.k_stride;
    word += scales.k_stride;
  }
};

template <class C>
OCTILE_DEVICE void run_scale_loader(const Params& p) {
  const Scales& of_rows = row_scales<C>(p);
  const Scales& of_columns = C::kSwapped ? p.a.scales : p.b.scales;
  StageCursor stage;
  QueueCursor queue;
  for (Work work; (work = queue.front()).rows >= 0;) {
    __syncwarp();
    queue.pop(lane_index() == 0);
    const int n_rows = smaller(p.n - work.n, C::kTileN);
    const int first_row = C::kSwapped ? work.n : work.m;
    const int first_column = C::kSwapped ? work.m : work.n;
    ScaleCopy<1> rows(of_rows, work, first_row, C::kSwapped ? n_rows : work.rows,
                      of_rows.shift ? 8 : 1, first_row & ~3);
    ScaleCopy<C::kGranule> columns(of_columns, work, first_column, C::kSwapped ? work.rows : n_rows,
                                   C::kGranule, first_column);
    if (queue.count == 1) wait_for_previous_kernel();
#pragma unroll 1
    for (int left = work.k_end - work.k_begin; left > 0; --left, stage.advance(p)) {
      stage.wait_until_empty();
      float* slots = stage_scales<C>(stage.index);
      rows.copy_words(slots);
      columns.copy_words(slots + C::kRowScales);
      hold_barrier_for_words_if(rows.has_words() || columns.has_words(), stage.full());
      __syncwarp();
      if (cute::elect_one_sync()) {
        rows.copy_bulk(slots, stage.full());
        columns.copy_bulk(slots + C::kRowScales, stage.full());
        Barrier::arrive_and_expect_tx(stage.full(), rows.bulk_bytes + columns.bulk_bytes);
      }
      rows.advance();
      columns.advance();
    }
  }
}

}  // namespace octile::tuned
