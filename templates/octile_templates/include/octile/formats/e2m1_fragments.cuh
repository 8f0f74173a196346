// The part of a fragment decoder that the formats with E2M1 elements share.
#pragma once

#include "octile/formats/e2m1.cuh"
#include "octile/formats/fragments.cuh"

namespace octile::formats::e2m1 {

// An element's three bits become the last two of the exponent and the first of the mantissa, so
// that E2M1's subnormal is the 16-bit type's.
template <class Half>
struct Widening {
  using H = Halves<Half>;
  static constexpr int kShift = H::kIsBfloat ? 126 : 14, kGain = H::kIsBfloat ? 125 : 14;

  template <class Factors>
  static OCTILE_DEVICE void widen(uint32_t word, const Factors& factors, int row,
                                  typename H::Pair (&pairs)[4]) {
    // Magnitudes and signs move by different distances. One selection places them for two pairs,
    // of which the second then lies kApart bits too low.
    constexpr int kMove = H::kIsBfloat ? 6 : 3, kApart = H::kIsBfloat ? 4 : 8;
    constexpr uint32_t kPlace = 0x70007000 >> kMove, kKept = kPlace | 0x80008000;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int shift = i * (12 - kApart), pair = 3 - shift / 4;
      const uint32_t magnitudes = shift < kMove ? word >> (kMove - shift) : word << (shift - kMove);
      const uint32_t two = select_bits<(kPlace | kPlace >> kApart)>(magnitudes, word << shift);
      pairs[pair] = H::of(two & kKept);
      pairs[pair - kApart / 4] = H::of(two << kApart & kKept);
    }
#pragma unroll
    for (int r = 0; r < 4; ++r)
      pairs[r] = __hmul2(pairs[r], H::spread(factors.scales[r * Factors::kScales / 4], row));
  }
};

// Each scale gives a table of the eight magnitudes in e4m3, in which the elements are looked up.
template <class Format, int kTableGain>
struct Narrowing {
  using H = Halves<__half>;
  static constexpr int kShift = 0, kGain = kTableGain;
  static constexpr bool kInterleaves = true;

  uint2 tables[Format::kBlockScales];

  OCTILE_DEVICE Narrowing(const Factors<Format, __half>& factors, int row) {
#pragma unroll
    for (int i = 0; i < Format::kBlockScales; ++i) {
      const auto times = [&](uint32_t magnitudes) {
        return __hmul2(H::of(magnitudes), H::spread(factors.scales[i], row));
      };
      // These are 0 and 0.5, 1 and 1.5, 2 and 3, and 4 and 6.
      tables[i] = {to_e4m3(times(0x38000000), times(0x3e003c00)),
                   to_e4m3(times(0x42004000), times(0x46004400))};
    }
  }

  // Gives a word's elements of the block's first half, and those of its second.
  OCTILE_DEVICE void narrow(uint32_t word, uint32_t& first, uint32_t& second) const {
    const auto look_up = [&](const uint2& table, uint32_t bytes, uint32_t sign_bytes) {
      const uint32_t codes = permute_bytes(word & kMagnitudes, 0, bytes);
      const uint32_t signs = permute_bytes(word * 16, word, sign_bytes);
      return permute_bytes(table.x, table.y, codes) ^ (signs & 0x80808080);
    };
    first = look_up(tables[0], 0x20, 0x6240);
    second = look_up(tables[Format::kBlockScales - 1], 0x31, 0x7351);
  }
};

}  // namespace octile::formats::e2m1
