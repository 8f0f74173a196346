// Division by a number that the host knows, as one multiplication on the device.
#pragma once

#include <cstdint>

#include "octile/common/math.hpp"

namespace octile {

// The quotient is exact for dividends below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 31;
    while (value > uint64_t{1} << (shift - 31)) ++shift;
    return {value, static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, larger(value, 1u))), shift};
  }

  OCTILE_HOST_DEVICE uint32_t divide(uint32_t dividend) const {
    return uint64_t{dividend} * multiplier >> shift;
  }

  // Returns the remainder and leaves the quotient in `number`.
  OCTILE_HOST_DEVICE uint32_t take(uint32_t& number) const {
    const uint32_t quotient = divide(number), remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

}  // namespace octile
