// One warp's share of a tile's K, for one matrix.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/common/half_mma.cuh"
#include "octile/formats/fragments.cuh"
#include "octile/gemm/streaming/params.hpp"

namespace octile::streaming {

using formats::kChunk;
using formats::PackedWeight;

// A warp reads half of each line, and its neighbour the other half, so L2 fetches the whole line.
OCTILE_DEVICE uint4 load_block(const char* from) {
  uint4 to;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
      : "l"(from), "l"(kEvictFirst));
  return to;
}

// A CTA's rows, in strips of 16. A gated strip is eight gate rows and their up rows.
template <class C>
struct Tile {
  static constexpr bool kGated = C::kStep == kGateUp;
  static constexpr int kRows = C::kStrips * kStripRows, kStripColumns = kStripRows >> kGated;
  int first, columns;  // of the output
  int lower_offset;

  OCTILE_DEVICE explicit Tile(const Params& p)
      : first(blockIdx.x * C::kStrips * kStripColumns),
        columns(smaller(C::kStrips * kStripColumns, (p.weight.rows >> kGated) - first)),
        lower_offset(kGated ? p.weight.rows >> 1 : 8) {}

  // The lane's upper or lower row of a strip. Strips past the end repeat the first, so the row lies
  // within the padding of the scales.
  OCTILE_DEVICE uint32_t row(int strip, int half) const {
    const int step = strip * kStripColumns;
    return first + (step < columns ? step : 0) + half * lower_offset + lane_index() / 4;
  }
};

template <class C>
class Product {
  using Format = typename C::Format;
  using Decoder = formats::FragmentDecoder<Format, typename C::Operand>;
  static constexpr int kStrips = C::kStrips;

  struct Chunk {
    uint4 blocks[kStrips][2];
    formats::StoredScales scales[kStrips];
    uint4 tokens[4] = {};
  };

 public:
  // Starts to load the weight's first chunks. The warp takes every slot_warps-th from `part` on.
  OCTILE_DEVICE Product(const Params& p, const Tile<C>& tile, int matrix, int index, int tokens,
                        int part)
      : p_(p),
        tile_(tile),
        decoder_(p.weight, p.weight.entry(lane_index() / 4, lane_index() % 4)),
        matrix_(matrix),
        index_(index),
        tokens_(tokens),
        part_(part),
        step_(p.slot_warps.value) {
#pragma unroll
    for (int i = 0; i < C::kDepth; ++i) {
      if (part + i * step_ < p.weight.chunks()) load_weight(ring_[i], part + i * step_);
    }
    for_each_row([&](int strip, int half) {
      const char* exponent = p.weight.row_exponents.of(matrix) + tile.row(strip, half);
      exponents_[strip][half] = *reinterpret_cast<const uint8_t*>(exponent);
    });
  }

  OCTILE_DEVICE void multiply() {
    const int token = C::kStep == kGateUp ? p_.choices.top_k.divide(index_) : index_;
    x_ = p_.x + (token + lane_index() / 4) * p_.x_row_stride;
#pragma unroll
    for (int i = 0; i < C::kDepth; ++i) load_tokens(ring_[i], part_ + i * step_);
    prefetch_epilogue();
    for_each_row([&](int strip, int half) {
      normalizers_[strip][half] = Decoder::normalizer(exponents_[strip][half]);
    });
    const int chunks = p_.weight.chunks(), ahead = C::kDepth * step_;
#pragma unroll 1
    for (int chunk = part_; chunk < chunks;) {
#pragma unroll
      for (Chunk& loaded : ring_) {
        if (chunk >= chunks) break;
        multiply(loaded);
        if (chunk + ahead < chunks)
          load_weight(loaded, chunk + ahead), load_tokens(loaded, chunk + ahead);
        chunk += step_;
      }
    }
  }

  // Scales the sums, and stores them as [token, row] in shared memory, or adds them to those there.
  OCTILE_DEVICE void add_to(float* to, bool adds) const {
    const float weight = is_weighted() ? value_at(p_.choice_weights, index_) : 1;
    for_each_row([&](int strip, int half) {
      const int row = valid_row(strip, half);
      float factor = Decoder::restorer(normalizers_[strip][half]), bias = 0;
      if (Format::kHasGlobalScale && p_.weight.global_scales.data)
        factor *= *formats::global_scale_address(p_.weight, matrix_, row);
      if (p_.bias.data && part_ == 0)
        bias = value_at(p_.bias, int64_t{matrix_} * p_.weight.rows + row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = lane_index() % 4 * 2 + i;
        if (token >= tokens_) continue;
        const float product = sums_[strip][2 * half + i] * factor;
        float& sum = to[token * (Tile<C>::kRows + kSumsPadding) + strip * kStripRows + half * 8 +
                        lane_index() / 4];
        sum = C::kStep == kDown ? (product + bias) * weight + (adds ? sum : 0)
                                : product * weight + bias;
      }
    });
  }

 private:
  template <class Visit>
  static OCTILE_DEVICE void for_each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) visit(i / 2, i % 2);
  }

  OCTILE_DEVICE bool is_weighted() const { return C::kStep != kDense && p_.choice_weights.data; }

  OCTILE_DEVICE uint32_t valid_row(int strip, int half) const {
    return smaller<uint32_t>(tile_.row(strip, half), p_.weight.rows - 1);
  }

  // Fetches into L1 what add_to will read.
  OCTILE_DEVICE void prefetch_epilogue() const {
    if (part_ > 0) return;
    if (is_weighted()) prefetch_near(address_of(p_.choice_weights, index_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = valid_row(lane_index() % 4, half);
      if (p_.bias.data) prefetch_near(address_of(p_.bias, int64_t{matrix_} * p_.weight.rows + row));
      if (Format::kHasGlobalScale && p_.weight.global_scales.data)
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
          load_block(elements + uint64_t{valid_row(strip, half)} * w.row_stride);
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
    if (lane_index() / 4 >= tokens_) return;
    const auto* from = reinterpret_cast<const uint4*>(x_ + 2 * int64_t{first});
    if (OCTILE_UNLIKELY((chunk + 1) * kChunk > p_.weight.k)) {
#pragma unroll
      for (int r = 0; r < 4; ++r) to.tokens[r] = first + 8 * r < p_.weight.k ? from[r] : uint4{};
    } else {
#pragma unroll
      for (int r = 0; r < 4; ++r)
        load_words<4>(reinterpret_cast<const char*>(from + r), &to.tokens[r].x);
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
        for (int r = 0; r < 4; ++r) {
          const uint32_t* tokens = &chunk.tokens[r].x + j;
          multiply_halves<typename C::Operand>(sums_[strip],
                                               {pairs[0][r], pairs[1][r], pairs[2][r], pairs[3][r]},
                                               {tokens[0], tokens[1]});
        }
      }
    }
  }

  const Params& p_;
  const Tile<C>& tile_;
  const Decoder decoder_;
  const int matrix_, index_, tokens_, part_, step_;
  const char* x_;  // the lane's token
  Chunk ring_[C::kDepth];
  int exponents_[kStrips][2];
  float normalizers_[kStrips][2];
  float sums_[kStrips][4] = {};
};

}  // namespace octile::streaming
