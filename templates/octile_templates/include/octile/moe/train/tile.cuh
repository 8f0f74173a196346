// A tile of sorted rows in shared memory, and its casts along both dimensions.
#pragma once

#include "octile/cast/numerics.cuh"
#include "octile/cast/tile.cuh"
#include "octile/moe/train/params.hpp"

namespace octile::train {

constexpr int kRun = 16;

template <class T, int kThreads>
using Tile = cast::Tile<T, kRun, kTile, kTile, kThreads>;

struct Corner {
  uint32_t row, column;

  OCTILE_DEVICE explicit Corner(const SortedChoices& sorted) : row(blockIdx.x) {
    column = sorted.column_tiles.take(row) * kTile;
    row *= kTile;
  }
};

// Returns -1 for a padding row.
OCTILE_DEVICE int choice_of(const SortedChoices& sorted, uint32_t row) {
  const uint64_t choice = sorted.row_choices[row];
  return choice < uint64_t(sorted.choices) ? int(choice) : -1;
}

// Writes the tile, or its transpose, at (first_line, first_position) of a [lines, length] operand.
template <bool kTransposed, class AnyTile>
OCTILE_DEVICE void write_cast(const AnyTile& tile, void* data, float* scale, int64_t first_line,
                              int64_t first_position, int64_t lines, int64_t length) {
  if (!data) return;
  const typename AnyTile::template Walk<kTransposed> walk;
  const int64_t own_line = first_line + walk.first, position = first_position + walk.position;
  char* const to = static_cast<char*>(data) + own_line * length + position;
  float* const scales = scale + first_position / kTile * lines + own_line;
  const int inside = position < length ? int(smaller<int64_t>(lines - own_line, kTile)) : 0;
  walk.for_each(tile, [&](int line, float (&values)[kRun]) {
    const cast::E4m3Block block(
        cast::largest_among<kTile / kRun>(cast::largest_magnitude(values), kTile / kRun));
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, block.ratio);
    if (line >= inside) return;
    store_words<kRun / 4>(to + line * length, cast::encode(values, false).words);
    if (walk.position == 0) scales[line] = block.scale;
  });
}

template <class AnyTile>
OCTILE_DEVICE void write_casts(const AnyTile& tile, const octile_both_casts& out, int64_t row,
                               int64_t column, int64_t rows, int64_t cols) {
  write_cast<false>(tile, out.data, out.scale, row, column, rows, cols);
  write_cast<true>(tile, out.transposed_data, out.transposed_scale, column, row, cols, rows);
}

}  // namespace octile::train
