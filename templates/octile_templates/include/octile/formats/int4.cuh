// INT4: unsigned codes less a zero point, with a float scale for each 32, 64 or 128, or each row.
#pragma once

#include "octile/formats/fragments.cuh"

namespace octile::formats {

template <bool kZeroPoints>
struct Int4 {
  static constexpr int kBlockScales = 1, kScaleShift = 0;
  static constexpr bool kHasZeroPoints = kZeroPoints, kHasGlobalScale = false;

  struct Scales {
    uint32_t selector;  // moves a 16-bit entry to the top of its word
    bool is_half;

    OCTILE_DEVICE Scales(const PackedWeight& weight, uint32_t entry)
        : selector(opaque(weight.entry_bytes == 4 ? 0x3210
                          : entry % 2             ? 0x3244
                                                  : 0x1044)),
          is_half(weight.scale_type == OCTILE_SCALES_FLOAT16) {}

    OCTILE_DEVICE float times(uint32_t word, int, float factor) const {
      word = permute_bytes(word, 0, selector);
      return (is_half ? __high2float(Halves<__half>::of(word)) : __uint_as_float(word)) * factor;
    }
  };

  // A masked code is a subnormal. The zero point is subtracted before the scale is applied, which
  // is exact: a rounded product of the two would shift a whole group the same way. The product
  // with 8 is exact too, so bfloat16, which has the range for it, then needs only one step.
  template <class Half>
  struct Widening {
    using H = Halves<Half>;
    static constexpr bool kTakesOneStep = H::kIsBfloat && !kZeroPoints;
    static constexpr int kLift = kTakesOneStep ? 0 : H::kIsBfloat ? 126 : 15;
    static constexpr int kShift = (H::kIsBfloat ? 133 : 24) - kLift;
    static constexpr int kGain = kTakesOneStep ? 126 : H::kIsBfloat ? 7 : 15;

    static OCTILE_DEVICE typename H::Pair offsets(const uint32_t (&zero_points)[2]) {
      return __hmul2(H::of(zero_points[0] + (zero_points[1] << 16)),
                     __hneg2(H::both_powers_of_two(kLift)));
    }

    static OCTILE_DEVICE void widen(uint32_t word, const Factors<Int4, Half>& factors, int row,
                                    typename H::Pair (&pairs)[4]) {
      const auto scales = factors.scales[0];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int place = r % 2 * 4;
        const auto codes = H::of(word >> r / 2 * 8 & 0x000f000f << place);
        const auto lift = H::both_powers_of_two(kLift - place);
        if constexpr (kTakesOneStep) {
          pairs[r] = __hfma2(codes, H::spread(place ? __hmul2_rn(scales, lift) : scales, row),
                             H::spread(__hmul2_rn(scales, H::of(0x80088008)), row));
        } else {
          const auto offset = kZeroPoints ? H::spread(factors.offsets, row)
                                          : __hneg2(H::both_powers_of_two(3 - kShift));
          pairs[r] = __hmul2(__hfma2(codes, lift, offset), H::spread(scales, row));
        }
      }
    }
  };

  // Sixteen values are too many for a table, so they go through float16.
  struct Narrowing {
    static constexpr int kShift = Widening<__half>::kShift, kGain = Widening<__half>::kGain;
    static constexpr bool kInterleaves = false;

    const Factors<Int4, __half>& factors;
    int row;

    OCTILE_DEVICE void narrow(uint32_t word, uint32_t& first, uint32_t& second) const {
      using H = Halves<__half>;
      uint32_t pairs[4];
      FragmentDecoder<Int4, __half>::decode(word, factors, row, pairs);
      first = to_e4m3(H::of(pairs[0]), H::of(pairs[1]));
      second = to_e4m3(H::of(pairs[2]), H::of(pairs[3]));
    }
  };
};

}  // namespace octile::formats
