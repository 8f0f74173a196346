// Decodes a packed 4-bit weight into MMA fragments of bfloat16, float16 or e4m3, with its scales
// multiplied in. A lane works on two rows, an upper and a lower, as MMA fragments do.
//
// A format gives these members:
//
//   kBlockScales       How many scales a block of 32 has: 1 or 2.
//   kHasZeroPoints,    Whether it has them.
//   kHasGlobalScale
//   kScaleShift        Its scales are read 2^this times too small.
//   Scales             Turns the aligned word that holds a lane's entry into floats.
//   Widening<Half>     `widen` turns a packed word into four scaled pairs. It moves the bits
//                      without rebiasing them, which gives each element divided by 2^kShift. So
//                      that the products don't underflow, it takes scales multiplied by 2^kGain.
//   Narrowing          Turns a block into e4m3, by scales that are multiplied by 2^kGain. If
//                      kInterleaves, a result holds its two pairs' values in turn.
#pragma once

#include <cuda_fp8.h>

#include "octile/common/ptx.cuh"
#include "octile/common/scales.hpp"
#include "octile/common/warp.cuh"
#include "octile/formats/halves.cuh"
#include "octile/formats/packed.hpp"

namespace octile::formats {

// The scale entries and the zero points of one block, for the upper and the lower row.
struct StoredScales {
  uint32_t entries[2], zero_points[2];
};

// The scales of one block, ready to multiply by. Each pair holds the upper row's and the lower's.
template <class Format, class Half>
struct Factors {
  using Pair = typename Halves<Half>::Pair;
  static constexpr int kScales = Format::kBlockScales;
  Pair scales[kScales], offsets;

  // The factors that another lane of the quad holds.
  OCTILE_DEVICE Factors of_lane(int lane) const {
    Factors other = *this;
#pragma unroll
    for (Pair& scale : other.scales) scale = __shfl_sync(kAllLanes, scale, lane, 4);
    if constexpr (Format::kHasZeroPoints) other.offsets = __shfl_sync(kAllLanes, offsets, lane, 4);
    return other;
  }
};

template <class Format, class Operand>
class FragmentDecoder {
  static constexpr bool kIsFp8 = std::is_same_v<Operand, __nv_fp8_e4m3>;
  using Half = std::conditional_t<kIsFp8, __half, Operand>;
  using H = Halves<Half>;
  using Widening = typename Format::template Widening<Half>;
  using Method = std::conditional_t<kIsFp8, typename Format::Narrowing, Widening>;

  static constexpr int kGain = Method::kGain + Format::kScaleShift;
  // A row's largest magnitude is decoded to between 2^this and twice that.
  static constexpr int kLevel = Method::kGain - Method::kShift;
  static constexpr int kLeastExponent = larger(kGain - 127, kLevel - 126);

  typename Format::Scales scales_;

 public:
  // `entry` is the index of any of the lane's entries, which all lie alike in their words.
  OCTILE_DEVICE FragmentDecoder(const PackedWeight& weight, uint32_t entry)
      : scales_(weight, entry) {}

  // What a row's scales are multiplied by. It is NaN for a row that isn't finite.
  static OCTILE_DEVICE float normalizer(int row_exponent) {
    const float power = power_of_two(kGain - larger(row_exponent - 127, kLeastExponent));
    return row_exponent == kE8m0Nan ? NAN : power;
  }

  // What that row's sums are multiplied by in turn.
  static OCTILE_DEVICE float restorer(float normalizer) {
    const int exponent = int(__float_as_uint(normalizer) >> 23) - 127;
    return power_of_two(kGain - kLevel - exponent) + 0 * normalizer;
  }

  // Only a block of zeros can have a scale that is too large, so any finite value serves for it.
  OCTILE_DEVICE Factors<Format, Half> factors(const StoredScales& stored,
                                              const float (&normalizers)[2]) const {
    Factors<Format, Half> factors;
#pragma unroll
    for (int i = 0; i < Format::kBlockScales; ++i) {
      factors.scales[i] = H::finite(scales_.times(stored.entries[0], i, normalizers[0]),
                                    scales_.times(stored.entries[1], i, normalizers[1]));
    }
    if constexpr (Format::kHasZeroPoints) factors.offsets = Widening::offsets(stored.zero_points);
    return factors;
  }

  // Pair r of a word holds the block's elements 8r + 2j and 8r + 2j + 1, where j is the word.
  static OCTILE_DEVICE void decode(uint32_t word, const Factors<Format, Half>& factors, int row,
                                   uint32_t (&pairs)[4]) {
    typename H::Pair values[4];
    Widening::widen(word, factors, row, values);
    memcpy(pairs, values, sizeof pairs);
  }
};

// The float32 scale of a whole row, if the format has one.
OCTILE_DEVICE const float* global_scale_address(const PackedWeight& weight, int matrix, int row) {
  return reinterpret_cast<const float*>(weight.global_scales.of(matrix) +
                                        uint64_t{weight.global_scale_row_stride} * row);
}

}  // namespace octile::formats
