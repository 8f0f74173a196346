// Arithmetic on a register that holds two bfloat16 or two float16 values.
#pragma once

#include <type_traits>

#include "octile/common/floats.hpp"

namespace octile::formats {

template <class Half>
struct Halves {
  static constexpr bool kIsBfloat = std::is_same_v<Half, __nv_bfloat16>;
  using Pair = std::conditional_t<kIsBfloat, __nv_bfloat162, __half2>;

  static OCTILE_DEVICE Pair of(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  static OCTILE_DEVICE uint32_t bits(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

  static OCTILE_DEVICE Pair rounded(float low, float high) {
    if constexpr (kIsBfloat) {
      return __floats2bfloat162_rn(low, high);
    } else {
      return __floats2half2_rn(low, high);
    }
  }

  // Rounds likewise, but an infinity or a NaN becomes the largest finite magnitude.
  static OCTILE_DEVICE Pair finite(float low, float high) {
    uint32_t pair = bits(rounded(low, high));
    if constexpr (kIsBfloat) {
      asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7f7f7f7f));
    } else {
      asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7bff7bff));
    }
    return of(pair);
  }

  static OCTILE_DEVICE Pair both_powers_of_two(int exponent) {
    return of((kIsBfloat ? (127 + exponent) << 7 : (15 + exponent) << 10) * 0x00010001u);
  }

  // The low or the high value, twice. The instruction that uses it does this for free.
  static OCTILE_DEVICE Pair spread(Pair pair, int half) {
    if constexpr (kIsBfloat) {
      return half ? __high2bfloat162(pair) : __low2bfloat162(pair);
    } else {
      return half ? __high2half2(pair) : __low2half2(pair);
    }
  }
};

// Rounds two pairs of float16 to four e4m3 values, saturating.
OCTILE_DEVICE uint32_t to_e4m3(__half2 low, __half2 high) {
  uint32_t word;
  asm("{ .reg .b16 low, high;"
      "cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      "cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "r"(Halves<__half>::bits(low)), "r"(Halves<__half>::bits(high)));
  return word;
}

}  // namespace octile::formats
