// One warp's share of a tile's K, for one matrix.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/common/half_mma.cuh"
#include "octile/formats/fragments.cuh"
#include "octile/gemm/streaming/params.hpp"

namespace octile::streaming {

using formats::kChunk;
using formats::PackedWeight;

// A CTA's rows, in strips of 16. If the tile is gated, a strip is eight gate rows and their up
// rows.
template <class C>
struct Tile {
  static constexpr int kRows = C::kStrips * kStripRows;
  int first, columns;  // of the output
  int strip_step, lower_offset;

  OCTILE_DEVICE explicit Tile(const Params& p) {
    const bool gated = p.gated;
    strip_step = kStripRows >> gated;
    lower_offset = gated ? p.weight.rows / 2 : 8;
    first = blockIdx.x * C::kStrips * strip_step;
    columns = smaller(C::kStrips * strip_step, (p.weight.rows >> gated) - first);
  }

  // The lane's upper or lower row of a strip. Strips past the end repeat the first, so the row lies
  // within the padding of the scales.
  OCTILE_DEVICE uint32_t row(int strip, int half) const {
    const int step = strip * strip_step;
    return first + (step < columns ? step : 0) + half * lower_offset + lane_index() / 4;
  }

  OCTILE_DEVICE void prefetch(const PackedWeight& weight, int matrix) const {
    const char* rows = weight.elements.of(matrix) + uint64_t{weight.row_stride} * first;
    prefetch_bytes(rows, columns * weight.row_stride);
    if (strip_step < kStripRows)
      prefetch_bytes(rows + lower_offset * weight.row_stride, columns * weight.row_stride);
  }
};

template <class C>
class Product {
  using Format = typename C::Format;
  using Decoder = formats::FragmentDecoder<Format, typename C::Operand>;
  static constexpr int kStrips = C::kStrips, kGroups = C::kTokens / 8;

  struct Chunk {
    uint4 blocks[kStrips][2];
    formats::StoredScales scales[kStrips];
    uint4 tokens[kGroups][4] = {};
  };

 public:
  // Starts to load the weight's first chunks. The warp takes every slot_warps-th from `part` on.
  OCTILE_DEVICE Product(const Params& p, const Tile<C>& tile, int matrix, int first_row, int tokens,
                        int part)
      : p_(p),
        tile_(tile),
        decoder_(p.weight, p.weight.entry(lane_index() / 4, lane_index() % 4)),
        matrix_(matrix),
        first_row_(first_row),
        tokens_(tokens),
        part_(part) {
#pragma unroll
    for (int i = 0; i < C::kDepth; ++i) {
      if (part + i * int(p.slot_warps.value) < p.weight.chunks())
        load_weight(ring_[i], part + i * int(p.slot_warps.value));
    }
    for_each_row([&](int strip, int half) {
      const char* exponent = p.weight.row_exponents.of(matrix) + tile.row(strip, half);
      exponents_[strip][half] = *reinterpret_cast<const uint8_t*>(exponent);
    });
  }

  OCTILE_DEVICE void multiply() {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      int row = first_row_ + smaller(8 * group + lane_index() / 4, tokens_ - 1);
      if (p_.step == kGateUp) row = p_.choices.top_k.divide(row);
      if (p_.row_tokens) row = p_.row_tokens[row];
      x_[group] = p_.x + row * p_.x_row_stride;
    }
#pragma unroll
    for (int i = 0; i < C::kDepth; ++i) load_tokens(ring_[i], part_ + i * p_.slot_warps.value);
    prefetch_epilogue();
    for_each_row([&](int strip, int half) {
      normalizers_[strip][half] = Decoder::normalizer(exponents_[strip][half]);
    });
    const int chunks = p_.weight.chunks(), ahead = C::kDepth * int(p_.slot_warps.value);
#pragma unroll 1
    for (int chunk = part_; chunk < chunks;) {
#pragma unroll
      for (Chunk& loaded : ring_) {
        if (chunk >= chunks) break;
        multiply(loaded);
        if (chunk + ahead < chunks)
          load_weight(loaded, chunk + ahead), load_tokens(loaded, chunk + ahead);
        chunk += int(p_.slot_warps.value);
      }
    }
  }

