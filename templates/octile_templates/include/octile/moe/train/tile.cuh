// A tile of sorted rows in shared memory, and its casts along both dimensions.
#pragma once

#include "octile/cast/numerics.cuh"
#include "octile/cast/tile.cuh"
#include "octile/moe/train/params.hpp"

namespace octile::train {

// In a cast, a thread takes a run of each of four neighbouring lines, and eight lanes share them.
constexpr int kRun = 16, kOwnLines = 4, kLineLanes = kTile / kRun;
static_assert(kCastThreads == kLineLanes * kTile / kOwnLines);

template <class T>
using Tile = cast::Tile<T, kRun, kTile, kTile, kCastThreads>;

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

// Stores with the hint that L2 should evict this first. The casts are larger than L2, and would
// else push out the tokens, which are read again.
OCTILE_DEVICE void store_early_evicted_if(int condition, char* to, const uint4& vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;"
      "@p st.global.L2::cache_hint.v4.b32 [%1], {%2, %3, %4, %5}, %6; }" ::"r"(condition),
      "l"(to), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w), "l"(kEvictFirst)
      : "memory");
}

// A thread's runs of the tile or of its transpose, packed in the order in which the tile has them.
template <class T, bool kTransposed>
struct Runs {
  static constexpr int kPerWord = 4 / sizeof(T);
  // The thread's share of the tile is kRows rows of kRowWords words.
  static constexpr int kRows = kTransposed ? kRun : kOwnLines;
  static constexpr int kRowWords = (kTransposed ? kOwnLines : kRun) / kPerWord;
  uint32_t words[kRows][kRowWords];

  OCTILE_DEVICE Runs(const Tile<T>& tile, uint32_t first_line, uint32_t position) {
    using Vector = std::conditional_t<kRowWords == 2, uint2, uint4>;
    const char* from = kTransposed ? tile.at(position, first_line) : tile.at(first_line, position);
#pragma unroll
    for (int row = 0; row < kRows; ++row, from += tile.kLineBytes) {
#pragma unroll
      for (int i = 0; i < kRowWords; i += sizeof(Vector) / 4) {
        const Vector vector = *reinterpret_cast<const Vector*>(from + 4 * i);
        memcpy(words[row] + i, &vector, sizeof vector);
      }
    }
  }

  OCTILE_DEVICE float value(int line, int index) const {
    const int column = kTransposed ? line : index;
    return cast::unpack<T>(words[kTransposed ? index : line][column / kPerWord], column % kPerWord);
  }

  OCTILE_DEVICE float largest_magnitude(int line) const {
    const auto word = [&](int i) {
      return kTransposed ? words[i][line / kPerWord] : words[line][i];
    };
    uint32_t largest = word(0);
#pragma unroll
    for (int i = 1; i < (kTransposed ? kRows : kRowWords); ++i) {
      largest = cast::larger_magnitudes<T>(largest, word(i));
    }
    const auto part = [&](int index) { return fabsf(cast::unpack<T>(largest, index)); };
    return kTransposed ? part(line % kPerWord) : max_or_nan(part(0), part(1));
  }

  // Returns the largest magnitude of the whole line `lane / 2`, counting among the line's lanes. So
  // each lane works out one scale, not four.
  OCTILE_DEVICE float largest_of_one_line() const {
    const auto keep_one = [](float low, float high, int distance) {
      const bool upper = lane_index() & distance;
      const float theirs = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      return max_or_nan(upper ? high : low, theirs);
    };
    const float even = keep_one(largest_magnitude(0), largest_magnitude(2), 4);
    const float odd = keep_one(largest_magnitude(1), largest_magnitude(3), 4);
    return cast::largest_among<2>(keep_one(even, odd, 2), 2);
  }
};

// Writes the tile, or its transpose, from `first_position` on in an operand whose lines have that
// `length`. place_of(line) gives the operand's line for one of the tile's, or -1 for none.
// kCastThreads threads call this.
template <bool kTransposed, class T, class PlaceOf>
OCTILE_DEVICE void write_cast(const Tile<T>& tile, void* data, float* scale, int first_position,
                              int length, int scale_pitch, PlaceOf place_of) {
  if (!data) return;
  const uint32_t lane = threadIdx.x % kLineLanes;
  const uint32_t first_line = threadIdx.x % kCastThreads / kLineLanes * kOwnLines;
  const int position = first_position + lane * kRun, own_place = place_of(first_line + lane / 2);
  const Runs<T, kTransposed> runs(tile, first_line, lane * kRun);
  const cast::E4m3Block block(runs.largest_of_one_line());
  if (own_place >= 0 && lane % 2 == 0) {
    scale[int64_t{first_position / kTile} * scale_pitch + own_place] = block.scale;
  }
#pragma unroll
  for (int line = 0; line < kOwnLines; ++line) {
    const float ratio = __shfl_sync(kAllLanes, block.ratio, 2 * line, kLineLanes);
    const int place = __shfl_sync(kAllLanes, own_place, 2 * line, kLineLanes);
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = __fmul_rn(runs.value(line, i), ratio);
    const auto bytes = cast::encode(values, false);
    store_early_evicted_if(place >= 0 && position < length,
                           static_cast<char*>(data) + int64_t{place} * length + position,
                           {bytes.words[0], bytes.words[1], bytes.words[2], bytes.words[3]});
  }
}

template <class T>
OCTILE_DEVICE void write_transposed(const Tile<T>& tile, const octile_both_casts& out, int row,
                                    int column, int rows, int cols) {
  write_cast<true>(tile, out.transposed_data, out.transposed_scale, row, rows, cols,
                   [&](int line) { return column + line < cols ? column + line : -1; });
}

// Sums each column in a fixed order, with each line times factor_of(line). 128 threads call this.
template <class T, class FactorOf>
OCTILE_DEVICE void write_column_sums(const Tile<T>& tile, float* sums, int row, int column,
                                     int cols, FactorOf factor_of) {
  const int own = threadIdx.x % kTile;
  float sum = 0;
#pragma unroll kRun
  for (int line = 0; line < kTile; ++line)
    sum += factor_of(line) * static_cast<float>(*reinterpret_cast<const T*>(tile.at(line, own)));
  if (column + own < cols) sums[int64_t{row / kTile} * cols + column + own] = sum;
}

}  // namespace octile::train
