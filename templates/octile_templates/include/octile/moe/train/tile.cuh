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

  OCTILE_DEVICE explicit Corner(const SortedChoices& sorted) {
    uint32_t cta = blockIdx.x;
    const uint32_t within = sorted.band.take(cta);
    row = sorted.row_tiles.take(cta) * kTile;
    column = (cta * sorted.band.value + within) * kTile;
  }
};

// Returns -1 for a padding row.
OCTILE_DEVICE int choice_of(const SortedChoices& sorted, uint32_t row) {
  const uint64_t choice = sorted.row_choices[row];
  return choice < uint64_t(sorted.choices) ? int(choice) : -1;
}

// Writes the tile, or its transpose, from `first_position` on in an operand whose lines have that
// `length`. place_of(line) gives the operand's line for one of the tile's, or -1 for none.
template <bool kTransposed, class AnyTile, class PlaceOf>
OCTILE_DEVICE void write_cast(const AnyTile& tile, void* data, float* scale, int first_position,
                              int length, int scale_pitch, PlaceOf place_of) {
  if (!data) return;
  const typename AnyTile::template Walk<kTransposed> walk;
  const int position = first_position + walk.position;
  char* const to = static_cast<char*>(data) + position;
  float* const scales = scale + int64_t{first_position / kTile} * scale_pitch;
  walk.for_each(tile, [&](int line, float (&values)[kRun]) {
    const int place = place_of(walk.first + line);
    const cast::E4m3Block block(
        cast::largest_among<kTile / kRun>(cast::largest_magnitude(values), kTile / kRun));
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, block.ratio);
    if (place < 0 || position >= length) return;
    store_words<kRun / 4>(to + int64_t{place} * length, cast::encode(values, false).words);
    if (walk.position == 0) scales[place] = block.scale;
  });
}

template <class AnyTile>
OCTILE_DEVICE void write_transposed(const AnyTile& tile, const octile_both_casts& out, int row,
                                    int column, int rows, int cols) {
  write_cast<true>(tile, out.transposed_data, out.transposed_scale, row, rows, cols,
                   [&](int line) { return column + line < cols ? column + line : -1; });
}

template <class AnyTile>
OCTILE_DEVICE void write_casts(const AnyTile& tile, const octile_both_casts& out, int row,
                               int column, int rows, int cols) {
  write_cast<false>(tile, out.data, out.scale, column, cols, rows,
                    [&](int line) { return row + line; });
  write_transposed(tile, out, row, column, rows, cols);
}

// Sums each column in a fixed order, with each line times factor_of(line). 128 threads call this.
template <class T, int kThreads, class FactorOf>
OCTILE_DEVICE void write_column_sums(const Tile<T, kThreads>& tile, float* sums, int row,
                                     int column, int cols, FactorOf factor_of) {
  const int own = threadIdx.x % kTile;
  float sum = 0;
#pragma unroll kRun
  for (int line = 0; line < kTile; ++line)
    sum += factor_of(line) * static_cast<float>(*reinterpret_cast<const T*>(tile.at(line, own)));
  if (column + own < cols) sums[int64_t{row / kTile} * cols + column + own] = sum;
}

}  // namespace octile::train