  // Scales the sums, and stores them as [token, row] in shared memory, or adds them to those there.
  OCTILE_DEVICE void add_to(float* to, bool adds) const {
    const auto token_of = [](int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; };
    const float after = p_.output_weights.data ? value_at(p_.output_weights, first_row_) : 1;
    float before[2 * kGroups];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const bool is_weighted = p_.input_weights.data && token_of(i) < tokens_;
      before[i] = is_weighted ? value_at(p_.input_weights, first_row_ + token_of(i)) : 1;
    }
    for_each_row([&](int strip, int half) {
      const int row = valid_row(strip, half);
      float factor = Decoder::restorer(normalizers_[strip][half]), bias = 0;
      if (p_.weight.global_scales.data)
        factor *= *formats::global_scale_address(p_.weight, matrix_, row);
      if (p_.bias.data && part_ == 0)
        bias = value_at(p_.bias, int64_t{matrix_} * p_.weight.rows + row);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int token = token_of(i);
        if (token >= tokens_) continue;
        float& sum = to[token * (Tile<C>::kRows + kSumsPadding) + strip * kStripRows + half * 8 +
                        lane_index() / 4];
        sum = (sums_[strip][i / 2][2 * half + i % 2] * factor * before[i] + bias) * after +
              (adds ? sum : 0);
      }
    });
  }

 private:
  template <class Visit>
  static OCTILE_DEVICE void for_each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) visit(i / 2, i % 2);
  }

  OCTILE_DEVICE uint32_t valid_row(int strip, int half) const {
    return smaller<uint32_t>(tile_.row(strip, half), p_.weight.rows - 1);
  }

  // Fetches into L1 what add_to will read.
  OCTILE_DEVICE void prefetch_epilogue() const {
    if (part_ > 0) return;
    if (p_.output_weights.data) prefetch_near(address_of(p_.output_weights, first_row_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = valid_row(lane_index() % 4, half);
      if (p_.bias.data) prefetch_near(address_of(p_.bias, int64_t{matrix_} * p_.weight.rows + row));
      if (p_.weight.global_scales.data)
        prefetch_near(formats::global_scale_address(p_.weight, matrix_, row));
    }
  }

  // A block past the row's end repeats the last one. Its tokens are zeros.
  OCTILE_DEVICE void load_weight(Chunk& to, int chunk) const {
    const PackedWeight& w = p_.weight;
    const int block = smaller(4 * chunk + lane_index() % 4, (w.k - 1) / formats::kPackedBlock);
    const char* elements = w.elements.of(matrix_) + block * formats::kPackedBlockBytes;
    const uint32_t first_entry = chunk * w.chunk_entries;
    const char* scales = w.scales.of(matrix_) + first_entry * w.entry_bytes;
    for_each_row([&](int strip, int half) {
      to.blocks[strip][half] =
          load_once(elements + valid_row(strip, half) * w.row_stride, kEvictFirst);
    });
    for_each_row([&](int strip, int half) {
      const uint32_t entry = w.entry(tile_.row(strip, half), lane_index() % 4);
      load_words<1>(scales + (entry * w.entry_bytes & ~3u), &to.scales[strip].entries[half]);
    });
    if constexpr (Format::kHasZeroPoints) {
      const auto* points =
          reinterpret_cast<const uint8_t*>(w.zero_points.of(matrix_) + first_entry);
      for_each_row([&](int strip, int half) {
        to.scales[strip].zero_points[half] =
            points[w.entry(tile_.row(strip, half), lane_index() % 4)];
      });
    }
  }

  OCTILE_DEVICE void load_tokens(Chunk& to, int chunk) const {
    const int first = chunk * kChunk + lane_index() % 4 * formats::kPackedBlock;
    const bool is_whole = (chunk + 1) * kChunk <= p_.weight.k;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (8 * group + lane_index() / 4 >= tokens_) continue;
      const auto* from = reinterpret_cast<const uint4*>(x_[group] + 2 * first);
      if (OCTILE_UNLIKELY(!is_whole)) {
#pragma unroll
        for (int r = 0; r < 4; ++r)
          to.tokens[group][r] = first + 8 * r < p_.weight.k ? from[r] : uint4{};
      } else {
#pragma unroll
        for (int r = 0; r < 4; ++r)
          load_words<4>(reinterpret_cast<const char*>(from + r), &to.tokens[group][r].x);
      }
    }
  }

  // Pair r of word j meets pair j of the tokens' vector r. An MMA takes two neighbouring words.
  OCTILE_DEVICE void multiply(const Chunk& chunk) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto factors = decoder_.factors(chunk.scales[strip], normalizers_[strip]);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        uint32_t pairs[4][4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          Decoder::decode((&chunk.blocks[strip][i % 2].x)[j + i / 2], factors, i % 2, pairs[i]);
#pragma unroll
        for (int i = 0; i < 4 * kGroups; ++i) {
          const int r = i / kGroups, group = i % kGroups;
          const uint32_t* tokens = &chunk.tokens[group][r].x + j;
          multiply_halves<typename C::Operand>(sums_[strip][group],
                                               {pairs[0][r], pairs[1][r], pairs[2][r], pairs[3][r]},
                                               {tokens[0], tokens[1]});
        }
      }
    }
  }

  const Params& p_;
  const Tile<C>& tile_;
  const Decoder decoder_;
  const char* x_[kGroups];  // the lane's token of each eight
  const int matrix_, first_row_, tokens_, part_;
  Chunk ring_[C::kDepth];
  int exponents_[kStrips][2];
  float normalizers_[kStrips][2];
  float sums_[kStrips][kGroups][4] = {};
};

}  // namespace octile::streaming
