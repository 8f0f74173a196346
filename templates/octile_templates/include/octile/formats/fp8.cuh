// FP8 with at most one scale for each 128 columns. Its scale word is a float.
#pragma once

#include "octile/formats/decoder.cuh"

namespace octile::formats {

struct Fp8 {
  static constexpr int kElementBits = 8;
  static constexpr bool kDecodes = false;

  static OCTILE_DEVICE uint32_t load_scale_bits(const Scales& scales, const char* address, int) {
    return octile::load_scale_bits(scales.type, address);
  }

  static OCTILE_DEVICE uint32_t scale_word(int type, uint32_t bits) {
    return __float_as_uint(decode_scale(type, bits));
  }

  struct WarpDecoder {
    static constexpr bool kGivesE5m2 = false;

    template <int kQuads>
    OCTILE_DEVICE float decode(const uint4* elements, uint32_t word, bool,
                               uint32_t (&quads)[kQuads]) const {
      memcpy(quads, elements, sizeof quads);
      return __uint_as_float(word);
    }
  };

  struct TileDecoder {};
};

}  // namespace octile::formats
