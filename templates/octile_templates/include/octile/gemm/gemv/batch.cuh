// The K blocks that a gemv warp holds in registers, and their multiplication.
//
// The weights are MMA's rows, in strips of 16, and the tokens are its columns, in groups of 8. Four
// lanes share a row or a token, and each has 32 of a block's elements.
#pragma once

#include "octile/common/bounded_loads.cuh"
#include "octile/common/half_mma.cuh"
#include "octile/formats/fp8.cuh"
#include "octile/gemm/gemv/params.hpp"

namespace octile::gemv {

template <class Spec>
struct Config : Spec {
  static constexpr int kStrips = Spec::kRows / 16, kTokenGroups = Spec::kTokens / 8;
  static_assert(Spec::kRows == 16 || Spec::kRows == 32, "a warp stores whole rows of a tile");
  static_assert(Spec::kTokens % 8 == 0);
};

template <class C>
using Sums = float[C::kStrips][C::kTokenGroups][4];

// A lane loads two rows of each strip and one token of each group, and gets the sums of two tokens.
OCTILE_DEVICE int own_row(int i) { return 8 * i + lane_index() / 4; }
OCTILE_DEVICE int summed_token(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

// Whatever lies past K or past the last token is zero. Rows past N repeat the last one.
template <class C, bool kPlain>
class Batch {
 public:
  // The first batch starts at K block `block`.
  OCTILE_DEVICE Batch(const Params& p, unsigned block) : p_(p), left_(p.k - block * kBlockK) {
    const unsigned column = block * kBlockK + own_column();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const unsigned row = smaller<int>(blockIdx.x * C::kRows + own_row(i), p.n - 1);
      rows_[i] = p.b.data + row * p.b.row_stride + column / kPerByte;
      row_scales_[i] = first_scale(p.b.scales, row, block);
    }
#pragma unroll
    for (int group = 0; group < C::kTokenGroups; ++group)
      tokens_[group] = p.a.data + unsigned(own_row(group)) * p.a.row_stride + column;
#pragma unroll
    for (int i = 0; i < kSummedTokens; ++i)
      token_scales_[i] = first_scale(p.a.scales, smaller(summed_token(i), p.m - 1), block);
    advance(0);
  }

  OCTILE_DEVICE bool has_columns() const { return left_ > 0; }

  OCTILE_DEVICE void advance(unsigned blocks) {
    const auto move = [](auto& addresses, int64_t bytes) {
#pragma unroll
      for (const char*& address : addresses) address = pinned(const_cast<char*>(address) + bytes);
    };
    move(rows_, blocks * kBlockK / kPerByte);
    move(tokens_, blocks * kBlockK);
    move(row_scales_, blocks * p_.b.scales.k_stride);
    move(token_scales_, blocks * p_.a.scales.k_stride);
    left_ -= blocks * kBlockK;
  }

  OCTILE_DEVICE void prefetch_weights() const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int load = 0; load < kBlocks * kRowLoads; ++load) {
        const int offset = offset_of(load / kRowLoads, load % kRowLoads);
        prefetch_before(offset, left_ - own_column(), rows_[i] + offset / kPerByte);
      }
      prefetch_before(0, left_, row_scales_[i]);
    }
  }

  OCTILE_DEVICE void load_weights() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
        for (int part = 0; part < kRowLoads; ++part) {
          const int offset = offset_of(block, part);
          loaded_[block].weights[i][part] =
              load_weights_before(offset, left_ - own_column(), rows_[i] + offset / kPerByte);
        }
        loaded_[block].row_scales[i] =
            load_word<typename C::Format>(p_.b.scales, row_scales_[i], block);
      }
    }
  }

  OCTILE_DEVICE void load_tokens() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int group = 0; group < C::kTokenGroups; ++group) {
        const int end = own_row(group) < p_.m ? left_ - own_column() : 0;
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const int offset = offset_of(block, part);
          loaded_[block].tokens[group][part] =
              load_tokens_before(offset, end, tokens_[group] + offset);
        }
      }
#pragma unroll
      for (int i = 0; i < kSummedTokens; ++i)
        loaded_[block].token_scales[i] =
            load_word<formats::Fp8>(p_.a.scales, token_scales_[i], block);
    }
  }

  OCTILE_DEVICE void multiply(Sums<C>& sums) const {
#pragma unroll
    for (const Block& block : loaded_) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        uint32_t upper[kQuads], lower[kQuads];
        const float scales[] = {decode(block, 2 * strip, upper),
                                decode(block, 2 * strip + 1, lower)};
#pragma unroll
        for (int group = 0; group < C::kTokenGroups; ++group) {
          uint32_t token[kQuads];
          memcpy(token, block.tokens[group], sizeof token);
          float products[4] = {};
#pragma unroll
          for (int i = 0; i < kQuads; ++i)
            multiply_quads<Decoder::kGivesE5m2>(products, upper[i], lower[i],
                                                to_halves<false>(token[i]));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float token_scale = __uint_as_float(block.token_scales[2 * group + i % 2]);
            float& sum = sums[strip][group][i];
            sum = fmaf(multiply_scales(scales[i / 2], token_scale), products[i], sum);
          }
        }
      }
    }
  }

 private:
  using Decoder = typename C::Format::WarpDecoder;
  static constexpr int kBlocks = C::kBatchBlocks;
  static constexpr int kQuads = kBlockK / 4 / 4;  // a lane's words of FP8 in a block
  static constexpr int kOwnRows = 2 * C::kStrips, kSummedTokens = 2 * C::kTokenGroups;
  static constexpr int kPerByte = 8 / C::Format::kElementBits;
  static constexpr int kRowLoads = 2 / kPerByte;  // a lane's 16-byte loads of a row in each block

  // The scales are held as their formats' scale words.
  struct Block {
    uint4 weights[kOwnRows][kRowLoads], tokens[C::kTokenGroups][2];
    uint32_t row_scales[kOwnRows], token_scales[kSummedTokens];
  };

  // A lane has two parts of 16 columns in a block. Four lanes load 64 bytes of a row side by side.
  static OCTILE_DEVICE int own_column() { return lane_index() % 4 * 16 * kPerByte; }
  static OCTILE_DEVICE int offset_of(int block, int part) {
    return block * kBlockK + part * (kRowLoads == 1 ? 16 : 64);
  }

  static OCTILE_DEVICE const char* first_scale(const Scales& scales, unsigned row, unsigned block) {
    return scales.data + (row >> scales.shift) * scales.row_stride + block * scales.k_stride;
  }

  template <class Format>
  OCTILE_DEVICE uint32_t load_word(const Scales& scales, const char* first, int block) const {
    const char* address = first + block * scales.k_stride;
    if constexpr (kPlain) return load_word_before(block * kBlockK, left_, address);
    const int columns = left_ - block * kBlockK;
    if (columns <= 0) return 0;
    return Format::scale_word(scales.type, Format::load_scale_bits(scales, address, columns));
  }

  // Gives a row's elements as FP8, and returns their scale.
  OCTILE_DEVICE float decode(const Block& block, int i, uint32_t (&quads)[kQuads]) const {
    return decoder_.decode(block.weights[i], block.row_scales[i],
                           kPlain || p_.b.scales.are_packed(), quads);
  }

  const Params& p_;
  const Decoder decoder_ = {};
  int left_;  // the columns left in K, from the batch's first on
  const char *rows_[kOwnRows], *tokens_[C::kTokenGroups];
  const char *row_scales_[kOwnRows], *token_scales_[kSummedTokens];
  Block loaded_[kBlocks];
};

}  // namespace octile::gemv
