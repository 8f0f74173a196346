// NVFP4: E2M1 elements with an e4m3 scale for each 16. The epilogue applies its global scale.
#pragma once

#include "octile/formats/e2m1_fragments.cuh"

namespace octile::formats {

struct Nvfp4 {
  static constexpr int kBlockScales = 2, kScaleShift = 0;
  static constexpr bool kHasZeroPoints = false, kHasGlobalScale = true;

  struct Scales {
    int shift = lane_index() % 2 * 16;  // a word holds the entries of two neighbouring lanes

    OCTILE_DEVICE Scales(const PackedWeight&, uint32_t) {}

    OCTILE_DEVICE float times(uint32_t word, int index, float factor) const {
      const __half2 both = Halves<__half>::of(decode_pair(word >> shift, false));
      return (index ? __high2float(both) : __low2float(both)) * factor;
    }
  };

  template <class Half>
  using Widening = e2m1::Widening<Half>;
  using Narrowing = e2m1::Narrowing<Nvfp4, 7>;
};

}  // namespace octile::formats
