// E2M1, the 4-bit float, for which Hopper has no instruction. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2,
// 3, 4 and 6, and bit 3 is the sign.
//
// It is widened to FP8 by table. Its magnitudes times a power of two are exact in e4m3 over 15
// exponents, so a table for each exponent also applies an MX scale.
#pragma once

#include "octile/common/ptx.cuh"

namespace octile::formats::e2m1 {

constexpr int kHeadroom = 6;  // 6 * 2^6 is the largest such product that e4m3 holds
constexpr uint32_t kMagnitudes = 0x77777777;

// The eight magnitudes times `factor`, as FP8.
template <bool kE5m2 = false>
OCTILE_DEVICE uint2 table(float factor) {
  return {encode_quad<kE5m2>(0, 0.5f * factor, factor, 1.5f * factor),
          encode_quad<kE5m2>(2 * factor, 3 * factor, 4 * factor, 6 * factor)};
}

// Widens the four values in the low 16 bits. __byte_perm ignores a nibble's top bit, the sign.
OCTILE_DEVICE uint32_t widen(uint32_t nibbles, const uint2& table) {
  const uint32_t signs = __byte_perm(nibbles * 16, nibbles, 0x5140) & 0x80808080;
  return __byte_perm(table.x, table.y, nibbles) | signs;
}

// The sign and the code are shifted into a float32 that is 2^126 times too small.
OCTILE_DEVICE float to_float(uint32_t word, int index) {
  const auto leading = static_cast<int32_t>(word << (28 - 4 * index));
  return __fmul_rn(__uint_as_float(leading >> 6 & 0x81c00000), 0x1p126f);
}

}  // namespace octile::formats::e2m1
