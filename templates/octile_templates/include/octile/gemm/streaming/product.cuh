// One warp's share of a tile's K, for one matrix.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/common/half_mma.cuh"
#include "octile/gemm/streaming/loader.cuh"

namespace octile::streaming {

template <class C>
class Product {
  using Format = typename C::Format;
  using Decoder = formats::FragmentDecoder<Format, typename C::Operand>;
  static constexpr int kStrips = C::kStrips, kSums = 4 / kLaneVectors<C>;

 public:
  // Starts to load the weight's first chunks. `index` is the first token in a dense step, and
  // otherwise the choice. The warp takes every slot_warps-th chunk from `part` on.
  OCTILE_DEVICE Product(const Params& p, const Tile<C>& tile, int matrix, int index, int tokens,
                        int part)
      : p_(p),
        tile_(tile),
        decoder_(p.weight, p.weight.entry(lane_index() / 4, lane_index() % 4)),
        loader_(p, tile, matrix, C::kStep == kGateUp ? p.choices.top_k.divide(index) : index,
                tokens, part),
        matrix_(matrix),
        index_(index),
        tokens_(tokens),
        part_(part) {
#pragma unroll
    for (Chunk<C>& chunk : ring_) loader_.load_weight(chunk);
    for_each_row<C>([&](int strip, int half) {
      const char* exponent = p.weight.row_exponents.of(matrix) + valid_row(strip, half);
      exponents_[strip][half] = *reinterpret_cast<const uint8_t*>(exponent);
    });
  }

  OCTILE_DEVICE void multiply() {
#pragma unroll
    for (Chunk<C>& chunk : ring_) loader_.load_tokens(chunk);
    prefetch_epilogue();
    for_each_row<C>([&](int strip, int half) {
      normalizers_[strip][half] = Decoder::normalizer(exponents_[strip][half]);
    });
    const int step = p_.slot_warps.value;
#pragma unroll 1
    for (int left = p_.weight.chunks() - part_; left > 0;) {
#pragma unroll
      for (Chunk<C>& chunk : ring_) {
        if (left <= 0) break;
        multiply(chunk);
        if (left > C::kDepth * step) loader_.load_weight(chunk), loader_.load_tokens(chunk);
        left -= step;
      }
    }
  }

  // Scales the sums, and stores them as [token, row] in shared memory, or adds them to those there.
  OCTILE_DEVICE void add_to(float* to, bool adds) const {
    const float weight = is_weighted() ? value_at(p_.choice_weights, index_) : 1;
    for_each_row<C>([&](int strip, int half) {
      const int row = valid_row(strip, half);
      float factor = Decoder::restorer(normalizers_[strip][half]), bias = 0;
      if (Format::kHasGlobalScale && p_.weight.global_scales.data)
        factor *= *formats::global_scale_address(p_.weight, matrix_, row);
      if (p_.bias.data && part_ == 0)
        bias = value_at(p_.bias, int64_t{matrix_} * p_.weight.rows + row);
#pragma unroll
      for (int i = 0; i < (is_dense(C::kStep) ? 2 : 1); ++i) {
        const int token = lane_index() % 4 * 2 + i;
        const float product = sum_of(strip, half, i) * factor;
        if (token >= tokens_) continue;
        float& sum = to[token * (Tile<C>::kRows + kSumsPadding) + strip * kStripRows + half * 8 +
                        lane_index() / 4];
        sum = C::kStep == kDown ? (product + bias) * weight + (adds ? sum : 0)
                                : product * weight + bias;
      }
    });
  }

 private:
  // The sum of one of the lane's two tokens. If each column holds one vector of the only token,
  // that is column r of sum r, added over r.
  OCTILE_DEVICE float sum_of(int strip, int half, int token) const {
    const auto& sums = sums_[strip];
    if constexpr (kSums == 1) {
      return sums[0][2 * half + token];
    } else {
      const float others = sums[2][2 * half] + sums[3][2 * half + 1];
      return sums[0][2 * half] + sums[1][2 * half + 1] + __shfl_down_sync(kAllLanes, others, 1);
    }
  }

  OCTILE_DEVICE bool is_weighted() const { return !is_dense(C::kStep) && p_.choice_weights.data; }

  OCTILE_DEVICE uint32_t valid_row(int strip, int half) const {
    return smaller<uint32_t>(tile_.first_row() + tile_.offset(strip, half), p_.weight.rows - 1);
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

  // Pair r of word j meets pair j of the tokens' vector r. An MMA takes two neighbouring words.
  OCTILE_DEVICE void multiply(const Chunk<C>& chunk) {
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
          const uint32_t* tokens = &chunk.tokens[r % kLaneVectors<C>].x + j;
          multiply_halves<typename C::Operand>(sums_[strip][r % kSums],
                                               {pairs[0][r], pairs[1][r], pairs[2][r], pairs[3][r]},
                                               {tokens[0], tokens[1]});
        }
      }
    }
  }

  const Params& p_;
  const Tile<C>& tile_;
  const Decoder decoder_;
  Loader<C> loader_;
  const int matrix_, index_, tokens_, part_;
  Chunk<C> ring_[C::kDepth];
  int exponents_[kStrips][2];
  float normalizers_[kStrips][2];
  float sums_[kStrips][kSums][4] = {};
};

}  // namespace octile::streaming
