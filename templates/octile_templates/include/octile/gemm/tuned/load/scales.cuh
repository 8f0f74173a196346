// The warp that fills the stages with scales, whatever their strides and granularity.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::tuned {

template <class C>
OCTILE_DEVICE const Scales& row_scales(const Params& p) {
  return C::kSwapped ? p.b.scales : p.a.scales;
}

// The slot in a stage of the scale of row `row`, for a tile that starts at row `first`.
OCTILE_DEVICE int row_scale_slot(const Scales& scales, int first, int row) {
  return scales.shift ? row & ~7 : (first & 3) + row;
}

// A scale that a lane copies for each K block: its address, and its slot in a stage.
struct Word {
  const char* source;
  int64_t k_stride;
  int slot;
};

// Copies a tile's scales along its rows or its columns. There is one for every `step` rows from
// `first`, which goes to slot (row - origin) / kRowsPerSlot. Whole groups of four go in one bulk
// copy where the layout allows it. The rest go word by word, so nothing past the end is read.
template <int kRowsPerSlot, int kFirstSlot>
struct ScaleCopier {
  const Scales& scales;
  const char* source;  // the scale of row 0 in the current K block
  int origin, first, step;
  int words, bulk_bytes = 0;

  OCTILE_DEVICE ScaleCopier(const Scales& scales, const Work& work, int begin, int rows, int step,
                            int origin)
      : scales(scales),
        source(scales.data + work.batch * scales.batch_stride + work.k_begin * scales.k_stride),
        origin(origin),
        first(begin),
        step(step) {
    const int end = begin + larger(rows, 0);
    if (kRowsPerSlot == 1 && scales.bulk && origin % 4 == 0 && rows > 0) {
      bulk_bytes = 4 * ((end & ~3) - origin);
      first = larger(begin, end & ~3);
    }
    words = (end - first + step - 1) >> (__ffs(step) - 1);
  }

  template <class C>
  OCTILE_DEVICE Word word(const Params& p, int index) const {
    const int row = first + index * step;
    const int source_row = kFirstSlot > 0 ? b_row<C>(p, row) : row;
    return {source + (source_row >> scales.shift) * scales.row_stride, scales.k_stride,
            kFirstSlot + static_cast<int>(static_cast<unsigned>(row - origin) / kRowsPerSlot)};
  }

  template <class C>
  OCTILE_DEVICE void copy_words(const Params& p, int block, float* slots) const {
#pragma unroll 1
    for (int index = lane_index(); index < words; index += 32) {
      const Word next = word<C>(p, index);
      if (scales.as_words) {
        copy_word(shared_address(slots + next.slot), next.source);
      } else if constexpr (C::kDecodes && kFirstSlot == 0) {
        using Format = typename C::Format;
        const uint32_t bits =
            Format::load_scale_bits(scales, next.source, p.schedule.k - block * kBlockK);
        slots[next.slot] = __uint_as_float(Format::scale_word(scales.type, bits));
      } else {
        slots[next.slot] = load_scale(scales, next.source);
      }
    }
  }

  // Starts the bulk copy, and moves on to the next K block.
  OCTILE_DEVICE void copy_bulk(float* slots, uint64_t* barrier) {
    if (bulk_bytes > 0) {
      if (cute::elect_one_sync()) {
        cute::SM90_BULK_COPY_G2S::copy(source + 4 * int64_t{origin}, barrier, slots + kFirstSlot,
                                       bulk_bytes);
      }
    }
    source += scales.k_stride;
  }
};

// Each lane arrives on a stage's barrier after its cp.async, and one more arrival expects the bulk
// copies' bytes.
constexpr int kScaleArrivals = 32 + 1;

template <class C>
OCTILE_DEVICE void run_scale_loader(const Params& p) {
  const Scales& of_rows = row_scales<C>(p);
  const Scales& of_columns = C::kSwapped ? p.a.scales : p.b.scales;
  const int lane = lane_index();
  StageCursor stage;
  QueueCursor queue;
  for (Work work; (work = queue.front()).rows >= 0;) {
    // The unit scales can't be written sooner, since the scheduler reads the routing from stage 0.
    // Lane 0's first arrival publishes them.
    if (OCTILE_UNLIKELY(p.out.scales_channels) && queue.count == 0) fill_unit_scales<C>(p);
    __syncwarp();
    queue.pop(lane == 0);
    const int n_rows = p.out.scales_channels ? 0 : columns_to_load<C>(p, work);
    const int first_row = C::kSwapped ? work.n : work.m;
    const int first_column = C::kSwapped ? work.m : work.n;
    ScaleCopier<1, 0> rows(of_rows, work, first_row,
                           C::kSwapped   ? n_rows
                           : C::kGathers ? 0
                                         : work.rows,
                           of_rows.shift ? 8 : 1, first_row & ~3);
    ScaleCopier<C::kGranule, C::kRowScales> columns(of_columns, work, first_column,
                                                    C::kSwapped ? work.rows : n_rows, C::kGranule,
                                                    first_column);
    const int words = rows.words + columns.words;
    Word mine = lane < rows.words ? rows.template word<C>(p, lane)
                                  : columns.template word<C>(p, lane - rows.words);
    if (queue.count == 1) {
      if (work.k_begin < work.k_end && lane < words) prefetch_line(mine.source);
      wait_for_previous_kernel();
    }
    if (OCTILE_UNLIKELY(p.out.scales_channels)) prefetch_channel_scales<C>(p, work);
    const auto fill_stages = [&](auto copy_words) {
#pragma unroll 1
      for (int left = work.k_end - work.k_begin; left > 0; --left, stage.advance(p)) {
        stage.wait_until_empty();
        float* slots = stage_scales<C>(stage.index);
        copy_words(work.k_end - left, slots);
        arrive_after_copies(shared_address(stage.full()));
        rows.copy_bulk(slots, stage.full());
        columns.copy_bulk(slots, stage.full());
        arrive_expecting_if(lane == 0, stage.full(), rows.bulk_bytes + columns.bulk_bytes);
      }
    };
    // This loop limits the speed of small tiles, so the usual case of one word a lane has a loop of
    // its own.
    if (words <= 32 && p.a.scales.as_words && (p.b.scales.as_words || p.out.scales_channels)) {
      fill_stages([&](int, float* slots) {
        if (lane < words) copy_word(shared_address(slots + mine.slot), mine.source);
        mine.source += mine.k_stride;
      });
    } else {
      fill_stages([&](int block, float* slots) {
        rows.template copy_words<C>(p, block, slots),
            columns.template copy_words<C>(p, block, slots);
        __syncwarp();  // lane 0's arrival then releases the words that were converted and stored
      });
    }
  }
}

}  // namespace octile::tuned
