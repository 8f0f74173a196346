// Loads a warp's chunks of the weight and of the tokens into registers, one after another.
#pragma once

#include "octile/formats/fragments.cuh"
#include "octile/gemm/streaming/params.hpp"

namespace octile::streaming {

// A CTA's rows, in strips of 16. A lane has an upper and a lower row of each. In a gated strip,
// those are a gate row and its up row.
template <class C>
struct Tile {
  static constexpr bool kGated = C::kStep == kGateUp || C::kStep == kDenseGateUp;
  static constexpr int kRows = C::kStrips * kStripRows, kStripColumns = kStripRows >> kGated;
  int first, columns;  // of the output
  int lower_offset;

  OCTILE_DEVICE explicit Tile(const Params& p)
      : first(blockIdx.x * C::kStrips * kStripColumns),
        columns(smaller(C::kStrips * kStripColumns, (p.weight.rows >> kGated) - first)),
        lower_offset(kGated ? p.weight.rows >> 1 : 8) {}

  OCTILE_DEVICE uint32_t first_row() const { return first + lane_index() / 4; }
  OCTILE_DEVICE uint32_t offset(int strip, int half) const {
    return strip * kStripColumns + half * lower_offset;
  }
  OCTILE_DEVICE bool is_whole() const { return columns == C::kStrips * kStripColumns; }
  OCTILE_DEVICE bool has_row(int strip, int half) const {
    return lane_index() / 4 + offset(strip, kGated ? 0 : half) < columns;
  }
};

template <class C, class Visit>
OCTILE_DEVICE void for_each_row(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * C::kStrips; ++i) visit(i / 2, i % 2);
}

// A block of a token is four vectors, and a lane holds them all. But a layer's tile has only one
// token. The narrowest tile then saves registers: column r of the MMA holds only vector r.
template <class C>
constexpr int kLaneVectors = !is_dense(C::kStep) && C::kStrips == 1 ? 1 : 4;

// A lane's block of each of its rows, and of its token. Past the weight's edges they are zeros.
template <class C>
struct Chunk {
  uint4 blocks[C::kStrips][2];
  formats::StoredScales scales[C::kStrips];
  uint4 tokens[kLaneVectors<C>];
};

template <class C>
class Loader {
 public:
  OCTILE_DEVICE Loader(const Params& p, const Tile<C>& tile, int matrix, int first_token,
                       int tokens, int first_chunk)
      : w_(p.weight), tile_(tile), step_(p.slot_warps.value) {
    const uint32_t column = first_chunk * formats::kChunk + own_column();
    const uint32_t entry =
        first_chunk * w_.chunk_entries + w_.entry(tile.first_row(), lane_index() % 4);
    elements_ = w_.elements.of(matrix) + uint64_t{w_.row_stride} * tile.first_row() + column / 2;
    scales_ = w_.scales.of(matrix) + (entry * w_.entry_bytes & ~3u);
    zero_points_ = w_.zero_points.of(matrix) + entry;
    x_ = p.x + (first_token + smaller(lane_index() / 4, tokens - 1)) * p.x_row_stride;
    weight_columns_ = token_columns_ = w_.k - first_chunk * formats::kChunk;
  }

  OCTILE_DEVICE void load_weight(Chunk<C>& to) {
    const auto load_row = [&](int strip, int half) {
      const uint32_t rows = tile_.offset(strip, half), entries = w_.entry(rows, 0);
      to.blocks[strip][half] = load_block(elements_ + uint64_t{rows} * w_.row_stride);
      load_words<1>(scales_ + entries * w_.entry_bytes, &to.scales[strip].entries[half]);
      if constexpr (C::Format::kHasZeroPoints)
        to.scales[strip].zero_points[half] =
            reinterpret_cast<const uint8_t*>(zero_points_)[entries];
    };
    if (OCTILE_UNLIKELY(weight_columns_ < formats::kChunk || !tile_.is_whole())) {
      for_each_row<C>([&](int strip, int half) {
        to.blocks[strip][half] = {};
        to.scales[strip].entries[half] = to.scales[strip].zero_points[half] = 0;
        if (own_column() < weight_columns_ && tile_.has_row(strip, half)) load_row(strip, half);
      });
    } else {
      for_each_row<C>(load_row);
    }
    advance(elements_, formats::kChunkBytes);
    advance(scales_, w_.chunk_entries * w_.entry_bytes);
    if constexpr (C::Format::kHasZeroPoints) advance(zero_points_, w_.chunk_entries);
    weight_columns_ -= step_ * formats::kChunk;
  }

  // Lanes past the last token repeat it.
  OCTILE_DEVICE void load_tokens(Chunk<C>& to) {
    const int first = own_column() + (kLaneVectors<C> == 1 ? lane_index() / 4 % 4 * 8 : 0);
    const char* from = x_ + 2 * uint32_t(w_.k - token_columns_ + first);
    if (OCTILE_UNLIKELY(token_columns_ < formats::kChunk)) {
#pragma unroll
      for (int r = 0; r < kLaneVectors<C>; ++r) {
        to.tokens[r] = {};
        if (first + 8 * r < token_columns_) load_words<4>(from + 16 * r, &to.tokens[r].x);
      }
    } else {
#pragma unroll
      for (int r = 0; r < kLaneVectors<C>; ++r) load_words<4>(from + 16 * r, &to.tokens[r].x);
    }
    token_columns_ -= step_ * formats::kChunk;
  }

 private:
  static OCTILE_DEVICE int own_column() { return lane_index() % 4 * formats::kPackedBlock; }

  // A warp reads half of each line, and its neighbour the other half, so L2 fetches all of it.
  static OCTILE_DEVICE uint4 load_block(const char* from) {
    uint4 to;
    asm volatile(
        "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
        : "l"(from), "l"(kEvictFirst));
    return to;
  }

  OCTILE_DEVICE void advance(const char*& address, uint32_t chunk_bytes) const {
    address += uint64_t{chunk_bytes} * step_;
  }

  const formats::PackedWeight& w_;
  const Tile<C>& tile_;
  const uint32_t step_;                            // in chunks
  const char *elements_, *scales_, *zero_points_;  // of the lane's next block
  const char* x_;                                  // the start of its token
  int weight_columns_, token_columns_;             // from those blocks' chunk to the row's end
};

}  // namespace octile::streaming
