#pragma once

#include "octile/formats/e2m1_fragments.cuh"

namespace octile::formats {

struct Mxfp4Fragments {
  static constexpr int kBlockScales = 1, kScaleShift = e2m1::kHeadroom;
  static constexpr bool kHasZeroPoints = false;

  struct Scales {
    int shift =
        opaque(23 - lane_index() % 4 * 5);  // moves the lane's distance into a float's exponent

    OCTILE_DEVICE Scales(const PackedWeight&, uint32_t) {}

    OCTILE_DEVICE float times(uint32_t word, int, float factor) const {
      const float below = __uint_as_float(select_bits<31u << 23>(~(word << shift), 127u << 23));
      return __uint_as_float(word & 0x7f800000) * factor * below;
    }
  };

  template <class Half>
  using Widening = e2m1::Widening<Half>;
  // The largest magnitude is 1 or 1.5 times a power of two, and e4m3 holds 1.5 * 2^8.
  using Narrowing = e2m1::Narrowing<Mxfp4Fragments, 8>;
};

}  // namespace octile::formats
